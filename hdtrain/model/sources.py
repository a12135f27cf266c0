"""Weights that come from no file: seeded random ones, and those of a model with fewer streams."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from hdtrain.backbone.tensors import tensor_specs
from hdtrain.config.model import ModelConfig
from hdtrain.method.growth import source_key
from hdtrain.model.placement import Box, TensorSource

DECAY_RATES = 0.01, 16  # of a fresh DeltaNet's heads, as in Transformers


class RandomWeights:
    """A fresh model of one stream. Each tensor depends on the seed and its own name, never on the layout.

    It is drawn on `device`, as a host takes minutes for billions of weights. So it also depends on the kind of device.
    """

    def __init__(self, model: ModelConfig, seed: int, device: torch.device) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._specs = tensor_specs(model, streams=1)

    def read(self, key: str, box: Box) -> Tensor:
        spec, std = self._specs[key], self._model.init_std
        whole = torch.empty(spec.shape, device=self._device)
        if spec.init in ("zeros", "ones"):
            return whole.fill_(spec.init == "ones")[box]
        digest = hashlib.sha256(f"{self._seed}/{key}".encode()).digest()
        generator = torch.Generator(self._device).manual_seed(int.from_bytes(digest[:7]))
        if spec.init == "decay":
            return whole.uniform_(*DECAY_RATES, generator=generator).log_()[box]
        if spec.init == "residual":
            std /= (2 * self._model.layers) ** 0.5  # keeps the residual's variance independent of the depth
        return whole.normal_(std=std, generator=generator)[box]


@dataclass(frozen=True)
class Replicated:
    """`source`, which has `streams` tables, with its tables repeated in a cycle."""

    source: TensorSource
    streams: int

    def read(self, key: str, box: Box) -> Tensor:
        return self.source.read(source_key(key, self.streams), box)
