"""Bringing a run folder to the end of a stage."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hdtrain import attempt
from hdtrain.checkpoint.lock import RunLock
from hdtrain.checkpoint.manifest import checkpoint_step, stage_folder
from hdtrain.checkpoint.recovery import fall_back, find_damage
from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import stage_sources
from hdtrain.distributed import flight_recorder, world
from hdtrain.distributed.settings import execution_of
from hdtrain.doctor.startup import checked_execution, require_compiler
from hdtrain.errors import require
from hdtrain.method.plan import make_plan
from hdtrain.partition.pipeline import split_layers
from hdtrain.partition.ranks import check_layout
from hdtrain.run.allocation import allocate, check_gpus_found
from hdtrain.run.chain import Chain, ChainDraft, draft_chain
from hdtrain.run.disk import disk_shortage
from hdtrain.run.duration import describe_duration, later_steps
from hdtrain.run.heartbeat import ranks_joined
from hdtrain.run.memory import out_of_memory_explained, warn_of_host_memory
from hdtrain.run.mirroring import mirrored
from hdtrain.run.resume_plan import ResumePlan, make_resume_plan
from hdtrain.run.staleness import check_finished_work
from hdtrain.step.trainer import update_rule
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.torch_state import plain_torch
from hdtrain.training.benchmarks import check_tasks, forget_tasks
from hdtrain.training.data_loading import stage_data
from hdtrain.training.guard import Diverged
from hdtrain.training.monitoring.metrics import whole_lines
from hdtrain.training.plugins import BY_KEYS, Plugins, reference_plan
from hdtrain.training.saver import on_any_rank
from hdtrain.training.stage import Stage
from hdtrain.training.stop import StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    finished: bool  # whether the target stage is
    checkpoint: Path | None  # the run's newest
    was_asked_to_stop: bool = False  # even if that came too late to cut anything short

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl of the checkpoint's stage, up to its step."""
        if self.checkpoint is None:
            return []
        step, lines = checkpoint_step(self.checkpoint), whole_lines(self.checkpoint.with_name("metrics.jsonl"))
        return [line for line in lines if line["step"] <= step]


def check_stage(config: Config, ranks: int, plugins: Plugins = BY_KEYS) -> None:
    """All that can be found wrong without building a model or reading the data."""
    check_layout(config, ranks)
    split_layers(make_plan(config.model, config.hd, config.stage.streams), config.parallel, config.data.seq_len)
    execution_of(config)
    update_rule(config.optim)
    stage_sources(config)
    plugins.check(config, ranks)


def checked_draft(overrides: Sequence[str], config_dir: Path | None, plugins: Plugins = BY_KEYS) -> ChainDraft:
    """A mistake need not wait for the text to be tokenised. What fails with the largest batch fails with any."""
    draft = draft_chain(overrides, config_dir)
    if (unsized := draft.resolve("unread")).newest is None:
        to_run = checked_resume_plan(unsized, plugins).to_run
        if any(config.eval.tasks for config in to_run):
            with ranks_joined(to_run[-1].parallel.timeout_minutes):
                world.on_first_rank(lambda: check_tasks(to_run))
    return draft


def train_chain(chain: Chain, plugins: Plugins = BY_KEYS) -> TrainResult:
    """Every rank calls this. It is safe to call again: finished work is not repeated."""
    target = chain.stages[-1]
    with StopRequest() as stop, ExitStack() as held:
        resume_plan = checked_resume_plan(chain, plugins)  # a mistake need not wait for other ranks, or for checksums
        if resume_plan.to_run:
            check_gpus_found(target.cluster)
        held.enter_context(flight_recorder.dumps_in(stage_folder(target).parent))
        held.enter_context(ranks_joined(target.parallel.timeout_minutes))
        world.together(lambda: require_compiler(resume_plan.to_run))
        lock = RunLock(stage_folder(target).parent)
        held.callback(lock.release)
        chain, resume_plan = _claim(chain, resume_plan, lock, plugins)
        held.callback(forget_tasks)
        world.on_first_rank(lambda: check_tasks(resume_plan.to_run))
        world.on_first_rank(lambda: check_finished_work(chain, resume_plan, plugins))
        world.on_first_rank(lambda: _check_disk(chain, resume_plan, plugins))
        for note in first_lines(chain, resume_plan, plugins):
            log.info("%s", note)
        for warning in chain.warnings():
            log.warning("%s", warning)
        with mirrored(target) as wait_for_mirror:
            try:
                finished, newest = _run_stages(chain, resume_plan.to_run, stop, plugins), _newest(chain)
            except Diverged:  # all ranks raise it, and no job follows that would catch up
                wait_for_mirror(stop.arrived)
                raise
            if finished:
                wait_for_mirror(stop.arrived)
        if finished:
            log.info("Done: the model is in %s", stage_folder(target))
        else:
            is_users = stop.file and attempt.FOLDER not in os.environ  # a job's own goes with its attempt
            condition = f", once {stop.file} is removed" if is_users else ""
            log.info("Stopped. The same command goes on from %s%s.", newest or "the start", condition)
        return TrainResult(finished, newest, not finished or any(on_any_rank(stop.arrived())))


def first_lines(
    chain: Chain, resume_plan: ResumePlan, plugins: Plugins = BY_KEYS, *, on_cluster: bool = False
) -> list[str]:
    """What a command will do, what it has chosen, and how long that will take."""
    lines = resume_plan.notes + chain.notes()
    if not any(steps for _, steps in resume_plan.work):
        return lines
    duration = describe_duration(resume_plan.work, on_cluster=on_cluster, plugins=plugins)
    return [*lines, *chain.choices, f"To go are {duration}."]


def checked_resume_plan(chain: Chain, plugins: Plugins = BY_KEYS) -> ResumePlan:
    resume_plan = make_resume_plan(chain.stages)
    for config in resume_plan.to_run:
        check_stage(config, world.size(), plugins)
    return resume_plan


def _claim(chain: Chain, resume_plan: ResumePlan, lock: RunLock, plugins: Plugins) -> tuple[Chain, ResumePlan]:
    """Locks the run folder, and makes sure that its newest checkpoint is intact. A finished run is only read."""
    newest = _newest(chain)
    if not any(on_any_rank(bool(resume_plan.to_run))) and newest and not find_damage(newest):
        return chain, resume_plan
    world.on_first_rank(lock.acquire)
    # Look again: until now another run could have changed the folder.
    if newest := _newest(chain):
        fall_back(newest.parent)
    elif base := chain.base:
        world.together(lambda: base.verify(dist.get_rank(), dist.get_world_size()))
    if chain.base and (origin := chain.origin):
        if not newest:
            origin = replace(origin, fingerprint=chain.base.fingerprint(world.shared_out))
            chain = replace(chain, origin=origin)
        world.on_first_rank(lambda: origin.record(chain.stages))
    return chain, world.on_first_rank(lambda: checked_resume_plan(chain, plugins))


def _check_disk(chain: Chain, resume_plan: ResumePlan, plugins: Plugins) -> None:
    """A job that goes on with a run has nobody to tell, and may still train for days."""
    if shortage := disk_shortage(chain, resume_plan, plugins):
        require(chain.newest and "SLURM_JOB_ID" in os.environ, shortage)
        log.warning("%s", shortage)


def _run_stages(chain: Chain, to_run: Sequence[Config], stop: StopRequest, plugins: Plugins) -> bool:
    """Returns whether all are finished."""
    source = _source(chain)
    # All stages' data first: a bad line must not surface days into the run.
    datasets = [stage_data(config, source, plugins) for config in to_run]
    require(
        len({data.tokenizer is None for data in datasets}) < 2,
        "Some stages read text, and others ids of an unnamed tokenizer. Set data.tokenizer to the one that made those.",
    )
    require(
        all(data.tokenizer for data in datasets) or not any(config.eval.tasks for config in to_run),
        "eval.tasks needs a tokenizer, and this model has none. Set data.tokenizer to the one that made its ids.",
    )
    for config, data in zip(to_run, datasets, strict=True):
        if any(on_any_rank(stop.arrived())):
            return False
        # A user's classes have run by now, and may have changed torch's settings.
        with plain_torch(), world.layout(config.parallel), out_of_memory_explained(config, lambda: chain.newest):
            warn_of_host_memory(config)
            base = chain.origin.fingerprint if chain.origin else None
            micro_batch, recomputation = allocate(config, reference_plan(config, plugins))
            execution = checked_execution(config, recomputation)
            later = later_steps(config, to_run, plugins)
            if not Stage(config, execution, _source(chain), data, micro_batch, plugins, base).run(stop, later):
                return False
    return True


def _newest(chain: Chain) -> Path | None:
    """As rank 0 sees it: another machine's listing of a shared folder may be stale."""
    return world.on_first_rank(lambda: chain.newest)


def _source(chain: Chain) -> StoredModel | None:
    newest = _newest(chain)
    return open_checkpoint(newest) if newest else chain.base
