"""Arguments that several commands take."""

import argparse
from pathlib import Path


def add_config_arguments(parser: argparse.ArgumentParser, overrides_help: str) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=overrides_help)
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="more config files, laid out like configs/")


def whole_numbers(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4")
    return [int(part) for part in text.split(",")]


def counts(text: str) -> list[int]:
    if 0 in (numbers := whole_numbers(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4: all must be above 0")
    return numbers
