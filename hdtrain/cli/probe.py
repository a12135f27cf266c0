"""Measures, by layer, how alike the streams are, which the final stream attends to, and what each would predict."""

import argparse
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from hdtrain.cli.arguments import add_kernel_arguments, kernel_choice
from hdtrain.errors import require
from hdtrain.files import any_path, write_whole

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a stage, checkpoint or Hugging Face folder, or a hub name")
    parser.add_argument("documents", metavar="DOCS.jsonl", help='lines of {"text": …} or {"input_ids": […]}')
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="for probes.json and the figures")
    parser.add_argument("--text-field", default="text", metavar="NAME", help="the field that holds the text")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="use only the first N tokens of the file")
    add_kernel_arguments(parser)


def run(options: argparse.Namespace) -> None:
    output, most = options.output, options.max_tokens
    file = any_path(options.documents)
    require(file.exists(), f"There is no file {options.documents}.")
    require(most is None or most > 0, f"--max-tokens is {most}, but must be above 0.")
    require(output.is_dir() or not output.exists(), f"--output {output} is a file. Name a folder.")

    from hdtrain.data.indexed.prepare import token_ids
    from hdtrain.data.read.records import jsonl_documents
    from hdtrain.inference.probes import probe
    from hdtrain.report.probe_figures import save_figures
    from hdtrain.stored import open_model

    stored = open_model(options.model)
    require(
        stored.streams > 1,
        f"{options.model} has one stream, so there is nothing to compare. Probe a later stage, or expand it with "
        f"hdtrain train +stage=hd4 init.checkpoint={options.model} train.steps=0.",
    )
    documents = list(jsonl_documents(file, options.text_field, stored.model.vocab))
    tokenizer = stored.tokenizer if any(isinstance(document, str) for document in documents) else None
    encoded = _first_tokens(token_ids(documents, tokenizer, end=False), most)
    require(encoded, f"{options.documents} holds no tokens.")
    output.mkdir(parents=True, exist_ok=True)
    require(os.access(output, os.W_OK), f"Cannot write to {output}. Choose another --output.")

    results = probe(stored, encoded, kernel_choice(options))
    write_whole(output / "probes.json", json.dumps(results, indent=1) + "\n")
    names = ", ".join(save_figures(results, output))
    log.info("Probed %s tokens. %s has probes.json, %s.", f"{results['tokens']:,}", output, names)


def _first_tokens(documents: Iterable[list[int]], most: int | None) -> list[list[int]]:
    kept = []
    for document in filter(len, documents):
        kept.append(document[:most])
        if most is not None and (most := most - len(kept[-1])) == 0:
            break
    return kept
