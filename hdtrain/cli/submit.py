"""Checks a run, and sends Slurm one job for each unfinished stage. Each job requeues itself until its stage is done."""

import argparse
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from hdtrain.cli.arguments import add_config_arguments
from hdtrain.cluster import slurm
from hdtrain.cluster.job import Job
from hdtrain.config.compose import compose
from hdtrain.config.sweep import expand_sweep
from hdtrain.errors import HIDDEN, UserError, require, without_secrets

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "such as +stage=hd8 cluster=gpu")
    parser.add_argument("-m", "--multirun", action="store_true", help="a run for each combination of KEY=A,B")
    parser.add_argument("--dry-run", action="store_true", help="check, and print the scripts; needs no Slurm")
    parser.add_argument("--strict", action="store_true", help="refuse a layout that the planner says will not fit")
    parser.add_argument("--auto-layout", action="store_true", help="give each stage the planner's fastest layout")


def run(options: argparse.Namespace) -> None:
    commands = expand_sweep(options.overrides, options.config_dir) if options.multirun else [options.overrides]
    config = compose(commands[0], config_dir=options.config_dir)  # a mistyped key need not wait for torch
    if config.checkpoint.mirror:
        from hdtrain.run.restore import restore

        restore([compose(each, config_dir=options.config_dir) for each in commands], dry_run=options.dry_run)
    if options.multirun:
        from hdtrain.run.sweep import warn_of_unswept_differences

        warn_of_unswept_differences(commands, options.config_dir)
    if options.auto_layout:
        from hdtrain.cluster.stages import with_planned_layouts

        commands = [with_planned_layouts(overrides, options.config_dir) for overrides in commands]
    submit_runs(commands, options.config_dir, options.dry_run, options.strict)


def submit_runs(
    commands: Sequence[Sequence[str]], config_dir: Path | None, dry_run: bool, strict: bool = False
) -> None:
    from hdtrain.cluster.stages import plan_run
    from hdtrain.run.mirroring import catch_up

    runs = [plan_run(overrides, config_dir, dry_run) for overrides in commands]
    for planned in runs:
        prefix = f"{planned.folder}: " if len(runs) > 1 else ""
        for note in planned.notes:
            log.info("%s%s", prefix, note)
        for warning in planned.warnings:
            log.warning("%s%s", prefix, warning)
    for line in dict.fromkeys(line for planned in runs for line in planned.too_large):
        require(not strict, line)
        log.warning("%s", line)
    for shortage in filter(None, (planned.disk_shortage for planned in runs)):
        require(dry_run, shortage)  # a dry run may be on another machine, with another disk
        log.warning("Without --dry-run, this would be refused here. %s", shortage)
    for overrides, planned in zip(commands, runs, strict=True):
        if not (planned.jobs or dry_run):
            catch_up(compose(overrides, config_dir=config_dir))
    chains = [planned.jobs for planned in runs if planned.jobs]
    if not chains:
        log.info("Every stage is finished, so there is nothing to submit.")
    elif dry_run:
        print_scripts(job.script for chain in chains for job in chain)
    else:
        chains = _not_yet_queued(chains)
        for chain, numbers in zip(chains, slurm.submit(chains), strict=True):
            for job, number in zip(chain, numbers, strict=True):
                print(f"{number}\t{job.stage}\t{job.log}")


def print_scripts(scripts: Iterable[str]) -> None:
    text = "\n".join(scripts)
    print(shown := without_secrets(text), end="")
    if shown != text:
        log.info("Secrets are shown as %s. The scripts that are submitted have them.", HIDDEN)


def _not_yet_queued(chains: Sequence[list[Job]]) -> list[list[Job]]:
    """A sweep goes on without the runs that are in the queue, so that it can be submitted again with more values."""
    queue, free, refusals = slurm.queued_jobs(), [], []
    for chain in chains:
        if numbers := slurm.jobs_of_run(chain[0].run_dir, queue):
            refusals.append(slurm.already_queued(chain[0].run_dir, numbers))
        else:
            free.append(chain)
    if not free:
        raise UserError("\n".join(refusals))
    for refusal in refusals:
        log.warning("%s", refusal)
    return free
