"""Peak memory of `hdtrain prepare` on a folder's paragraphs, and on ten copies of them in one file."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def write_paragraphs(folder: Path, copies: int, path: Path) -> None:
    """Short documents are the hard case, as an index has an entry for each."""
    with open(path, "w", encoding="utf-8") as file:
        for source in sorted(folder.rglob("*.txt")) * copies:
            for paragraph in filter(str.strip, source.read_text(encoding="utf-8").split("\n\n")):
                file.write(json.dumps({"text": paragraph}) + "\n")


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
    options = parser.parse_args()
    print("| Input | Documents | Tokens | Peak resident memory |\n|---|---|---|---|")
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            source, prefix = Path(scratch, "corpus.jsonl"), Path(scratch, "corpus")
            write_paragraphs(options.folder, copies, source)
            settings = ["--tokenizer", options.tokenizer, "--workers", options.workers, "--output", str(prefix)]
            peak = peak_megabytes([sys.executable, "-m", "hdtrain", "prepare", str(source), *settings])
            made = json.loads(prefix.with_suffix(".meta").read_text())
            size = source.stat().st_size / 1e6
            print(f"| {size:.0f} MB | {made['documents']:,} | {made['tokens']:,} | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
