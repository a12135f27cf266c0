"""CPU time and memory of tokenising one conversation or pair, and one with ten times the turns or characters."""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from hdtrain.data.chat.encoder import ChatEncoder
from hdtrain.data.chat.preferences import PairEncoder
from hdtrain.data.chat.template import with_template
from hdtrain.data.indexed.prepare import prepare
from hdtrain.data.read.records import Reader, builtin_documents
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer

KINDS = ("sft", "dpo", "dpo, plain text")
SHAPES = {"turns": [(500, 50_000), (5000, 500_000)], "characters": [(2, 500_000), (2, 5_000_000)]}


def record(kind: str, turns: int, characters: int) -> dict[str, Any]:
    text = re.sub(r"[^\w\s.,]", "", str(next(builtin_documents())))
    text, size = text * (characters // len(text) + 1), characters // turns
    messages = [
        {"role": ("user", "assistant")[at % 2], "content": text[at * size : (at + 1) * size]} for at in range(turns)
    ]
    if kind == "sft":
        return {"messages": messages}
    if kind == "dpo":
        return {"prompt": messages[:1], "chosen": messages[1:], "rejected": "No."}
    return {"prompt": messages[0]["content"], "chosen": messages[1]["content"], "rejected": " No."}


def megabytes(name: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(name + ":")[2].split()[0]) * 1024 / 1e6


def measure(files: dict[str, bytes], kind: str, turns: int, characters: int) -> tuple[float, float]:
    """Seconds, and the rise in peak memory, after a small record has loaded everything."""
    tokenizer = Tokenizer(files)
    encoder = (ChatEncoder if kind == "sft" else PairEncoder)(tokenizer, tokenizer.size)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "record.jsonl")
        for shape in ((2, 100), (turns, characters)):
            path.write_text(json.dumps(record(kind, *shape)))
            Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far
            seconds, memory = time.process_time(), megabytes("VmRSS")
            prepare(kind, [path], encoder, Reader(), f"{scratch}/tokens", workers=1)
        return time.process_time() - seconds, megabytes("VmHWM") - memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template", help="as data.chat_template")
    options = parser.parse_args()
    files = with_template(load_tokenizer(options.tokenizer), options.chat_template).files
    import transformers.utils.chat_template_utils  # noqa: F401  (once, for all the children)

    print("| Record | Messages | Characters | CPU time | Rise in peak memory |\n|---|---:|---:|---:|---:|")
    for kind in KINDS:
        for turns, characters in SHAPES["turns"] * (kind != KINDS[2]) + SHAPES["characters"]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                seconds, memory = fresh.submit(measure, files, kind, turns, characters).result()
            print(f"| {kind} | {turns:,} | {characters:,} | {seconds:.2f} s | {memory:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
