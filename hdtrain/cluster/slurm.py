"""Talking to Slurm. Either every job of a submission is queued, or none is."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hdtrain.cluster.job import Job, run_tag
from hdtrain.errors import UserError, prefixed, require
from hdtrain.files import write_whole

log = logging.getLogger(__name__)

_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


def queued_jobs() -> dict[int, str]:
    """The name of each job that waits, runs or is ending, whoever submitted it."""
    listing = _call("squeue", "--all", "--noheader", "--format=%A %j")
    return {int(number): name for number, name in re.findall(r"^(\d+) (.*)$", listing, re.MULTILINE)}


def queued_tasks() -> list[tuple[int, int, str]]:
    """The same for the tasks of job arrays: the array's number, the task's, and the name."""
    listing = _call("squeue", "--all", "--array", "--noheader", "--format=%F %K %j")
    return [(int(array), int(task), name) for array, task, name in re.findall(r"(?m)^(\d+) (\d+) (.*)$", listing)]


def configuration() -> str:
    return _call("scontrol", "show", "config")


def submit_alone(job: Job) -> int:
    """Beside whatever else its folder has in the queue."""
    job.folder.mkdir(parents=True, exist_ok=True)
    write_whole(job.folder / f"{job.stage}.sbatch", job.script, private=True)
    return _sbatch(job, "--requeue")


def jobs_of_run(run_dir: Path, queue: dict[int, str]) -> list[int]:
    return sorted(number for number, name in queue.items() if name.endswith(run_tag(run_dir)))


def already_queued(run_dir: Path, numbers: Sequence[int]) -> str:
    listed = " ".join(map(str, numbers))
    return f"{run_dir} already has jobs in the queue. Let them finish, or first run: scancel {listed}"


def submit(chains: Sequence[Sequence[Job]]) -> list[list[int]]:
    """Queues chains of jobs, in which each waits for the one before. Returns their numbers."""
    numbers: list[list[int]] = []
    try:
        # The first of each chain is held until all are in, so that nothing has run if one is refused.
        for chain in chains:
            own: list[int] = []
            numbers.append(own)
            for job in chain:
                own.append(_sbatch(job, f"--dependency=afterok:{own[-1]}" if own else "--hold"))
        queue = queued_jobs()
        for chain, own in zip(chains, numbers, strict=True):
            # Of two submissions at the same moment, the later always sees the earlier.
            rivals = [number for number in jobs_of_run(chain[0].run_dir, queue) if number < own[0]]
            require(not rivals, already_queued(chain[0].run_dir, rivals))
            for job in chain:
                write_whole(job.folder / f"{job.stage}.sbatch", job.script, private=True)
        heads = [own[0] for chain, own in zip(chains, numbers, strict=True) if "--hold" not in chain[0].options]
        if heads:
            _call("scontrol", "release", ",".join(map(str, heads)))
    except BaseException:
        _withdraw([str(number) for own in numbers for number in own])
        raise
    return numbers


def _sbatch(job: Job, condition: str) -> int:
    job.folder.mkdir(parents=True, exist_ok=True)  # Slurm fails a job without a word if it cannot open the log
    with prefixed(job.stage):
        # Options here win over SBATCH_ variables, and those in the script would not.
        answer = _call("sbatch", "--parsable", *job.sbatch_options, condition, stdin=job.script)
    if not (found := re.search(r"^(\d+)(;.*)?$", answer, re.MULTILINE)):
        raise UserError(f"{job.stage}: sbatch answered {answer!r}, with no job number. Look for the job in squeue.")
    return int(found[1])


def _withdraw(numbers: Sequence[str]) -> None:
    if not numbers:
        return
    try:
        _call("scancel", *numbers)
        log.info("Cancelled what was already queued: %s.", " ".join(numbers))
    except UserError as error:
        log.warning("%s Cancel the jobs that were queued with: scancel %s", error, " ".join(numbers))


def _call(program: str, *arguments: str, stdin: str = "") -> str:
    require(shutil.which(program), f"There is no {program} here. Submit from a Slurm login node, or use --dry-run.")
    done = subprocess.run(
        [program, *arguments], input=stdin, env=_environment(), capture_output=True, encoding="utf-8", errors="replace"
    )
    said = " ".join(done.stderr.split())
    require(done.returncode == 0, f"{said.rstrip('.') or f'{program} failed with status {done.returncode}'}.")
    if said:
        log.warning("%s", said)
    return done.stdout


def _environment() -> dict[str, str]:
    """Without filters that would hide jobs, and without the shape of an allocation that the user is working in."""
    dropped = ("SQUEUE_", "SCANCEL_", *(["SLURM_", "SRUN_"] if "SLURM_JOB_ID" in os.environ else []))
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped) or name.startswith(_CLIENT_SETTINGS)
    }
