"""Bringing a run folder to the end of a stage."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from hdtrain.checkpoint.lock import RunLock
from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.checkpoint.recovery import fall_back, find_damage
from hdtrain.config.schema import Config
from hdtrain.data.stage import stage_sources
from hdtrain.doctor.startup import checked_execution, require_compiler
from hdtrain.engine import world
from hdtrain.engine.settings import execution_of
from hdtrain.method.plan import make_plan
from hdtrain.planner.pipeline import split_layers
from hdtrain.planner.ranks import check_layout
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.training.agenda import Agenda, make_agenda
from hdtrain.training.allocation import check_gpus_found
from hdtrain.training.chain import Chain, stage_folder
from hdtrain.training.feeding import stage_data
from hdtrain.training.lifeline import Lifeline
from hdtrain.training.saver import on_any_rank
from hdtrain.training.stage import Stage
from hdtrain.training.stop import StopRequest
from hdtrain.training.trackers import check_trackers

log = logging.getLogger(__name__)


def check_stage(config: Config, ranks: int) -> None:
    """All that can be found wrong without building a model or reading the data."""
    check_layout(config, ranks)
    split_layers(make_plan(config.model, config.hd, config.stage.streams), config.parallel, config.data.seq_len)
    execution_of(config)
    stage_sources(config)
    check_trackers(config)


def train(chain: Chain) -> bool:
    """Every rank calls this. It is safe to call again: finished work is not repeated.

    Returns whether it was asked to stop, even if that came too late to cut anything short.
    """
    target = chain.stages[-1]
    with StopRequest() as stop, ExitStack() as held:
        agenda = _checked_agenda(chain)  # a mistake need not wait for other ranks, or for checksums
        if agenda.to_run:
            check_gpus_found(target.cluster)
        world.start(target.parallel.timeout_minutes)
        world.together(lambda: require_compiler(agenda.to_run))
        lock = RunLock(stage_folder(target).parent)
        held.callback(lock.release)
        held.enter_context(Lifeline(target.parallel.timeout_minutes))
        agenda = _claim(chain, agenda, lock)
        for note in agenda.notes + chain.notes():
            log.info("%s", note)
        for warning in chain.warnings(agenda.to_run):
            log.warning("%s", warning)
        if _run_stages(chain, agenda.to_run, stop):
            log.info("Done: the model is in %s", stage_folder(target))
            return any(on_any_rank(stop.arrived()))
        condition = f", once {stop.file} is removed" if stop.file else ""
        log.info("Stopped. The same command goes on from %s%s.", _newest(chain) or "the start", condition)
        return True


def _checked_agenda(chain: Chain) -> Agenda:
    agenda = make_agenda(chain.stages)
    for config in agenda.to_run:
        check_stage(config, int(os.environ.get("WORLD_SIZE", 1)))
    return agenda


def _claim(chain: Chain, agenda: Agenda, lock: RunLock) -> Agenda:
    """Locks the run folder, and makes sure that its newest checkpoint is whole. A finished run is only read."""
    newest = _newest(chain)
    if not any(on_any_rank(bool(agenda.to_run))) and newest and not find_damage(newest):
        return agenda
    world.on_first_rank(lock.acquire)
    # Look again: until now another run could have changed the folder.
    if newest := _newest(chain):
        fall_back(newest.parent)
    elif base := chain.base:
        world.together(lambda: base.verify(dist.get_rank(), dist.get_world_size()))
    if chain.base and (origin := chain.origin):
        if not newest:
            origin = replace(origin, fingerprint=chain.base.fingerprint(world.shared_out))
        world.on_first_rank(lambda: origin.write(stage_folder(chain.stages[-1]).parent))
    return world.on_first_rank(lambda: _checked_agenda(chain))


def _run_stages(chain: Chain, to_run: Sequence[Config], stop: StopRequest) -> bool:
    """Returns whether all are finished."""
    source = _source(chain)
    # All stages' data first: a bad line must not surface days into the run.
    datasets = [stage_data(config, source) for config in to_run]
    for config, data in zip(to_run, datasets, strict=True):
        if any(on_any_rank(stop.arrived())):
            return False
        with world.layout(config.parallel):
            if not Stage(config, checked_execution(config), _source(chain), data).run(stop):
                return False
    return True


def _newest(chain: Chain) -> Path | None:
    """As rank 0 sees it: another machine's listing of a shared folder may be stale."""
    saved = world.on_first_rank(lambda: [path for config in chain.stages for path in checkpoints(stage_folder(config))])
    return saved[-1] if saved else None


def _source(chain: Chain) -> StoredModel | None:
    newest = _newest(chain)
    return open_checkpoint(newest) if newest else chain.base
