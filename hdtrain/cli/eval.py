"""Measures models on your files and on tasks of lm-evaluation-harness, and prints one table."""

import argparse
import gc
import json
from pathlib import Path

from hdtrain.cli.arguments import add_kernel_arguments, kernel_choice
from hdtrain.errors import require
from hdtrain.files import write_whole

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="stage, checkpoint or Hugging Face folders, or hub names")
    add("--json", type=Path, metavar="FILE", help="also write the results to this new file")
    add("--context", type=int, metavar="TOKENS", help="the most that a model sees at once (for files: up to 2048)")
    add = parser.add_argument_group("your files: loss, perplexity and bits per byte").add_argument
    add("--data", action="append", default=[], metavar="PATH", help="a file, folder or glob; may be repeated")
    add("--text-field", default="text", metavar="NAME", help="the field that holds the text")
    add("--stride", type=int, metavar="TOKENS", help="between windows of a long document (default: half the context)")
    add = parser.add_argument_group("lm-evaluation-harness").add_argument
    add("--tasks", action="append", default=[], metavar="A,B", help="tasks, groups or patterns, such as mmlu,gsm8k")
    add("--include-path", type=Path, metavar="DIR", help="a folder of your own task files")
    add("--fewshot", type=int, metavar="N", help="examples in each prompt (default: the task's)")
    add("--limit", type=int, metavar="N", help="only the first N items of each task")
    add("--batch-size", type=int, default=8, metavar="N", help="default: 8")
    add("--chat", action="store_true", help="put the prompts through the tokenizer's chat template")
    add_kernel_arguments(parser)


def run(options: argparse.Namespace) -> None:
    tasks = [task.strip() for listed in options.tasks for task in listed.split(",") if task.strip()]
    require(options.data or tasks, "Say what to measure: --data PATH, --tasks NAMES, or both.")
    for name, least in (("context", 2), ("stride", 1), ("fewshot", 0), ("limit", 1), ("batch_size", 1)):
        value = getattr(options, name)
        require(
            value is None or value >= least, f"--{name.replace('_', '-')} is {value}, but must be at least {least}."
        )
    if options.json:
        require(not options.json.exists(), f"{options.json} exists. Name a new file.")
        require(options.json.parent.is_dir(), f"There is no folder {options.json.parent}.")

    from hdtrain.inference.comparison import Results, comparison
    from hdtrain.inference.evaluate import FileSuite
    from hdtrain.inference.harness import TaskSuite
    from hdtrain.stored import open_model

    models = {name: open_model(name) for name in options.models}
    suites: list[FileSuite | TaskSuite] = []
    if options.data:
        suites.append(
            FileSuite(options.data, list(models.values()), options.text_field, options.context, options.stride)
        )
    if tasks:
        settings = {name: getattr(options, name) for name in ("batch_size", "fewshot", "limit", "chat", "context")}
        suites.append(TaskSuite(tasks, list(models.values()), options.include_path, **settings))

    results: dict[str, Results] = {}
    try:
        for name, stored in models.items():
            for suite in suites:
                results[name] = results.get(name, {}) | suite.run(stored, kernel_choice(options))
                gc.collect()  # one model in memory at a time
    finally:
        # Hours of results outlive a failure in a later model.
        if results:
            print(comparison(results), flush=True)
            if options.json:
                write_whole(options.json, json.dumps({"format": FORMAT_VERSION, "models": results}, indent=1) + "\n")
