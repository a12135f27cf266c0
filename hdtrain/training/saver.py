"""When a stage saves and prunes, and when it stops. Every rank decides alike."""

import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from hdtrain.checkpoint.manifest import Progress
from hdtrain.checkpoint.writer import CheckpointWriter
from hdtrain.config.schema import Config
from hdtrain.engine import world
from hdtrain.errors import UserError
from hdtrain.training.stop import StopRequest

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def on_any_rank(*flags: bool) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(counts, group=world.host_group())
    return [count > 0 for count in counts.tolist()]


class CannotGoOn(UserError):
    """All ranks raise it alike, with their state whole, so they can still save."""


def between_steps(action: Callable[[], Result]) -> Result:
    """Every rank calls this. Where `action` meets a fault of the user's files on one, all raise CannotGoOn."""
    results, message = [], ""
    try:
        results.append(action())
    except UserError as error:
        message = str(error)
    if any(on_any_rank(not results)):
        raise CannotGoOn(next(filter(None, world.together(lambda: message))))
    return results[0]


class Saver:
    def __init__(self, config: Config, step: int, writer: CheckpointWriter, save: Callable[[], None]) -> None:
        self._config, self._writer, self._save = config, writer, save
        self._saved_step, self._saved_at = step, time.monotonic()

    def is_behind(self, progress: Progress) -> bool:
        """Whether finite steps would be lost without a save."""
        return progress.step > self._saved_step and not progress.non_finite_in_a_row

    def after_step(self, progress: Progress, stop: StopRequest) -> bool:
        """Saves if it is time, and returns whether to leave the stage: then the save is whole."""
        every, minutes, step = self._config.checkpoint.every, self._config.checkpoint.minutes, progress.step
        overdue = 0 < 60 * minutes <= time.monotonic() - self._saved_at
        stopping, signalled, overdue, failed = on_any_rank(stop.arrived(), stop.signalled, overdue, self._writer.failed)
        if failed:
            self._writer.wait()  # raises
        if stopping:
            hurried = signalled and "TORCHELASTIC_RUN_ID" in os.environ
            hint = " If it got the signal, torchrun waits only --shutdown-timeout (30 s by default)." if hurried else ""
            log.info("Asked to stop: saving step %d.%s", step, hint)

        # Non-finite steps may come from the weights themselves. So until a step is finite, older checkpoints stay,
        # and a save that can wait does.
        sound, leaving = not progress.non_finite_in_a_row, stopping or step == self._config.steps
        if sound:
            self._writer.prune()
        due = overdue or (every and step // every > self._saved_step // every)
        if leaving or self._config.checkpoint.is_milestone(step) or (sound and due):
            self._save()
            self._saved_step, self._saved_at = step, time.monotonic()
        if leaving:
            if sound:
                self._writer.prune()
            self._writer.wait()
        return leaving
