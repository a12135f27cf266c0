"""Prints a JSON line for each document: {"logprobs": [...]}, one value for each token after the first."""

import argparse
import json

from hdtrain.cli.arguments import add_kernel_arguments, kernel_choice
from hdtrain.errors import require
from hdtrain.files import any_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a stage, checkpoint or Hugging Face folder, or a hub name")
    parser.add_argument("documents", metavar="DOCS.jsonl", help='lines of {"text": …} or {"input_ids": […]}')
    parser.add_argument("--text-field", default="text", metavar="NAME", help="the field that holds the text")
    add_kernel_arguments(parser)


def run(options: argparse.Namespace) -> None:
    file = any_path(options.documents)
    require(file.exists(), f"There is no file {options.documents}.")

    from hdtrain.data.indexed.prepare import token_ids
    from hdtrain.data.read.records import jsonl_documents
    from hdtrain.inference.score import loaded, score
    from hdtrain.stored import open_model

    stored = open_model(options.model)
    # Read whole first, so that a bad line is reported before any output.
    documents = list(jsonl_documents(file, options.text_field, stored.model.vocab))
    tokenizer = stored.tokenizer if any(isinstance(document, str) for document in documents) else None
    encoded = list(token_ids(documents, tokenizer, end=False))
    with loaded(stored, kernels=kernel_choice(options)) as model:
        for logprobs in score(model, encoded):
            print(json.dumps({"logprobs": logprobs}), flush=True)
