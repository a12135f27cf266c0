"""The disk that a stage's checkpoints take, from its configuration alone."""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from hdtrain.config.durability import KEEP, Save
from hdtrain.config.schema import Config
from hdtrain.spec.part import FLOAT32
from hdtrain.spec.tensors import tensor_specs
from hdtrain.spec.trainable import Trainable

# A stage's saves and prunings are played through. Where there are more, that goes in strides.
_MOST_SAVES, _MOST_PRUNINGS = 100_000, 200


class CheckpointSize(NamedTuple):
    """Bytes of tensors."""

    written: int  # by every save
    frozen: int  # written once, and then linked

    @property
    def total(self) -> int:
        return self.written + self.frozen


class DiskUse(NamedTuple):
    checkpoints: int  # at the stage's end
    kept: int  # the bytes that it has added by then
    peak: int  # the most that it adds on the way, with the checkpoint being written


def checkpoint_size(config: Config, width: int, step: int | None = None) -> CheckpointSize:
    """At a step, or else once all has thawed that ever will. `width` is the bytes of a weight: 4 in fp32, or else 2."""
    trainable, master = Trainable.of(config, step), FLOAT32 * (width < FLOAT32)
    written = frozen = 0
    for key, spec in trainable.with_adapters(tensor_specs(config.model, config.stage.streams)).items():
        if spec.trained and trainable.trains(key):
            moments = 1 if config.optim.name == "muon" and spec.is_linear else 2
            written += spec.size * (width + master + moments * FLOAT32)
        else:
            frozen += spec.size * width
    return CheckpointSize(written, frozen)


def disk_use(
    config: Config, width: int, hours: float, before: Config | None = None, present: Mapping[Save, int] | None = None
) -> DiskUse:
    """The whole stage takes `hours`, and starts from a checkpoint of `before`.

    `present` has the checkpoints that it has already, oldest first, each with the bytes that pruning it would free.
    """
    early, late = (checkpoint_size(config, width, step) for step in (0, config.steps))
    sizes, held = dict(present or {}), list(present or ())
    start = held[-1] if held else Save(0, 0, False)
    frozen = Trainable.of(config, config.steps).frozen_counters
    is_linked = frozen and before is not None and Trainable.of(before, before.steps).frozen_counters == frozen
    fixed = late.frozen * (not is_linked) - sum(sizes.values())
    saves = list(islice(_saves(config, start, hours / max(1, config.steps)), _MOST_SAVES))
    sizes |= {save: (late if save.step > (config.optim.frozen_steps or 0) else early).written for save in saves}
    stride, peak = -(-len(saves) // _MOST_PRUNINGS), 0
    for first in range(0, len(saves), stride):
        *earlier, newest = saves[first : first + stride]
        held = [*config.checkpoint.kept([*held, *earlier], is_finished=False), newest]
        peak = max(peak, fixed + sum(map(sizes.__getitem__, held)))
    held = config.checkpoint.kept(held, is_finished=True)
    return DiskUse(len(held), fixed + sum(map(sizes.__getitem__, held)), peak)


def chain_peak(stages: Iterable[DiskUse]) -> int:
    """The free bytes that they need, one after the other."""
    kept = peak = 0
    for stage in stages:
        kept, peak = kept + stage.kept, max(peak, kept + stage.peak)
    return peak


def _saves(config: Config, start: Save, step_hours: float) -> Iterator[Save]:
    """Before the newest that will be kept, only the milestones and about a hundred others."""
    policy, step, steps = config.checkpoint, start.step, config.steps
    every, named = policy.every or steps + 1, sorted([*policy.milestones, max(step, steps) + 1])
    timed = math.ceil(policy.minutes / 60 / step_hours) if policy.minutes and step_hours else steps
    newest = steps - (2 + (policy.keep or KEEP)) * min(every, timed)
    while True:
        periodic = max(min(step + timed, (step // every + 1) * every), min(step + steps // 100, newest))
        regular = (step // policy.milestone_every + 1) * policy.milestone_every if policy.milestone_every else steps
        step = min(steps, periodic, regular, named[bisect(named, step)])
        yield Save(step, start.hours + (step - start.step) * step_hours, policy.is_milestone(step))
        if step == steps:
            return
