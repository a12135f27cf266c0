"""`hdtrain prepare` from an S3 server on loopback, against the same files on disk, and on ten times the text.

It needs `.ci/minio install`. Run it from the repository's root: python -m benchmarks.prepare_from_store
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.prose import prose
from tests.support.store import Bucket, serving

FILES = 2
DOCUMENT_CHARACTERS = 4000


def write_text(folder: Path, megabytes: float) -> None:
    """A file at a time: a child's peak memory starts from that of its parent."""
    text = prose(10**6)
    lines = [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]
    folder.mkdir()
    for number in range(FILES):
        with open(folder / f"part-{number}.jsonl", "w") as file:
            for at in range(round(megabytes * 1e6 / FILES / DOCUMENT_CHARACTERS)):
                file.write(json.dumps({"text": f"{number} {at} {lines[at % len(lines)]}"}) + "\n")


def measured(name: object, prefix: Path, settings: list[str], environment: dict[str, str]) -> tuple[float, float, str]:
    """The seconds of the whole command, its peak resident megabytes, and the fingerprint of its tokens."""
    command = [sys.executable, "-m", "hdtrain", "prepare", str(name), "--output", str(prefix), "--overwrite", *settings]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | environment, stdout=sys.stderr).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit("hdtrain prepare failed.")
    return seconds, usage.ru_maxrss * 1024 / 1e6, json.loads(prefix.with_suffix(".meta").read_text())["fingerprint"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=10, help="of the smaller text")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workers", default="2")
    options = parser.parse_args()
    settings, rows = ["--tokenizer", options.tokenizer, "--workers", options.workers], []
    with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch, "server")) as port:
        bucket, prefix = Bucket.create(port), Path(scratch, "tokens")
        write_text(Path(scratch, "warm"), 0.01)
        measured(Path(scratch, "warm"), prefix, settings, {})  # fetches the tokenizer, and fills the page cache
        for megabytes in (options.megabytes, 10 * options.megabytes):
            write_text(folder := Path(scratch, f"text-{megabytes:g}"), megabytes)
            for file in folder.iterdir():
                bucket.fs.put_file(str(file), f"{bucket.name}/{folder.name}/{file.name}", chunksize=5 * 2**20)
            disk = measured(folder, prefix, settings, {})
            store = measured(f"{bucket.url}/{folder.name}", prefix, settings, bucket.environment)
            if disk[2] != store[2]:
                raise SystemExit("The store gave other tokens than the disk.")
            rows.append((megabytes, disk, store))
    print("| Text | From disk | From the server | Time | Peak memory |\n|---|---|---|---|---|")
    for megabytes, disk, store in rows:
        both = " | ".join(f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak, _ in (disk, store))
        print(f"| {megabytes:g} MB | {both} | {store[0] / disk[0]:.2f}× | {store[1] / disk[1]:.2f}× |")
    (_, _, small), (_, _, large) = rows
    print(f"\nTen times the text: {large[0] / small[0]:.2f}× the time, {large[1] / small[1]:.2f}× the memory.")


if __name__ == "__main__":
    main()
