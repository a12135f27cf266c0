"""When a stage saves and prunes, and when it stops. Every rank decides alike."""

import logging
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
import torch.distributed as dist

from hdtrain import attempt, process
from hdtrain.checkpoint.manifest import Progress
from hdtrain.checkpoint.writer import CheckpointWriter
from hdtrain.config.schema import Config
from hdtrain.distributed import world
from hdtrain.errors import UserError
from hdtrain.training.stop import StopRequest

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def on_any_rank(*flags: bool) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.int32)
    dist.all_reduce(counts, group=world.host_group())
    return [count > 0 for count in counts.tolist()]


class CannotGoOn(UserError):
    """All ranks raise it alike, with their state intact, so they can still save. Its cause is what failed."""


def between_steps(action: Callable[[], Result]) -> Result:
    """Every rank calls this. Where `action` fails on one, in the user's files or code, all raise CannotGoOn."""
    results, cause = [], None
    try:
        results.append(action())
    except BaseException as error:
        cause = error
    if any(on_any_rank(not results)):
        failures = world.together(lambda: None if cause is None else _for_other_ranks(cause))
        message, copy, blame = next(filter(None, failures))
        with suppress(Exception):  # not every error can be copied
            if cause is None:
                cause = pickle.loads(copy)
                attempt.blamed(cause, *blame).add_note(message)
        raise attempt.blamed(CannotGoOn(message), *blame) from cause
    return results[0]


def _for_other_ranks(error: BaseException) -> tuple[str, bytes, attempt.Blame]:
    """They raise a copy, so that one `except` serves all ranks. A command prints only the first rank's traceback."""
    message = str(error) if isinstance(error, UserError) else f"Rank {dist.get_rank()} failed with {error!r}."
    with suppress(Exception):
        if not (process.is_ours and isinstance(error, Exception)):
            return message, pickle.dumps(error), attempt.blame_for(error)
    return message, b"", attempt.blame_for(error)


@contextmanager
def causes_raised() -> Iterator[None]:
    """In place of CannotGoOn: a user's exception reaches the user as it was."""
    try:
        yield
    except CannotGoOn as reason:
        error = reason if reason.__cause__ is None else reason.__cause__
        raise error from error.__cause__


class Saver:
    """`announce` gets the step of each save, once that is complete and before another can replace it."""

    def __init__(
        self,
        config: Config,
        step: int,
        writer: CheckpointWriter,
        save: Callable[[], None],
        announce: Callable[[int], None],
    ) -> None:
        self._config, self._writer, self._save, self._announce = config, writer, save, announce
        self._saved_step, self._saved_at, self._is_announced = step, time.monotonic(), True

    def _complete_save(self) -> None:
        self._writer.wait()
        if not self._is_announced:
            self._is_announced = True
            between_steps(lambda: self._announce(self._saved_step))

    def is_behind(self, progress: Progress) -> bool:
        """Whether finite steps would be lost without a save."""
        return progress.step > self._saved_step and not progress.non_finite_in_a_row

    def _start_save(self, step: int) -> None:
        self._complete_save()
        self._save()
        self._saved_step, self._saved_at, self._is_announced = step, time.monotonic(), False

    def save_now(self, progress: Progress) -> None:
        """Returns once this step's checkpoint is complete."""
        if progress.step > self._saved_step:
            self._start_save(progress.step)
        self._complete_save()

    def after_step(self, progress: Progress, stop: StopRequest, is_at_risk: bool = False) -> bool:
        """Saves if it is time, and returns whether to leave the stage: then the save is complete.

        `is_at_risk`: the next step does more than train, so a tenth of checkpoint.minutes is already worth a save.
        """
        every, minutes, step = self._config.checkpoint.every, self._config.checkpoint.minutes, progress.step
        overdue = 0 < (6 if is_at_risk else 60) * minutes <= time.monotonic() - self._saved_at
        stopping, signalled, overdue, failed, writing = on_any_rank(
            stop.arrived(), stop.signalled, overdue, self._writer.failed, self._writer.is_writing
        )
        if failed or not (writing or self._is_announced):
            self._complete_save()  # raises if it failed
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
            self._start_save(step)
        if leaving:
            if sound:
                self._writer.prune()
            self._complete_save()
        return leaving
