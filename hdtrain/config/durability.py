"""The keys that keep a run alive and its work safe."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hdtrain.config.fields import fraction, from_zero, verbatim

KEEP, KEEP_HOURS = 2, 12.0


class Save(NamedTuple):
    step: int
    hours: float  # that its stage had trained. Time in a queue does not count: nothing can spike there
    is_milestone: bool


@dataclass
class CheckpointConfig:
    every: int = from_zero(500)  # steps between saves; 0 is never
    minutes: float = from_zero(30.0)  # also save when the last save is this old; 0 is never
    keep: int | None = None  # the newest checkpoints of each stage to keep; None is 2
    keep_hours: float | None = from_zero(None)  # also keep one this old; None is 12, or 0 (none) if `keep` is set
    milestones: list[int] = field(default_factory=list)  # steps of a stage that are saved, and never pruned
    milestone_every: int = from_zero(0)  # so are the multiples of this; 0 is none
    check_disk: bool = True  # refuse to start if the disk cannot hold what will be kept
    mirror: str | None = verbatim(may_be_url=True)  # a URL or folder that gets a copy of the run, to restore it from
    mirror_wait_minutes: float = from_zero(60.0)  # how long a finished run waits for its last copy

    def is_milestone(self, step: int) -> bool:
        return step in self.milestones or (self.milestone_every > 0 and step % self.milestone_every == 0)

    def kept(self, saves: Sequence[Save], *, is_finished: bool) -> list[Save]:
        """Of a stage's checkpoints, oldest first: the milestones, the newest, and up to two to go far back to."""
        steps = {save.step for save in (*saves[-(self.keep or KEEP) :], *self._far_back(saves)[: 2 - is_finished])}
        return [save for save in saves if save.is_milestone or save.step in steps]

    def _far_back(self, saves: Sequence[Save]) -> list[Save]:
        """The newest that is old enough, or else the oldest, and the one that will take its place."""
        age = (KEEP_HOURS if self.keep is None else 0) if self.keep_hours is None else self.keep_hours
        # Going back to a stage's first hour saves little over starting it again. So a short run keeps no more.
        worthy = [save for save in saves if age and save.hours >= age / 12]
        if not worthy:
            return []
        old = next((save for save in reversed(worthy) if save.hours + age <= worthy[-1].hours), worthy[0])
        return [old, *[save for save in worthy if save.hours >= old.hours + age][:1]]


@dataclass
class FailuresConfig:
    most_in_a_row: int = 5  # this many non-finite steps in a row stop the run
    most_skipped: float = fraction(0.05)  # skipping more than this share of any 500 steps stops the run; 2 always pass
    spike_factor: float | None = None  # skips a step whose gradient norm is above this many times the recent median
    spike_window: int = 32  # steps in that median
