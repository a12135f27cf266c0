"""Weights that come from no file: seeded random ones, and those of a model with fewer streams."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.method.growth import source_key
from hdtrain.method.tensors import tensor_shapes
from hdtrain.model.placement import Box, TensorSource


class RandomWeights:
    """A fresh model of one stream. Each tensor depends on the seed and its own name, never on the layout.

    It is drawn on `device`, as a host takes minutes for billions of weights. So it also depends on the kind of device.
    """

    def __init__(self, model: ModelConfig, seed: int, device: torch.device) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._shapes = tensor_shapes(model, streams=1)

    def read(self, key: str, box: Box) -> Tensor:
        shape = self._shapes[key]
        if len(shape) == 1:
            return torch.full(shape, 1.0 if key.endswith("norm") else 0.0, device=self._device)[box]
        std = self._model.init_std
        if key.endswith((".o", ".down")):
            std /= (2 * self._model.layers) ** 0.5  # keeps the residual's variance independent of the depth
        digest = hashlib.sha256(f"{self._seed}/{key}".encode()).digest()
        generator = torch.Generator(self._device).manual_seed(int.from_bytes(digest[:7]))
        return torch.empty(shape, device=self._device).normal_(std=std, generator=generator)[box]


@dataclass(frozen=True)
class Replicated:
    """`source`, which has `streams` tables, with its tables repeated in a cycle."""

    source: TensorSource
    streams: int

    def read(self, key: str, box: Box) -> Tensor:
        return self.source.read(source_key(key, self.streams), box)
