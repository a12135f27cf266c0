"""All that happens around a training step, from our progress bar to a user's own code."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist
from torch import nn

from hdtrain.config.schema import Config
from hdtrain.training.stop import StopRequest

Metrics = dict[str, Any]


@dataclass
class RunningStage:
    config: Config
    folder: Path
    step: int  # the last that is done
    model: Sequence[nn.Module]  # this rank's pipeline chunks, with this rank's shards of the weights
    _stop: StopRequest

    def request_stop(self) -> None:
        """All ranks save after this step, and the run ends. The same call or command goes on from there."""
        self._stop.requested = True


class Callback:
    """Subclass it, and write the hooks that you need. An error in an `on_` hook saves the run before it ends it."""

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


class Callbacks:
    """Those that run on this rank, for one stage."""

    def __init__(self, callbacks: Sequence[Callback], stage: RunningStage) -> None:
        self.stage, self._started = stage, list[Callback]()
        self._own = [each for each in callbacks if each.every_rank or dist.get_rank() == 0]

    def start(self) -> None:
        for callback in self._own:
            callback.stage = self.stage
            self._started.append(callback)
            callback.on_stage_start()

    @contextmanager
    def during_step(self, step: int) -> Iterator[None]:
        with ExitStack() as contexts:
            for callback in self._started:
                contexts.enter_context(callback.during_step(step))
            yield

    def after_step(self, line: Metrics) -> None:
        self.stage.step = line["step"]
        validation = {key: value for key, value in line.items() if key.startswith("valid_")}
        for callback in self._started:
            callback.on_step(copy(line))
            if validation:
                callback.on_validation({"step": line["step"], **validation})

    def after_save(self, checkpoint: Path) -> None:
        for callback in self._started:
            callback.on_save(checkpoint)

    def end(self, failed: bool) -> None:
        """All end, even if one fails. None keeps the model alive."""
        with ExitStack() as endings:
            for callback in reversed(self._started):
                endings.callback(vars(callback).pop, "stage", None)
                endings.callback(callback.on_stage_end, failed)


def with_nans(metrics: Metrics) -> Metrics:
    return {key: math.nan if value is None else value for key, value in metrics.items()}
