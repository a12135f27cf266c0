"""Tokenises text, JSON and tables into PREFIX.bin and PREFIX.idx, for data.train=PREFIX or for Megatron."""

import argparse
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from hdtrain.errors import UserError, require

if TYPE_CHECKING:
    from hdtrain.data.indexed.writer import Metadata
    from hdtrain.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs, compressed or not")
    parser.add_argument("--tokenizer", required=True, metavar="T", help="a model or tokenizer (folder, hub), or bytes")
    parser.add_argument("--output", required=True, metavar="PREFIX", help="such as data/web")
    parser.add_argument("--text-field", default="text", metavar="NAME", help="the field that holds the text")
    parser.add_argument("--skip-bad-records", action="store_true", help="count them, rather than stop at the first")
    parser.add_argument("--keep-doubtful", action="store_true", help="accept any amount of doubtful text, such as HTML")
    parser.add_argument("--overwrite", action="store_true", help="replace PREFIX.*, or shards made in another way")
    parser.add_argument("--workers", type=int, metavar="N", help="tokenising threads (default: one a core, up to 16)")
    group = parser.add_argument_group(
        "in shards", "--submit takes keys among the inputs, such as cluster.partition=cpu"
    )
    either = group.add_mutually_exclusive_group().add_argument
    either("--shard", metavar="I/N", help="make share I, from 0, of the files; all N take the same --output")
    either("--submit", type=int, metavar="N", help="queue the unfinished of N shards as a Slurm job array")
    group.add_argument("--dry-run", action="store_true", help="with --submit: print the script; needs no Slurm")
    group.add_argument("--config-dir", type=Path, metavar="DIR", help="with --submit: where cluster/NAME.yaml is")


def _checked(options: argparse.Namespace) -> tuple[list[str], int, int]:
    """The keys, which it takes out of the inputs; the shard; and their number, or 0."""
    for name, value in {"--workers": options.workers, "--submit": options.submit}.items():
        require(value is None or value > 0, f"{name} is {value}, but must be above 0.")
    require(
        os.path.basename(options.output) not in ("", ".", ".."),
        f"--output {options.output} is a folder. Give a prefix, such as {os.path.join(options.output, 'corpus')}.",
    )
    keys = [name for name in options.inputs if re.match(r"\+?cluster(\.[\w.]+)?=", name) and not os.path.exists(name)]
    options.inputs = [name for name in options.inputs if name not in keys]
    require(options.inputs, "Name the text: files, folders or globs.")
    require(
        options.submit or not (keys or options.dry_run or options.config_dir),
        "--dry-run, --config-dir and the keys under `cluster` are for a job array. Add --submit N.",
    )
    if options.shard is None:
        return keys, 0, options.submit or 0
    found = re.fullmatch(r"(\d+)/(\d+)", options.shard)
    if not found or int(found[1]) >= int(found[2]):
        raise UserError(f"--shard is {options.shard}. Write I/N, with I from 0 and below N, such as 0/3, 1/3 and 2/3.")
    return keys, int(found[1]), int(found[2])


def run(options: argparse.Namespace) -> None:
    keys, index, count = _checked(options)

    from hdtrain.cli.prepare_shards import shard_set, submit
    from hdtrain.cluster.array import task_cluster
    from hdtrain.data.indexed.shards import SHARDS_SUFFIX, is_shard_folder, shares
    from hdtrain.data.read.listing import Listing
    from hdtrain.data.read.splits import TRAIN

    cluster = task_cluster(keys, options.config_dir, options.workers) if options.submit else None
    prefix = os.path.expanduser(options.output).removesuffix(".bin").removesuffix(".idx")
    listing = Listing(options.inputs, wanted=TRAIN)
    listing.report()
    name = options.inputs[0] + (" and the other inputs" if options.inputs[1:] else "")
    if not count:
        folder = Path(prefix + SHARDS_SUFFIX)
        require(
            not is_shard_folder(folder), f"{folder} has shards of that name. Delete it, or choose another --output."
        )
        with _claimed(prefix):
            for path in (prefix + suffix for suffix in (".idx", ".bin", ".meta")):
                require(
                    options.overwrite or not os.path.lexists(path), f"{path} exists. Add --overwrite to replace it."
                )
            metadata = _write(options, name, listing.files, _tokenizer(options.tokenizer), prefix)
        log.info("Wrote %s.bin and .idx: %s. Train on it with data.train=%s", prefix, metadata.summary(), prefix)
        return

    tokenizer, prefix = _tokenizer(options.tokenizer), prefix.removesuffix(SHARDS_SUFFIX)
    shards = shard_set(options, prefix, count, listing.files, tokenizer)
    if cluster:
        submit(options, shards, cluster)
        return
    own, name = shards.shard_prefix(index), f"shard {index}/{count} of {name}"
    with _claimed(own):
        shards.write()
        finished = None if options.overwrite else shards.finished(index)
        files = listing.files[shares([file.stat().st_size for file in listing.files], count)[index]]
        metadata = finished or _write(options, name, files, tokenizer, own, shards.label(index))
    log.info(
        "Shard %d/%d %s: %s. When all are there, train with data.train=%s",
        *(index, count, "was finished already" if finished else "is written", metadata.summary(), prefix),
    )


def _write(
    options: argparse.Namespace,
    name: str,
    files: Sequence[Path],
    tokenizer: "Tokenizer",
    prefix: str,
    shard: dict[str, Any] | None = None,
) -> "Metadata":
    from hdtrain.data.indexed.prepare import TextEncoder, prepare
    from hdtrain.data.read.data_warnings import too_doubtful
    from hdtrain.data.read.records import DocumentParser, Reader

    def check(metadata: "Metadata") -> None:
        if not options.keep_doubtful and (problem := too_doubtful(name, metadata)):
            raise UserError(f"{problem} To take it as it stands, add --keep-doubtful.")

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # else each worker would spread over all cores
    return prepare(
        name,
        files,
        TextEncoder(tokenizer, DocumentParser(options.text_field, tokenizer.size)),
        Reader(options.skip_bad_records, "--skip-bad-records", training=True),
        prefix,
        workers=options.workers,
        tokenizer_name=options.tokenizer,
        check=check,
        shard=shard,
    )


@contextmanager
def _claimed(prefix: str) -> Iterator[None]:
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(prefix + ".lock").acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another process is writing {prefix}. Wait for it, or choose another --output.") from error
    with held:
        try:
            yield
        finally:
            Path(prefix + ".lock").unlink(missing_ok=True)


def _tokenizer(name: str) -> "Tokenizer":
    from hdtrain.data.tokenizer import load_tokenizer

    folder = Path(name).expanduser()
    if not (folder / "hdtrain.json").exists() and not any(folder.glob("step_*/hdtrain.json")):
        return load_tokenizer(name)

    from hdtrain.stored import open_model

    tokenizer = open_model(name).tokenizer
    if tokenizer is None:
        raise UserError(f"{name} was trained without a tokenizer. Give --tokenizer another model.")
    return tokenizer
