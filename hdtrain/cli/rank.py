"""`hdtrain train` as one task of srun. hdtrain/cluster/job.sh starts it, with the same arguments."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hdtrain import attempt
from hdtrain.cli.main import run_command
from hdtrain.cluster.supervisor import supervised
from hdtrain.config.cluster import STOP_FILE

DONE_FILE = "HDTRAIN_DONE_FILE"


def take_slurm_rank() -> None:
    """Sets the variables that torchrun would."""
    ranks = int(os.environ["SLURM_STEP_NUM_TASKS"])
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
        WORLD_SIZE=str(ranks),
        LOCAL_WORLD_SIZE=str(ranks // int(os.environ["SLURM_STEP_NUM_NODES"])),
    )


def main(arguments: Sequence[str]) -> int:
    # USR1 would otherwise kill a rank that is still importing.
    signal.signal(signal.SIGUSR1, lambda *unused: Path(os.environ[STOP_FILE]).touch())
    take_slurm_rank()
    try:
        return run_command("train", arguments, _train_and_mark)
    except SystemExit as end:
        if end.code:
            attempt.note_failure(attempt.Blame("mistake", ()), "The command was refused, for the reason above.")
        raise


def _train_and_mark(options: argparse.Namespace) -> None:
    """Tells the batch script whether the target stage is finished: a run that was stopped exits 0 as well."""
    from hdtrain.cli.train import train  # not before USR1 is handled

    try:
        if train(options) and os.environ["RANK"] == "0":
            Path(os.environ[DONE_FILE]).touch()
    except BaseException as error:
        attempt.note_error(error)
        raise


if __name__ == "__main__":
    sys.exit(supervised(partial(main, sys.argv[1:])))
