"""Mishaps at chosen moments of a run, and the check that a run shows no trace of them."""

import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import torch

from hdtrain.checkpoint.index import Index
from hdtrain.stored import open_model
from tests.support.commands import metrics

STEP = "hdtrain.training.stage:Stage._train_step"
BUILD = "hdtrain.training.stage:Stage.__init__"
WRITE = "hdtrain.checkpoint.writer:CheckpointWriter._write"
PUBLISH = "hdtrain.checkpoint.writer:CheckpointWriter._publish"
PRUNE = "hdtrain.checkpoint.writer:CheckpointWriter._prune"

# A router with a bias, which is state outside the optimizer.
EXPERT_BIAS = ("model.moe.router=sigmoid", "model.moe.expert_bias=true", "model.layers=2", "model.mirror_layers=1")
_CLOCKED = {
    *("step_time", "data_time", "forward_time", "backward_time", "communication_time", "optimizer_time", "save_time"),
    *("validation_time", "slowest_rank", "tokens_per_second", "flops_per_second", "mfu", "memory_gib"),
}


def wrap(method, around, patch=setattr):
    """Replaces `method` by around(original, *arguments)."""
    owner, name = method.replace(":", ".").rsplit(".", 1)
    original = resolve_name(method)
    patch(resolve_name(owner), name, lambda *arguments: around(original, *arguments))


@dataclass
class Before:
    """Once called, runs `action` before the `call`th call of `method`, from 1, on `rank` or on all."""

    method: str
    call: int
    action: Callable[[], object]
    rank: int | None = None

    def __call__(self, patch=setattr):
        calls = count(1)

        def around(original, *arguments):
            if next(calls) == self.call and self.rank in (None, int(os.environ.get("RANK", 0))):
                self.action()
            return original(*arguments)

        wrap(self.method, around, patch)


def send(*numbers):
    for number in numbers:
        os.kill(os.getpid(), number)


def kill():
    send(signal.SIGKILL)


def crash():
    raise ZeroDivisionError("the real cause")


def stall(mark=None, seconds=3600):
    """As in an NCCL collective whose peer is gone."""
    if mark:
        Path(mark).touch()
    time.sleep(seconds)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def scale_gradients(factors, rank=0, patch=setattr):
    """Multiplies the gradients that `rank` owns by factors[step]."""

    def around(original, stage, step):
        optimizer = stage.trainer.optimizer
        norm = optimizer.squared_gradient_norm

        def scaled_norm(*arguments):
            if int(os.environ.get("RANK", 0)) == rank:
                for parameter in (parameter for chunk in stage.trainer.chunks for parameter in chunk.parameters()):
                    parameter.main_grad *= factors.get(step, 1)
            return norm(*arguments)

        with mock.patch.object(optimizer, "squared_gradient_norm", scaled_norm):
            return original(stage, step)

    wrap(STEP, around, patch)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def names(stage_folder):
    return sorted(path.name for path in stage_folder.glob("step_*"))


def assert_same_run(folder, undisturbed):
    """To the bit: every line of metrics but its times, and each stage's weights and optimizer state."""
    stages, others = (sorted(path.parent.name for path in run.glob("*/metrics.jsonl")) for run in (undisturbed, folder))
    assert stages and others == stages
    for stage in stages:
        ours, theirs = (
            [{key: value for key, value in line.items() if key not in _CLOCKED} for line in metrics(run / stage)]
            for run in (folder, undisturbed)
        )
        assert ours == theirs
        torch.testing.assert_close(*(all_that_is_saved(run / stage) for run in (folder, undisturbed)), atol=0, rtol=0)


def all_that_is_saved(stage_folder):
    checkpoint = open_model(str(stage_folder)).checkpoint
    tensors = (chunks[0] for chunks in Index(checkpoint.folder).tensors())
    return {each.key: checkpoint.read(each.key, tuple(slice(0, size) for size in each.shape)) for each in tensors}
