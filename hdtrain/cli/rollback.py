"""Takes a stopped run back to a checkpoint, and can leave out the batches after it. It deletes nothing."""

import argparse
import shutil
from pathlib import Path

from hdtrain.cluster import slurm
from hdtrain.cluster.job import slurm_folder
from hdtrain.errors import require

MOST_SKIPPED = 10**6  # batches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stage", type=Path, metavar="STAGE", help="its folder, such as runs/default/hd4")
    parser.add_argument("--to", type=int, required=True, metavar="STEP", help="a step of it that has a checkpoint")
    parser.add_argument(
        "--skip", type=int, metavar="N", help="leave out the next N batches, in place of an earlier N from that step"
    )


def run(options: argparse.Namespace) -> None:
    skip = options.skip
    require(0 <= (skip or 0) <= MOST_SKIPPED, f"--skip is {skip}, but must be from 0 to {MOST_SKIPPED:,}.")

    from hdtrain.run.rollback import roll_back, stage_in_run

    folder = stage_in_run(options.stage)
    run_dir = folder.parent.resolve()
    if slurm_folder(run_dir).is_dir() and shutil.which("squeue"):  # a job that waits holds no lock
        numbers = slurm.jobs_of_run(run_dir, slurm.queued_jobs())
        require(not numbers, slurm.already_queued(run_dir, numbers))
    roll_back(folder, options.to, skip)
