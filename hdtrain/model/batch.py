"""A micro-batch on the device, with what all layers share."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from hdkernels import Documents
from hdkernels.context import ContextShard
from hdkernels.documents import to_device
from hdtrain.config.schema import ParallelConfig
from hdtrain.data.sample import NO_TARGET, Sample, count_targets, padded
from hdtrain.distributed import world

Count = Callable[[Sample], int]


class Batch:
    """Sequences of equal length, laid end to end as `tokens` tokens. `count` is the objective's."""

    is_first_shard = True  # among the context-parallel ranks

    def __init__(
        self, samples: Sequence[Sample], count: Count = count_targets, own: slice | np.ndarray = slice(None)
    ) -> None:
        def joined(name: str) -> Tensor:
            return on_device(np.concatenate([getattr(sample, name) for sample in samples])[own])

        self.sequences, self.samples, self.counts = len(samples), samples, list(map(count, samples))
        self.own = own  # this rank's part of their tokens
        self.tokens, self.targets, self.real = joined("tokens"), joined("targets"), joined("real")
        self.documents = Documents((length for sample in samples for length in sample.lengths), world.device())
        self.rotations: dict[tuple[str, str, int], tuple[Tensor, ...]] = {}
        self.of_reference: Any = None  # see `Objective.keep`

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: a token's index within its document."""
        return self.documents.positions

    @cached_property
    def supervised(self) -> Tensor:
        """[tokens]: whether a token has a target."""
        return self.targets != NO_TARGET

    @cached_property
    def sequence_weights(self) -> Tensor:
        """[sequences, 1]: what each adds to the count that divides the step's loss."""
        return on_device(np.array(self.counts)[:, None])

    @cached_property
    def real_tokens(self) -> Tensor:
        """[sequences, 1]: how many of each are not padding, on all ranks together."""
        return on_device(np.array([[sample.real.sum()] for sample in self.samples]))

    @cached_property
    def sequence_index(self) -> Tensor:
        """[tokens]: the sequence that a token belongs to."""
        return torch.arange(len(self.tokens), device=self.tokens.device) // (len(self.tokens) // self.sequences)

    def unsharded(self, values: Tensor) -> Tensor:
        """A value for each of this rank's tokens → [sequences, length]."""
        return values.view(self.sequences, -1)

    def own_shard(self, values: Tensor) -> Tensor:
        """The inverse of `unsharded`."""
        return values.flatten()


class ContextBatch(Batch):
    """A context-parallel rank's tokens. They take their targets and positions from the unsharded sequences."""

    def __init__(self, samples: Sequence[Sample], count: Count = count_targets) -> None:
        group = parallel_state.get_context_parallel_group()
        parallel = ParallelConfig(tp=parallel_state.get_tensor_model_parallel_world_size(), cp=group.size())
        per_rank = parallel.tokens_per_rank(len(samples[0].tokens))
        samples = [padded(sample, per_rank * parallel.cp) for sample in samples]
        documents = Documents((length for sample in samples for length in sample.lengths), world.device())
        self.shard, self.is_first_shard = ContextShard(documents, per_rank // 2, group), group.rank() == 0
        super().__init__(samples, count, self.shard.own)

    @cached_property
    def positions(self) -> Tensor:
        return on_device(self.shard.positions)

    def unsharded(self, values: Tensor) -> Tensor:
        by_rank = values.new_empty(self.shard.group.size(), len(values))
        dist.all_gather(list(by_rank), values.contiguous(), self.shard.group)
        _, in_order = self.shard.orders
        return by_rank.flatten()[in_order].view(self.sequences, -1)

    def own_shard(self, values: Tensor) -> Tensor:
        return values.flatten()[on_device(self.shard.own)]


def on_device(values: np.ndarray) -> Tensor:
    return to_device(torch.from_numpy(values), world.device())
