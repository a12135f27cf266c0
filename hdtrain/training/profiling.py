"""The switch `train.profile_step`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hdtrain.config.schema import Config
from hdtrain.training.chain import stage_folder

log = logging.getLogger(__name__)


@contextmanager
def profiled(config: Config, step: int) -> Iterator[None]:
    """Writes a Chrome trace of the chosen step, on one rank of each part of the pipeline."""
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    if step != config.train.profile_step or replica or parallel_state.get_tensor_model_parallel_rank():
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    path = stage_folder(config) / f"trace_step{step}_rank{dist.get_rank()}.json"
    profile.export_chrome_trace(str(path))
    log.info("Wrote the profile %s", path)
