"""Trains matched arms, by default n=1 and n=4, and says whether the difference between them is real."""

import argparse
import logging
import os
from dataclasses import replace
from pathlib import Path

from hdtrain import work_queues
from hdtrain.cli.arguments import add_config_arguments, counts, whole_numbers
from hdtrain.cli.submit import submit_runs
from hdtrain.config.compose import compose
from hdtrain.files import write_whole

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "for all arms, such as init.checkpoint=MODEL run.dir=DIR stage.tokens=1e8")
    parser.add_argument("--streams", type=counts, default=(), metavar="N,…", help="an arm for each (default: 1,4)")
    parser.add_argument(
        "--arm",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="a further arm, at the last n unless it sets stage.streams; give it after the overrides of all arms",
    )
    parser.add_argument("--seeds", type=whole_numbers, default=(), metavar="N,…", help="run each arm with each")
    parser.add_argument("--equal-flops", action="store_true", help="also judge the last n at equal FLOPs")
    parser.add_argument("--submit", action="store_true", help="send the runs to Slurm; run again for the verdict")
    parser.add_argument("--dry-run", action="store_true", help="check, and say what it will cost")


def run(options: argparse.Namespace) -> None:
    config = compose(options.overrides, config_dir=options.config_dir)
    root = Path(config.run.dir).expanduser()
    work_queues.choose(config.parallel.tp > 1)

    from hdtrain.report.page import render
    from hdtrain.report.runs import read_runs
    from hdtrain.run.restore import restore, restore_together
    from hdtrain.run.sweep import is_finished, train_runs
    from hdtrain.trial.arms import Design, make_arms
    from hdtrain.trial.cost import describe_cost
    from hdtrain.trial.matching import check_same_bases
    from hdtrain.trial.verdict import as_json, judge
    from hdtrain.trial.wording import in_words

    chosen = options.streams, options.arm, options.seeds, options.equal_flops
    design = Design(options.overrides, *chosen, options.config_dir)
    is_alone = options.submit or options.dry_run
    if config.checkpoint.mirror:
        configs = [run.config for arm in make_arms(replace(design, text="estimated")) for run in arm.runs.values()]
        restore(configs, dry_run=options.dry_run) if is_alone else restore_together(configs)
    arms = make_arms(replace(design, text="estimated") if is_alone else design)
    # Seed by seed, so that the first comparison is whole as early as can be.
    runs = [arm.runs[seed] for seed in arms[0].runs for arm in arms]
    unfinished = [run for run in runs if not is_finished(run.config) and not run.divergence]
    check_same_bases([run.config for run in runs if run in unfinished or is_finished(run.config)])
    for line in describe_cost(arms, unfinished, options.submit):
        log.info("%s", line)
    commands = [run.overrides for run in unfinished]
    if commands and options.submit:
        submit_runs(commands, options.config_dir, options.dry_run)
        log.info("When the jobs have ended, the same command gives the verdict.")
        return
    if options.dry_run:
        return
    # All runs, so that every rank takes the same ones, whatever it has seen of the folders.
    finished = train_runs([run.overrides for run in runs], options.config_dir, past_divergence=True)
    if finished and int(os.environ.get("RANK", 0)) == 0:
        result = judge(arms)
        verdict = "\n".join(in_words(result))
        print(verdict)
        write_whole(root / "trial.json", as_json(result))
        folders = [Path(run.config.run.dir).expanduser() for run in runs]
        write_whole(root / "report.html", render(read_runs(folders), "hdtrain trial", verdict))
        log.info("The verdict is in %s, and the curves are in %s.", root / "trial.json", root / "report.html")
