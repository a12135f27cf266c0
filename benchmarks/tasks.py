"""The time of one scoring within a run, against `hdtrain eval` on the same model and tasks, and against validation.

Validation is the bare forward pass, on full sequences. The tasks are made of Python's own text: one has choices of one
token, like MMLU, and one has endings of many, like HellaSwag.
"""

import argparse
import json
import logging
import random
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import yaml

import hdtrain
from hdtrain.inference import harness
from hdtrain.patching import replaced
from hdtrain.step.likelihoods import PackedRequests
from hdtrain.stored import open_model

TASKS = ("letters", "endings")


def write_tasks(folder: Path, items: int) -> None:
    words, generator = " ".join(topics.values()).split(), random.Random(0)

    def text(least: int, most: int) -> str:
        return " ".join(words[(at := generator.randrange(len(words) - most)) : at + generator.randint(least, most)])

    for name in TASKS:
        with open(folder / f"{name}.jsonl", "w") as file:
            for at in range(items):
                choices = list("ABCD") if name == "letters" else [text(3, 15) for _ in range(4)]
                question = text(20, 120) if name == "letters" else text(10, 40)
                print(json.dumps({"q": question, "choices": choices, "a": at % 4}), file=file)
        data = {"data_files": {"test": file.name}, "cache_dir": str(folder / ".cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        columns = {
            "output_type": "multiple_choice",
            "doc_to_text": "q",
            "doc_to_choice": "choices",
            "doc_to_target": "a",
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | columns))
    with open(folder / "text.jsonl", "w") as file:
        file.writelines(json.dumps({"text": text(50, 150)}) + "\n" for _ in range(200))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=12, help="of each task")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("overrides", nargs="*", default=["init.checkpoint=HuggingFaceTB/SmolLM2-135M", "+stage=hd1"])
    options, seen = parser.parse_args(), dict[str, Any]()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    likelihoods, evaluate = PackedRequests.likelihoods, harness.TaskList.evaluate

    def timed(name: str, method: Any) -> Any:
        def call(owner: Any, *arguments: Any, **settings: Any) -> Any:
            started, result = time.perf_counter(), method(owner, *arguments, **settings)
            seen[name] = owner, time.perf_counter() - started
            return result

        return call

    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(folder := Path(scratch), options.items)
        run = [f"run.dir={folder}/run", f"data.train={folder}/text.jsonl", f"data.seq_len={options.seq_len}"]
        run += ["train.steps=1", "train.global_batch=1", "data.valid_sequences=4", "data.valid_fraction=0.2"]
        run += [f"eval.tasks=[{','.join(TASKS)}]", f"eval.include_path={folder}", "train.peak_tflops=1"]
        with replaced(PackedRequests, "likelihoods", timed("passes", likelihoods)):
            result = hdtrain.train([*run, *options.overrides])
        stored, line = open_model(str(result.checkpoint)), result.metrics[-1]
        suite = harness.TaskSuite(
            TASKS, [stored], folder, batch_size=8, fewshot=None, limit=None, chat=False, context=None
        )
        with replaced(harness.TaskList, "evaluate", timed("command", evaluate)):
            theirs = suite.run(stored)

    (packed, passes), command = seen["passes"], seen["command"][1]
    filled = packed.tokens / (len(packed.sequences) * packed.length)
    bare = line["validation_time"] * packed.tokens / (4 * options.seq_len)
    print(f"{packed.requests} requests are {packed.tokens:,} tokens, which fill {filled:.1%} of their sequences")
    print(f"in the run:   {line['eval_time']:.2f} s, of which {passes:.2f} s in its passes")
    print(f"validation:   {bare:.2f} s for as many tokens")
    print(f"hdtrain eval: {command:.2f} s without loading the model, {command / line['eval_time']:.2f}× as long")
    for task in TASKS:
        print(f"{task}: acc {line[f'eval/{task}/acc']:.4f} in the run, {theirs[task]['acc']:.4f} by the command")


if __name__ == "__main__":
    main()
