"""A micro-batch on the device, with what all layers share."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from hdkernels import Documents
from hdkernels.context import ContextShard
from hdkernels.documents import to_device
from hdtrain.config.schema import ParallelConfig
from hdtrain.data.sample import NO_TARGET, Sample, padded
from hdtrain.engine import world


class Batch:
    """Sequences of equal length, laid end to end as `tokens` tokens."""

    def __init__(self, samples: Sequence[Sample], own: slice | np.ndarray = slice(None)) -> None:
        def joined(name: str) -> Tensor:
            return _on_device(np.concatenate([getattr(sample, name) for sample in samples])[own])

        self.sequences, self._samples = len(samples), samples
        self.tokens, self.targets, self.real = joined("tokens"), joined("targets"), joined("real")
        self.documents = Documents((length for sample in samples for length in sample.lengths), world.device())
        self.rotations: dict[tuple[str, str, int], tuple[Tensor, ...]] = {}

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: a token's index within its document."""
        return self.documents.positions

    @cached_property
    def supervised(self) -> Tensor:
        """[tokens]: whether a token has a target."""
        return self.targets != NO_TARGET

    @cached_property
    def targets_by_sequence(self) -> Tensor:
        """[sequences, 1]: how many each has, on all ranks together."""
        return _on_device(np.array([[(sample.targets != NO_TARGET).sum()] for sample in self._samples]))

    @cached_property
    def sequence_index(self) -> Tensor:
        """[tokens]: the sequence that a token belongs to."""
        return torch.arange(len(self.tokens), device=self.tokens.device) // (len(self.tokens) // self.sequences)


class ContextBatch(Batch):
    """A context-parallel rank's tokens. They take their targets and positions from the whole sequences."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        group = parallel_state.get_context_parallel_group()
        parallel = ParallelConfig(tp=parallel_state.get_tensor_model_parallel_world_size(), cp=group.size())
        per_rank = parallel.tokens_per_rank(len(samples[0].tokens))
        samples = [padded(sample, per_rank * parallel.cp) for sample in samples]
        whole = Documents((length for sample in samples for length in sample.lengths), world.device())
        self.shard = ContextShard(whole, per_rank // 2, group)
        super().__init__(samples, self.shard.own)

    @cached_property
    def positions(self) -> Tensor:
        return _on_device(self.shard.positions)


def _on_device(values: np.ndarray) -> Tensor:
    return to_device(torch.from_numpy(values), world.device())
