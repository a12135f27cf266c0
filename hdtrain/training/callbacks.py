"""All that happens around a training step, from our progress bar to a user's own code."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import nn

from hdtrain.config.schema import Config
from hdtrain.torch_state import plain_torch, torch_restored
from hdtrain.training.stop import StopRequest

Metrics = dict[str, Any]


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
        """With the step's line of metrics.jsonl, in which a value that is not finite is None."""

    def on_validation(self, metrics: Metrics) -> None:
        """After `on_step`, with `step` and the line's `valid_…` keys."""

    def on_save(self, checkpoint: Path) -> None:
        """Once the checkpoint is complete on disk, which may be some steps after it was taken."""

    def on_stage_end(self, failed: bool) -> None:
        """However it ends."""


@contextmanager
def _contained() -> Iterator[None]:
    """What a hook leaves set reaches neither training nor the next hook. run.dir may be a relative path."""
    with torch_restored(), chdir("."):
        yield


class Callbacks:
    """Those that run on this rank, for one stage."""

    def __init__(self) -> None:
        self._started = list[Callback]()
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

    def after_step(self, line: Metrics) -> None:
        self._stage.step = line["step"]
        validation = {key: value for key, value in line.items() if key.startswith("valid_")}
        for callback in self._started:
            _contained()(callback.on_step)(copy(line))
            if validation:
                _contained()(callback.on_validation)({"step": line["step"], **validation})
        self.raise_deferred()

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
