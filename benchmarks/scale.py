"""What grows with the sources, the documents and the model: python benchmarks/scale.py FOLDER [ROW …]

The indexes are synthetic, and the .bin files sparse. FOLDER needs 3 GB. Each row runs in a process of its own, and
its memory is the rise of that process's peak.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hdtrain.checkpoint.files import write_indexes
from hdtrain.checkpoint.index import Chunk, Index, packed
from hdtrain.checkpoint.reader import EXP_AVG, EXP_AVG_SQ, MASTER, WEIGHTS
from hdtrain.config.compose import compose
from hdtrain.config.sweep import path_override
from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.indexed.writer import HEADER
from hdtrain.data.loader.blend import Blend, SampleStream
from hdtrain.data.loader.packing import Split
from hdtrain.data.loader.stage import StageData
from hdtrain.distributed import speed
from hdtrain.run.chain import resolve_chain
from hdtrain.run.runner import check_stage
from hdtrain.spec.tensors import tensor_specs

DOCUMENT_TOKENS, BLOCK = 500, 2**20


def write_corpus(prefix: Path, documents: int) -> None:
    """Documents of one length. The first token differs from corpus to corpus, as their fingerprints must."""
    if Path(f"{prefix}.bin").exists():
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    blocks = [range(first, min(first + BLOCK, documents)) for first in range(0, documents, BLOCK)]
    with open(f"{prefix}.idx", "wb") as file:
        file.write(HEADER.pack(b"MMIDIDX", 1, 8, documents, documents + 1))
        file.writelines(np.full(len(block), DOCUMENT_TOKENS, "<i4").tobytes() for block in blocks)
        file.writelines((2 * DOCUMENT_TOKENS * np.arange(block.start, block.stop)).tobytes() for block in blocks)
        file.writelines(
            np.arange(block.start, block.stop).tobytes() for block in [*blocks, range(documents, documents + 1)]
        )
    with open(f"{prefix}.bin", "wb") as file:
        file.write(int(prefix.name).to_bytes(2, "little"))
        file.truncate(2 * DOCUMENT_TOKENS * documents)


@contextmanager
def measured(label: str) -> Iterator[None]:
    speed.reset_peak_memory()
    memory, started = speed.peak_memory(), time.perf_counter()
    yield
    print(
        f"| {label} | {time.perf_counter() - started:.1f} s | {(speed.peak_memory() - memory) / 1e6:,.0f} MB |",
        flush=True,
    )


def start_up(folder: Path, sources: Path) -> SampleStream:
    """What a rank does with the data of a stage, up to its first batch."""
    paths = path_override("run.dir", folder / "run"), path_override("data.train", sources)
    config = resolve_chain(["+stage=hd1", "model.vocab=4096", "data.seq_len=4096", *paths]).stages[-1]
    check_stage(config, 1)
    data = StageData(config, None)
    list(data.describe())
    blend = data.blend({})
    blend.take(config.train.global_batch)
    return blend


def draw(blend: SampleStream, sequences: int) -> None:
    for _ in range(sequences // 8):
        blend.take(8)


def sources(folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for name, count, documents in (("few", 500, 10**5), ("many", 2000, 10**3)):
        for number in range(count):
            write_corpus(folder / name / str(number), documents)
    start_up(folder, folder / "many/0")  # for the imports
    for turn in ("as the page cache is", "again"):
        with measured(f"Start-up with 500 sources of 10⁵ documents, {turn}"):
            blend = start_up(folder, folder / "few/*")
    with measured("Then drawing from each of them"):
        draw(blend, 2000)
    with measured("Start-up with 2,000 sources of 10³ documents, and drawing from each, under 1,024 descriptors"):
        draw(start_up(folder, folder / "many/*"), 8000)


def shard(folder: Path) -> None:
    write_corpus(folder / "large/0", 10**8)
    blend = Blend([Split(Corpus(str(folder / "large/0"), "large", 4096), 0.01)], [1], 4096, 0, {})
    with measured("A change of shard, with 10⁸ documents"):
        blend.take(1)


def index(folder: Path) -> None:
    """Each tensor is cut for tensor parallelism, and dealt to one of its ranks. No values are written."""
    config, ranks = compose(["+stage=hd4", "experiment=welm-617b", "parallel=tp8-pp8-ep32"]), 1024
    specs = list(tensor_specs(config.model, 4).items())

    def chunks_of(rank: int) -> Iterator[Chunk]:
        for key, spec in specs[rank::ranks]:
            parts = 1 if spec.split is None or ".experts." in key else config.parallel.tp
            sizes = [size // (parts if axis == spec.split else 1) for axis, size in enumerate(spec.shape)]
            for prefix in (WEIGHTS, MASTER, EXP_AVG, EXP_AVG_SQ):
                for part in range(parts):
                    offsets = [part * size * (axis == spec.split) for axis, size in enumerate(sizes)]
                    yield Chunk(prefix + key, "float32", spec.shape, offsets, sizes, f"__{rank}_0.distcp", 10**9, 10**7)

    of_ranks, checkpoint = [packed(chunks_of(rank)) for rank in range(ranks)], folder / "checkpoint"
    checkpoint.mkdir(parents=True, exist_ok=True)
    for old in checkpoint.iterdir():
        old.unlink()
    with measured(f"Rank 0 writes both indexes of the 617B: {4 * len(specs):,} tensors from {ranks:,} ranks"):
        write_indexes(checkpoint, [bytes(bytearray(chunks)) for chunks in of_ranks])  # as they would arrive
    # A rank holds no more than the weights of its pipeline and expert ranks.
    own = specs[:: config.parallel.pp * config.parallel.ep // 4]
    with measured(f"A rank looks up {4 * len(own):,} of them"):
        opened = Index(checkpoint)
        for key, _ in own:
            for prefix in (WEIGHTS, MASTER, EXP_AVG, EXP_AVG_SQ):
                opened.chunks(prefix + key)


ROWS: dict[str, Callable[[Path], None]] = {"sources": sources, "shard": shard, "index": index}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    options = parser.parse_args()
    for row in options.rows or ROWS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(ROWS[row], options.folder.resolve()).result()
