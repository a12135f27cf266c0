"""What a step cost, over all ranks, and how evenly it used the experts."""

import logging
from collections.abc import Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from hdtrain.config.schema import Config
from hdtrain.data.sample import Sample
from hdtrain.distributed import speed, world
from hdtrain.distributed.settings import execution_of
from hdtrain.method.plan import Plan
from hdtrain.partition.reference import ReferencePlan, step_flops
from hdtrain.spec.trainable import Trainable

log = logging.getLogger(__name__)


def _over_ranks(value: float, op: object = dist.ReduceOp.SUM) -> float:
    total = torch.tensor(float(value), dtype=torch.float64)
    dist.all_reduce(total, op, world.host_group())
    return total.item()


class Meter:
    def __init__(self, config: Config, plan: Plan, reference: ReferencePlan | None = None) -> None:
        self._config, self._plan, self._reference = config, plan, reference

    @cached_property
    def _peak_rate(self) -> float:
        peak = speed.peak_rate(self._config.train.peak_tflops, execution_of(self._config).dtype)
        if not self._config.train.peak_tflops:
            log.info("MFU is over %s.", peak)
        return _over_ranks(peak.flops_per_second)

    def measure(self, samples: Sequence[Sample], trainable: Trainable, seconds: float) -> dict[str, float]:
        """`samples` are this data-parallel rank's. Padding counts for nothing."""
        lengths = [length for sample in samples for length in sample.document_lengths]
        ranks_with_these_samples = dist.get_world_size() // parallel_state.get_data_parallel_world_size()
        own = torch.tensor(
            [float(step_flops(self._plan, trainable, self._reference, lengths)), sum(lengths)], dtype=torch.float64
        )
        dist.all_reduce(own, group=world.host_group())
        flops, tokens = (own / ranks_with_these_samples).tolist()
        return {
            "step_time": seconds,
            "tokens_per_second": tokens / seconds,
            "flops": flops,
            "flops_per_second": flops / seconds,
            "memory_gib": _over_ranks(speed.peak_memory(), dist.ReduceOp.MAX) / 2**30,
            "mfu": flops / seconds / self._peak_rate,
        }


def expert_shares(load: Tensor) -> Tensor:
    """[MoE layers, experts]: rows routed → each expert's share of its layer."""
    return load / load.sum(1, keepdim=True).clamp(min=1)


def expert_extremes(load: Tensor) -> dict[str, float]:
    """The busiest and the idlest expert of any layer, over the mean. Empty for a dense model."""
    if not load.numel():
        return {}
    relative = expert_shares(load) * load.shape[1]
    return {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}
