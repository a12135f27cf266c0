"""All that happens around a training step, from our progress bar to a user's own code."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import nn

from hdtrain.config.schema import Config
from hdtrain.torch_state import plain_torch, torch_restored
from hdtrain.training.monitoring.metrics import as_written
from hdtrain.training.stop import StopRequest

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
SCORE = "eval/"  # begins the key of a benchmark's score


@dataclass
class RunningStage:
    config: Config
    folder: Path
    step: int  # the last that is done
    model: Sequence[nn.Module]  # this rank's pipeline chunks, with this rank's shards of the weights
    _stop: StopRequest
    later_steps: float = 0  # the FLOPs of the command's later stages, in steps of this one

    def request_stop(self) -> None:
        """All ranks save after this step, and the run ends. The same call or command goes on from there."""
        self._stop.requested = True


class Callback:
    """Subclass it, and write the hooks that you need. Whatever a hook raises saves the run before it ends it."""

    every_rank = False  # else it runs on rank 0 alone
    stage: RunningStage  # from `on_stage_start` to `on_stage_end`

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Called for each stage, where train.callbacks names the class."""
        return cls()

    def on_stage_start(self) -> None:
        """Also when a stage resumes."""

    def during_step(self, step: int) -> AbstractContextManager[object]:
        """A context around the step's forward pass, backward pass and update."""
        return nullcontext()

    def on_step(self, metrics: Metrics) -> None:
        """With the step's line of metrics.jsonl, in which a value that is not finite is None.

        A number that it adds under a new key is logged with the line.
        """

    def on_validation(self, metrics: Metrics) -> None:
        """After `on_step`, with `step` and the line's `valid_…` keys. It may add numbers too."""

    def on_save(self, checkpoint: Path) -> None:
        """Once the checkpoint is complete on disk, which may be some steps after it was taken."""

    def on_stage_end(self, failed: bool) -> None:
        """However it ends."""


class Sink(Callback):
    """Its `on_step` comes last, with what the others have added."""


@contextmanager
def _contained() -> Iterator[None]:
    """What a hook leaves set reaches neither training nor the next hook. run.dir may be a relative path."""
    with torch_restored(), chdir("."):
        yield


class Callbacks:
    """Those that run on this rank, for one stage."""

    def __init__(self) -> None:
        self._started = list[Callback]()
        self._unlogged = set[object]()
        self._deferred: BaseException | None = None

    def start(self, callbacks: Sequence[Callback], stage: RunningStage) -> None:
        self._stage = stage
        for callback in callbacks:
            if callback.every_rank or dist.get_rank() == 0:
                callback.stage = stage
                self._started.append(callback)
                _contained()(callback.on_stage_start)()

    @contextmanager
    def during_step(self, step: int) -> Iterator[None]:
        """The hooks' errors wait for `raise_deferred`, where the ranks can agree on them. No hook can hide one."""
        with _contained(), ExitStack() as exits:
            with self._deferring(), chdir("."):
                for callback in self._started:
                    exits.push(partial(self._leave, own := ExitStack()))
                    own.enter_context(callback.during_step(step))
            with plain_torch():
                yield

    def _leave(self, context: ExitStack, *failure: Any) -> None:
        with self._deferring():
            context.__exit__(*failure)

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._deferred = error

    def raise_deferred(self) -> None:
        if self._deferred is not None:
            raise self._deferred

    def after_step(self, line: Metrics, record: Callable[[Metrics], object]) -> None:
        """`record` gets the line with what the hooks have added, even if one fails."""
        self._stage.step, line = line["step"], as_written(line)
        validation = {key: value for key, value in line.items() if key.startswith("valid_")}
        try:
            for callback in (each for each in self._started if not isinstance(each, Sink)):
                self._add_to(line, callback.on_step, dict(line))
                if validation:
                    self._add_to(line, callback.on_validation, {"step": line["step"], **validation})
        finally:
            record(line)
            for sink in (each for each in self._started if isinstance(each, Sink)):
                sink.on_step(line)
        self.raise_deferred()

    def _add_to(self, line: Metrics, hook: Callable[[Metrics], None], given: Metrics) -> None:
        _contained()(hook)(given)
        for key in [key for key in given if key not in line]:
            value = given[key].item() if getattr(given[key], "shape", None) in ((), (1,)) else given[key]
            if isinstance(key, str) and isinstance(value, int | float | None):
                line |= as_written({key: value})
            elif key not in self._unlogged:
                self._unlogged.add(key)
                log.warning("A callback's metrics[%r] is not logged: give a number, under a string.", key)

    def after_save(self, checkpoint: Path) -> None:
        for callback in self._started:
            _contained()(callback.on_save)(checkpoint)

    def end(self, failed: bool) -> None:
        """All end, even if one fails. None keeps the model alive."""
        with ExitStack() as endings:
            for callback in reversed(self._started):
                endings.callback(vars(callback).pop, "stage", None)
                endings.callback(_contained()(callback.on_stage_end), failed)


def with_nans(metrics: Metrics) -> Metrics:
    return {key: math.nan if value is None else value for key, value in metrics.items()}


def describe_scores(metrics: Metrics) -> str:
    scores = {key.removeprefix(SCORE): value for key, value in with_nans(metrics).items() if key.startswith(SCORE)}
    return ", ".join(f"{key} {value:.4g}" for key, value in scores.items())
