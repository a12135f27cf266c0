"""From a command line to one checked job for each unfinished stage."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hdtrain.cluster.checks import check_cluster
from hdtrain.cluster.job import Job, make_job
from hdtrain.config.convert import differences
from hdtrain.config.overrides import key_of
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.planner.estimate import USABLE_MEMORY, Estimator
from hdtrain.planner.hardware import GIB, hardware_of
from hdtrain.planner.ranks import as_overrides
from hdtrain.training.chain import resolve_chain
from hdtrain.training.changes import listed
from hdtrain.training.plugins import frozen_plan
from hdtrain.training.resume_plan import make_resume_plan
from hdtrain.training.run import check_stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: str
    notes: list[str]  # a line for each stage
    jobs: list[Job]
    warnings: list[str]
    too_large: list[str]  # a line for each stage that will not fit, by the planner


def plan_run(overrides: Sequence[str], config_dir: Path | None) -> Run:
    chain = resolve_chain(overrides, config_dir)
    stages = chain.stages
    resume_plan, target, jobs = make_resume_plan(stages), stages[-1], []
    for config in resume_plan.to_run:
        try:
            _check(config)
            own = overrides if config is target else _for_earlier_stage(overrides, config, stages, config_dir)
            jobs.append(make_job(config, own, config_dir))
        except UserError as error:
            raise UserError(f"{config.stage.name}: {error}") from error
    too_large = list(filter(None, map(_too_large, resume_plan.to_run)))
    return Run(target.run.dir, resume_plan.notes + chain.notes(), jobs, chain.warnings(resume_plan.to_run), too_large)


def _check(config: Config) -> None:
    check_cluster(config.cluster)
    require(
        not config.cluster.gpus_per_node or config.train.precision != "fp32",
        "train.precision is fp32, but attention on GPUs takes half precision. Use bf16.",
    )
    # The device and the kernels of this machine say nothing about those of the job's.
    anywhere = replace(config.train, precision="auto", attention="auto", transformer_engine="auto")
    check_stage(replace(config, train=anywhere), config.cluster.ranks)


def _estimator(config: Config) -> Estimator:
    return Estimator(config, hardware_of(config.cluster), [config.data.seq_len], frozen_plan(config))


def _too_large(config: Config) -> str | None:
    cluster = config.cluster
    if not cluster.gpus_per_node:
        return None
    estimator = _estimator(config)
    estimate, hardware = estimator.estimate(config, cluster.ranks), estimator.hardware
    if estimate.fits:
        return None
    if estimate.peak_memory <= USABLE_MEMORY * hardware.memory_gib * GIB:
        need = f"{estimate.host_memory / GIB:,.1f} GiB on a node's host, and cluster.memory is {cluster.memory}"
    else:
        usable = f"{USABLE_MEMORY:.0%} of cluster.gpu_memory={hardware.memory_gib:g} counts as usable"
        need = f"{estimate.peak_memory / GIB:,.1f} GiB on a GPU, and {usable}"
    return (
        f"{config.stage.name} will not fit, by the planner: it needs {need}. "
        "hdtrain plan lists the layouts that fit, and --auto-layout takes the fastest."
    )


def with_planned_layouts(overrides: Sequence[str], config_dir: Path | None) -> list[str]:
    """`overrides`, and for each unfinished stage the layout that the planner finds fastest on its nodes."""
    added = []
    for config in make_resume_plan(resolve_chain(overrides, config_dir).stages).to_run:
        name, ranks = config.stage.name, config.cluster.ranks
        require(config.cluster.gpus_per_node, "--auto-layout plans for GPUs. Choose some, such as with cluster=gpu.")
        fitting = _estimator(config).fitting(ranks)
        require(fitting, f"No layout of {name} fits on {ranks} of these GPUs. `hdtrain plan` lists what would help.")
        best = fitting[0].config
        words = f"{as_overrides(best.parallel, config.parallel)} train.recompute={str(best.train.recompute).lower()}"
        log.info("%s takes the planner's layout: %s", name, words)
        added += [f"stages.{name}.{word}" for word in shlex.split(words)]
    replaced = set(map(key_of, added))
    return [override for override in overrides if key_of(override) not in replaced] + added


def _for_earlier_stage(
    overrides: Sequence[str], config: Config, stages: Sequence[Config], config_dir: Path | None
) -> list[str]:
    """The overrides that make `config` the target, without those that speak of the real target alone."""
    target = stages[-1]
    of_target = ("stage.", f"stages.{target.stage.name}.")
    own = [f"+stage=hd{config.stage.streams}"]
    own += [override for override in overrides if not (key_of(override) + ".").startswith(of_target)]
    if target.train.tokens is not None:  # a shorter chain would share it out differently
        shares = {f"stages.{each.stage.name}.stage.tokens": f"{each.stage.tokens:.0f}" for each in stages[:-1]}
        shares["train.tokens"] = "null"
        own = [override for override in own if key_of(override) not in shares]
        own += [f"{key}={value}" for key, value in shares.items()]
        config = replace(config, train=replace(config.train, tokens=None))
    alone = resolve_chain(own, config_dir).stages[-1]
    changes = differences(replace(config, stages={}), replace(alone, stages={}))
    require(not changes, f"As a job of its own it would differ: {listed(changes)}. Submit this stage first, by itself.")
    return own
