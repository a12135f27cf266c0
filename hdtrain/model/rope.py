"""Rotary positions for rows."""

import math

import torch
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.model.batch import Batch


def frequencies(model: ModelConfig) -> tuple[Tensor, float]:
    """The angle per position of each pair of dimensions, [rotary_dims / 2], and the factor on cos and sin."""
    rope, dims = model.rope, model.rotary_dims
    plain = 1.0 / rope.theta ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims)
    if rope.scaling == "none":
        return plain, 1.0
    if rope.scaling == "linear":
        return plain / rope.factor, 1.0

    # Both rules keep the fast pairs, stretch the slow ones by `factor`, and blend those between.
    turns_per_angle = (rope.original_length or 0) / (2 * math.pi)
    if rope.scaling == "llama3":
        kept = (plain * turns_per_angle - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
        amplitude = 1.0
    else:
        fast, slow = (
            dims / 2 * math.log(turns_per_angle / beta, rope.theta) for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, dims - 1)
        kept = 1 - (torch.arange(dims // 2) - fast) / (slow - fast or 0.001)
        amplitude = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1)), amplitude


class Rope:
    def __init__(self, model: ModelConfig, streams: int, device: torch.device) -> None:
        angles, self._amplitude = frequencies(model)
        self._frequencies, self._streams = angles.to(device), streams

    def _tables(self, batch: Batch, rule: str, streams: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin for the last `streams` streams: [tokens, streams or 1, 1, rotary_dims / 2], once a batch."""
        if (rule, streams) not in batch.rotations:
            n, position = self._streams, batch.documents.positions[:, None].float()
            if rule != "token":
                row = n * position + torch.arange(n - streams, n, device=position.device)
                position = row / n if rule == "scaled" else row
            angles = position[..., None, None] * self._frequencies
            cos, sin = (self._amplitude * angles.cos()).to(dtype), (self._amplitude * angles.sin()).to(dtype)
            batch.rotations[rule, streams] = cos, sin
        return batch.rotations[rule, streams]

    def rotate(self, x: Tensor, batch: Batch, rule: str) -> Tensor:
        """x is [tokens, streams, heads, d]. Dimension i pairs with i + rotary_dims / 2; later ones pass through."""
        cos, sin = self._tables(batch, rule, x.shape[1], x.dtype)
        half = cos.shape[-1]
        first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
