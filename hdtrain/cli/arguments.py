"""Arguments that several commands take."""

import argparse
from pathlib import Path
from typing import NoReturn

from hdtrain.config.kernels import ATTENTION, SWITCH, KernelChoice
from hdtrain.errors import without_secrets
from hdtrain.files import require_local

# All other arguments refuse a URL, so that a new one never takes it for a local path.
_FREE_TEXT = ("prompts", "title", "host", "api_key", "served_model_name", "vllm_args")
_TEXT_FILES = ("inputs", "data", "documents")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_secrets(message))

    def refuse_urls(self, options: argparse.Namespace) -> None:
        for action in self._actions:
            if action.dest not in _FREE_TEXT + _TEXT_FILES:
                name = action.option_strings[0] if action.option_strings else action.metavar or action.dest
                require_local(str(name), getattr(options, action.dest, None))


def add_config_arguments(parser: argparse.ArgumentParser, overrides_help: str) -> None:
    parser.epilog = "Every key, with its default and meaning, is in the manual's docs/reference/keys.md."
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=overrides_help)
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="more config files, laid out like configs/")


def add_kernel_arguments(parser: argparse.ArgumentParser, *, transformer_engine: bool = True) -> None:
    """Generation has no use for Transformer Engine's layers."""
    add = parser.add_argument_group("kernels on CUDA").add_argument
    add("--attention", choices=ATTENTION, default="auto", help="as train.attention")
    if transformer_engine:
        add("--transformer-engine", choices=SWITCH, help="as train.transformer_engine")
    parser.set_defaults(transformer_engine="auto")
    add("--no-startup-check", action="store_true", help="as train.startup_check=false")


def kernel_choice(options: argparse.Namespace) -> KernelChoice:
    return KernelChoice(options.attention, options.transformer_engine, not options.no_startup_check)


def whole_numbers(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4")
    return [int(part) for part in text.split(",")]


def counts(text: str) -> list[int]:
    if 0 in (numbers := whole_numbers(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 1,2,4: all must be above 0")
    return numbers
