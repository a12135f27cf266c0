"""Writes a model's tokenizer with more tokens. Give OUT as data.tokenizer, and training grows the model to it."""

import argparse
from pathlib import Path

from hdtrain.errors import UserError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="BASE", help="a model (stage, checkpoint, folder, hub), or a tokenizer's folder"
    )
    parser.add_argument("tokens", type=Path, metavar="TOKENS", help="a text file with a word or phrase on each line")
    parser.add_argument("folder", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("--special", action="store_true", help="they are special tokens, such as a chat template's")


def run(options: argparse.Namespace) -> None:
    folder = options.folder.expanduser()
    require(not folder.exists() or not any(folder.iterdir()), f"{folder} is not empty. Choose a new folder.")

    from hdtrain.data.tokenizer import load_tokenizer
    from hdtrain.hf.added_tokens import read_words, with_words
    from hdtrain.hf.tokens import quietly
    from hdtrain.stored import open_model

    words = read_words(options.tokens.expanduser())
    has_its_own = (Path(options.model).expanduser() / "tokenizer.json").is_file()
    with quietly():
        base = load_tokenizer(options.model) if has_its_own else open_model(options.model).tokenizer
    if base is None:
        raise UserError(f"{options.model} has no tokenizer to add to.")
    extended = with_words(base, words, special=options.special)
    require(extended.size > base.size, f"{options.tokens} has no token that {options.model} lacks.")
    extended.save(folder)
    print(f"{extended.size - base.size:,} new tokens, {extended.size:,} in all. Train with data.tokenizer={folder}")
