"""A micro-batch on the device, with what all layers share."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from hdkernels import Documents
from hdtrain.data.sample import NO_TARGET, Sample
from hdtrain.engine import world


class Batch:
    """Sequences of equal length, laid end to end as `tokens` tokens."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        def joined(name: str) -> Tensor:
            on_host = torch.cat([torch.from_numpy(getattr(sample, name)) for sample in samples])
            return on_host.pin_memory().cuda(non_blocking=True) if world.device().type == "cuda" else on_host

        self.sequences = len(samples)
        self.tokens, self.targets, self.real = joined("tokens"), joined("targets"), joined("real")
        self.documents = Documents((length for sample in samples for length in sample.lengths), world.device())
        self.rotations: dict[tuple[str, str, int], tuple[Tensor, ...]] = {}

    @cached_property
    def supervised(self) -> Tensor:
        """[tokens]: whether a token has a target."""
        return self.targets != NO_TARGET

    @cached_property
    def sequence_index(self) -> Tensor:
        """[tokens]: the sequence that a token belongs to."""
        return torch.arange(len(self.tokens), device=self.tokens.device) // (len(self.tokens) // self.sequences)
