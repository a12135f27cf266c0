"""Rotary positions for rows."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdtrain.config.model import RopeConfig
from hdtrain.model.batch import Batch


def frequencies(rope: RopeConfig, dims: int) -> tuple[Tensor, float]:
    """The angle per position of each pair of dimensions, [dims / 2], and the factor on cos and sin."""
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


def row_positions(batch: Batch, rule: str, n: int, streams: int) -> Tensor:
    """Of the last `streams` of n: [tokens, streams or 1], in float32."""
    position = batch.positions[:, None].float()
    if rule == "token":
        return position
    row = n * position + torch.arange(n - streams, n, device=position.device)
    return row / n if rule == "scaled" else row


class Rope:
    def __init__(self, settings: RopeConfig, dims: int, streams: int, device: torch.device) -> None:
        angles, self.amplitude = frequencies(settings, dims)
        angles[int(settings.share * dims // 2) :] = 0
        self.frequencies, self._streams = angles.to(device), streams
        self.name = repr((settings, dims))  # layers with equal settings share their tables

    def angles(self, batch: Batch, rule: str, streams: int) -> Tensor:
        """For the last `streams` streams: [tokens, streams or 1, 1, rotary_dims / 2], in float32."""
        return row_positions(batch, rule, self._streams, streams)[..., None, None] * self.frequencies

    def _tables(self, x: Tensor, batch: Batch, rule: str) -> tuple[Tensor, ...]:
        """For the streams of x, once a batch: [tokens, streams or 1, 1, ·].

        cos covers the whole head, with ones where nothing rotates; sin has an entry for each pair.
        """
        key = self.name, rule, x.shape[1]
        if key not in batch.rotations:
            angles = self.angles(batch, rule, x.shape[1])
            cos, sin = (self.amplitude * angles.cos()).to(x.dtype), (self.amplitude * angles.sin()).to(x.dtype)
            unrotated = x.shape[-1] - 2 * sin.shape[-1]
            batch.rotations[key] = F.pad(torch.cat([cos, cos], -1), (0, unrotated), value=1), sin
        return batch.rotations[key]

    def row_tables(self, batch: Batch, rule: str, streams: int) -> tuple[Tensor, ...]:
        """cos and sin in float32, with a line for each row: [tokens · streams, 1, rotary_dims / 2]."""
        key = self.name, f"{rule} by row", streams
        if key not in batch.rotations:
            angles = self.angles(batch, rule, streams).expand(-1, streams, -1, -1).flatten(0, 1)
            batch.rotations[key] = self.amplitude * angles.cos(), self.amplitude * angles.sin()
        return batch.rotations[key]

    def rotate(self, x: Tensor, batch: Batch, rule: str) -> Tensor:
        """x is [tokens, streams, heads, d]. Dimension i pairs with i + rotary_dims / 2; later ones pass through."""
        return _Rotation.apply(x, *self._tables(x, batch, rule))


class RotaryHeads(nn.Module):
    """What Q or K goes through between its projection and attention."""

    def __init__(self, norm: nn.Module, rope: Rope | None) -> None:
        super().__init__()
        self.norm, self.rope = norm, rope

    def forward(self, x: Tensor, batch: Batch, rule: str) -> Tensor:
        x = self.norm(x)
        return x if self.rope is None else self.rope.rotate(x, batch, rule)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    half = sin.shape[-1]
    out = torch.mul(x, cos, out=x.new_empty(x.shape))
    out[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-sign)
    out[..., half : 2 * half].addcmul_(x[..., :half], sin, value=sign)
    return out


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back. Autograd would slice and join copies instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -1), None, None
