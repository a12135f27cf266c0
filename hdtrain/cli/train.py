"""Brings run.dir to the end of a stage. Finished stages are skipped, and an interrupted one resumes."""

import argparse

import hdtrain
from hdtrain import work_queues
from hdtrain.cli.arguments import add_config_arguments
from hdtrain.config.compose import compose
from hdtrain.config.sweep import expand_sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "such as +stage=hd4 optim.lr=1e-4")
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="a run for each combination of KEY=a,b, in sub-folders of run.dir"
    )


def run(options: argparse.Namespace) -> None:
    train(options)


def train(options: argparse.Namespace) -> bool:
    """Returns whether all is finished: a run that was stopped is no failure."""
    # A mistyped key need not wait for torch.
    if options.multirun:
        commands = expand_sweep(options.overrides, options.config_dir)
        work_queues.choose(any(compose(each, config_dir=options.config_dir).parallel.tp > 1 for each in commands))

        from hdtrain.run.sweep import train_sweep

        return train_sweep(commands, options.config_dir)
    work_queues.choose(compose(options.overrides, config_dir=options.config_dir).parallel.tp > 1)
    return hdtrain.train(options.overrides, config_dir=options.config_dir).finished
