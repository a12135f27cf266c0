"""Training steps of one rank of any layout, and what each took. For a process that runs on the null GPU."""

import gc
import os
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
from torch._dynamo.utils import counters

from hdtrain.config.compose import compose
from hdtrain.config.data import DataConfig
from hdtrain.data.loader.stage import StageData
from hdtrain.data.sample import pack
from hdtrain.distributed import world
from hdtrain.doctor.startup import _uses, checked_execution
from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.run.allocation import allocate
from hdtrain.training.plugins import reference_plan
from hdtrain.training.stage import Stage
from tests.null_gpu import device

# isort: split
from megatron.core import parallel_state

QUIET = ("train.startup_check=false", "train.peak_tflops=989", "train.steps=1000", "data.train=unread")


@dataclass
class Step:
    launches: int
    waits: int
    compiles: int  # graphs and kernels
    seconds: float  # that the host took to issue it
    peak: int  # bytes that the allocator had given out
    reserved: int


class Sequences:
    """In place of a stage's prefetcher."""

    def __init__(self, count, length):
        self.count, self.length, self.lengths = count, length, [length]

    def take(self, **unused):
        return [pack([np.zeros(size, np.int64) for size in self.lengths], self.length)] * self.count, None


class Rank:
    def __init__(self, config, gpus, micro_batches):
        self.config = config
        hardware = Hardware(torch.cuda.get_device_properties().total_memory / GIB)
        self.estimate = Estimator(config, hardware, [config.data.seq_len], reference_plan(config)).estimate(
            config, gpus
        )
        self.planned_memory = self.estimate.ranks[parallel_state.get_pipeline_model_parallel_rank()].memory.total
        # Enough to fill a pipeline and to overlap a reduction: more would only repeat those.
        enough = config.parallel.pp + 1 if config.parallel.vpp == 1 else 3 * config.parallel.pp
        self.micro_batches = micro_batches or min(enough, self.estimate.micro_batches)
        micro_batch, recomputation = allocate(config, reference_plan(config))
        execution = checked_execution(config, recomputation)
        no_text = StageData(replace(config, data=DataConfig(), train=replace(config.train, steps=0)), None)
        self.stage = Stage(config, execution, None, no_text, micro_batch)
        assert self.stage.trainer.micro_batch == self.estimate.micro_batch
        mixers = dict.fromkeys(
            f"{name} for {form}" for _, name, form in _uses(self.stage.trainer.chunks[0].plan, execution)
        )
        self.kernels = f"{execution.summary}; {', '.join(mixers)}"
        self.stage.batches = Sequences(self.micro_batches * self.estimate.micro_batch, config.data.seq_len)

    def step(self, lengths=None):
        """All of it, from taking the batch to writing its line of metrics. `lengths` are of a sequence's documents."""
        stage = self.stage
        stage.batches.lengths = lengths or [self.config.data.seq_len]
        torch.cuda.reset_peak_memory_stats()
        before, graphs, started = device.counts(), counters["stats"]["unique_graphs"], time.perf_counter()
        with stage.meter.timers.timing_waits():
            line = stage._train_step(stage.progress.step + 1)
        if stage.reporter:
            stage.reporter.record(line)
        seconds, (launches, waits, modules) = time.perf_counter() - started, device.counts() - before
        assert "skipped" not in line
        compiles = modules + counters["stats"]["unique_graphs"] - graphs
        memory = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return Step(launches, waits, compiles, seconds, *memory)


def _forget_other_models():
    """TE's placeholder gradients and workspaces last as long as the process, and would count in the next peak."""
    if base := sys.modules.get("transformer_engine.pytorch.module.base"):
        base._dummy_wgrads.clear()
        sys.modules["transformer_engine.pytorch.cpp_extensions.gemm"].get_cublas_workspace.cache_clear()


@contextmanager
def one_of(gpus, overrides, rank=0, micro_batches=None):
    job = {"NULL_GPU_ALONE": "1", "WORLD_SIZE": str(gpus), "LOCAL_WORLD_SIZE": str(gpus), "RANK": str(rank)}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, job):
        config = compose([*QUIET, f"run.dir={folder}", *overrides])
        try:
            with world.layout(config.parallel):
                own = Rank(config, gpus, micro_batches)
                yield own
                own.stage.writer.close()
                del own.stage
        finally:
            world.stop()
            _forget_other_models()
            gc.collect()
