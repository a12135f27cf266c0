"""Peak memory of `hdtrain prepare` on a folder's paragraphs, on ten copies of them, and on documents of 10 MB."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

BOOK_CHARACTERS = 10**7


def write_paragraphs(folder: Path, copies: int, path: Path) -> None:
    """Short documents are the hard case, as an index has an entry for each."""
    with open(path, "w", encoding="utf-8") as file:
        for source in sorted(folder.rglob("*.txt")) * copies:
            for paragraph in filter(str.strip, source.read_text(encoding="utf-8").split("\n\n")):
                file.write(json.dumps({"text": paragraph}) + "\n")


def write_books(folder: Path, count: int, path: Path) -> None:
    """As pyarrow writes them by default, in one row group."""
    import pyarrow.parquet

    text = "".join(source.read_text(encoding="utf-8") for source in sorted(folder.rglob("*.txt")))
    text *= -(-BOOK_CHARACTERS // len(text))
    pyarrow.parquet.write_table(
        pyarrow.table({"text": [f"{at} {text[:BOOK_CHARACTERS]}" for at in range(count)]}), path
    )


def peak_megabytes(command: list[str]) -> float:
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit("hdtrain prepare failed.")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of .txt files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--workers", default="2")
    parser.add_argument("--books", type=int, default=20, help="documents of 10 MB")
    options = parser.parse_args()
    print("| Input | Documents | Tokens | Peak resident memory |\n|---|---|---|---|")
    inputs = [(write_paragraphs, 1, "jsonl"), (write_paragraphs, 10, "jsonl"), (write_books, options.books, "parquet")]
    for write, count, suffix in inputs:
        with tempfile.TemporaryDirectory() as scratch:
            source, prefix = Path(scratch, f"corpus.{suffix}"), Path(scratch, "corpus")
            with ProcessPoolExecutor(1) as other:  # a child's peak starts from that of its parent
                other.submit(write, options.folder, count, source).result()
            settings = ["--tokenizer", options.tokenizer, "--workers", options.workers, "--output", str(prefix)]
            peak = peak_megabytes([sys.executable, "-m", "hdtrain", "prepare", str(source), *settings])
            made = json.loads(prefix.with_suffix(".meta").read_text())
            size = source.stat().st_size / 1e6
            print(
                f"| {size:.0f} MB of {suffix} | {made['documents']:,} | {made['tokens']:,} | {peak:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
