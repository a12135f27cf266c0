"""Writes a model as a Hugging Face folder, and checks the result against the trainer where the model fits in memory."""

import argparse
from pathlib import Path

from hdtrain.cli.arguments import add_kernel_arguments, kernel_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a stage, checkpoint or Hugging Face folder, or a hub name")
    parser.add_argument("folder", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=("fp32", "bf16"), help="of the weights (default: as a rule, the model's own)"
    )
    parser.add_argument("--average", type=int, metavar="N", help="export the mean of a stage's last N checkpoints")
    parser.add_argument("--shard-gb", type=float, default=5.0, metavar="GB", help="the largest file (default: 5)")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in OUT; its other files stay")
    parser.add_argument("--no-check", action="store_true", help="do not run the export against the trainer")
    add_kernel_arguments(parser)


def run(options: argparse.Namespace) -> None:
    from hdtrain.exporting.destination import check_destination

    check_destination(options.folder.expanduser(), options.overwrite)

    from hdtrain.exporting.command import export

    export(
        options.model,
        options.folder,
        average=options.average,
        dtype=options.dtype,
        shard_gb=options.shard_gb,
        overwrite=options.overwrite,
        check=not options.no_check,
        kernels=kernel_choice(options),
    )
