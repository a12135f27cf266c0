"""Brings run.dir to the end of a stage. Finished stages are skipped, and an interrupted one resumes."""

import argparse
from pathlib import Path

from hdtrain.config.compose import compose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as +stage=hd4 optim.lr=1e-4")
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="more config files, laid out like configs/")


def run(options: argparse.Namespace) -> None:
    compose(options.overrides, config_dir=options.config_dir)  # a mistyped key need not wait for torch

    from hdtrain.engine import world
    from hdtrain.training.chain import resolve_chain
    from hdtrain.training.run import train

    train(resolve_chain(options.overrides, options.config_dir))
    world.stop()
