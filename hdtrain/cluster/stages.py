"""From a command line to one checked job for each unfinished stage."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hdtrain.cluster.checks import check_cluster
from hdtrain.cluster.job import Job, make_job
from hdtrain.config.overrides import key_of
from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import repetition
from hdtrain.errors import prefixed, require
from hdtrain.files import is_url
from hdtrain.planner.estimate import USABLE_MEMORY, Estimator
from hdtrain.planner.hardware import GIB, hardware_of
from hdtrain.run.chain import Chain, resolve_chain
from hdtrain.run.disk import disk_shortage
from hdtrain.run.resume_plan import ResumePlan, make_resume_plan
from hdtrain.run.runner import check_stage, first_lines
from hdtrain.run.staleness import check_finished_work
from hdtrain.training.benchmarks import check_tasks
from hdtrain.training.data_loading import stage_tokenizer
from hdtrain.training.lineage import lineage_of
from hdtrain.training.plugins import BY_KEYS, reference_plan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    folder: str
    notes: list[str]  # a line for each stage
    jobs: list[Job]
    warnings: list[str]
    too_large: list[str]  # a line for each stage that will not fit, by the planner
    disk_shortage: str | None


def plan_run(overrides: Sequence[str], config_dir: Path | None, dry_run: bool = False) -> Run:
    chain = resolve_chain(overrides, config_dir)
    stages = chain.stages
    resume_plan, target, jobs = make_resume_plan(stages), stages[-1], []
    for config in resume_plan.to_run:
        with prefixed(config.stage.name):
            _check(config)
            until = [] if config is target else [f"run.until={config.stage.name}"]
            jobs.append(make_job(config, [*overrides, *until], config_dir))
    check_finished_work(chain, resume_plan)
    check_tasks(resume_plan.to_run)
    _check_weights(chain, resume_plan, dry_run)
    _check_references(chain, resume_plan, dry_run)
    _check_repetition(chain, resume_plan)
    too_large = list(filter(None, map(_too_large, resume_plan.to_run)))
    notes, shortage = (
        first_lines(chain, resume_plan, on_cluster=True),
        disk_shortage(chain, resume_plan, on_cluster=True),
    )
    return Run(target.run.dir, notes, jobs, chain.warnings(), too_large, shortage)


def _check_weights(chain: Chain, resume_plan: ResumePlan, dry_run: bool) -> None:
    """A job would find them missing only after its wait in the queue."""
    needed = {"init.checkpoint": chain.base} if chain.base and chain.source is chain.base else {}
    reference = filter(None, map(BY_KEYS.reference_model, resume_plan.to_run))
    for key, stored in (needed | {each.planned.key: each.stored for each in reference}).items():
        if dry_run and is_url(stored.name):  # it would write into the run's folder
            continue
        with prefixed(key):
            _ = stored.weights  # this fetches them, and checks their headers


def _check_references(chain: Chain, resume_plan: ResumePlan, dry_run: bool) -> None:
    for config in resume_plan.to_run:
        if reference := BY_KEYS.reference_model(config):
            tokenizer = stage_tokenizer(config, source := chain.source)
            reference.check_tokenizer(tokenizer)
            # A lineage may need the weights, which a dry run does not fetch.
            if source and not source.is_of(config) and not (dry_run and is_url(source.name)):
                reference.check_added_tokens(tokenizer, lineage_of(source).vocabulary)


def _check_repetition(chain: Chain, resume_plan: ResumePlan) -> None:
    passes = defaultdict[str, float](float)
    for config in (config for config in resume_plan.to_run if config.steps and not config.data.source):
        own = chain.text_size(config).passes(config.steps * config.step_tokens, config.data.seq_len)
        for source, count in own.items():
            passes[source] += count
            problem = repetition(config, source, passes[source])
            require(not problem, f"By the end of {config.stage.name}, {problem}")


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
    return Estimator(config, hardware_of(config.cluster), [config.data.seq_len], reference_plan(config))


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
        "hdtrain plan lists the layouts that fit, and --auto-layout takes the best."
    )


def with_planned_layouts(overrides: Sequence[str], config_dir: Path | None) -> list[str]:
    """`overrides`, and for each unfinished stage the layout that the planner recommends on its nodes."""
    added = []
    for config in make_resume_plan(resolve_chain(overrides, config_dir).stages).to_run:
        name, ranks = config.stage.name, config.cluster.ranks
        require(config.cluster.gpus_per_node, "--auto-layout plans for GPUs. Choose some, such as with cluster=gpu.")
        estimator = _estimator(config)
        fitting = estimator.fitting(ranks)
        require(fitting, f"No layout of {name} fits on {ranks} of these GPUs. `hdtrain plan` lists what would help.")
        words = estimator.recommended(fitting).overrides(config)
        log.info("%s takes the planner's layout: %s", name, words)
        added += [f"stages.{name}.{word}" for word in shlex.split(words)]
    replaced = set(map(key_of, added))
    return [override for override in overrides if key_of(override) not in replaced] + added
