"""RoPE for streams."""

from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .configuration import HiddenDecodingConfig

# By name: the angle per position of each pair of dimensions, and a factor on cos and sin.
Ropes = dict[str, tuple[Tensor, float]]


def make_ropes(config: HiddenDecodingConfig) -> Ropes:
    windowed = {"rope_type": "default", "rope_theta": config.model.rope.windowed_theta or 1.0}
    ropes = {}
    a_layer_with = {config.rope_of(layer): layer for layer in range(config.num_hidden_layers)}
    for name, layer in a_layer_with.items():
        dims = config.heads_of(layer).size if config.rotary_dim == config.head_dim else config.rotary_dim
        if name == "main":
            frequencies, _ = ropes[name] = _frequencies(config, dict(config.rope_parameters), dims)
            frequencies[int(config.model.rope.share * dims // 2) :] = 0
        elif name is not None:
            ropes[name] = _frequencies(config, windowed, dims)
    return ropes


def _frequencies(config: HiddenDecodingConfig, rope: dict[str, Any], dims: int) -> tuple[Tensor, float]:
    with torch.device("cpu"):
        if rope["rope_type"] == "default" or not dims:
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims), 1.0
        if rope["rope_type"] not in ("linear", "llama3", "yarn"):
            raise ValueError(f"The RoPE scaling {rope['rope_type']!r} is not supported.")
        one_head = LlamaConfig(
            hidden_size=dims,
            num_attention_heads=1,
            max_position_embeddings=config.max_position_embeddings,
            rope_parameters=rope,
        )
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](one_head)


def rotation(position: Tensor, frequencies: Tensor, amplitude: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """cos and signed sin: […, 1, dimensions]."""
    angles = position[..., None, None] * frequencies.to(position.device)
    cos, sin = (amplitude * angles.cos()).to(dtype), (amplitude * angles.sin()).to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is […, streams, heads, head_dim]."""
    dims = cos.shape[-1]
    if dims == x.shape[-1]:
        return torch.addcmul(x * cos, x.roll(dims // 2, -1), sin)
    return torch.cat([x[..., :dims] * cos + x[..., :dims].roll(dims // 2, -1) * sin, x[..., dims:]], -1)


class Rotations:
    """What the layers share in one pass over the first `computed` streams. `positions` are […, tokens]."""

    def __init__(self, streams: int, ropes: Ropes, positions: Tensor, computed: int | None = None) -> None:
        self.streams, self.ropes, self.positions = streams, ropes, positions
        self.computed = computed or streams
        self.made: dict[tuple[Any, ...], Any] = {}

    def rotate(self, x: Tensor, rope: str | None, rule: str) -> Tensor:
        """x is […, tokens, the last streams, heads, head_dim]."""
        return x if rope is None else rotated(x, *self.cos_and_sin(x, rope, rule))

    def row_positions(self, x: Tensor, rule: str) -> Tensor:
        """Of the rows of x: […, tokens, streams or 1]."""
        kept = self.kept_tokens(x)
        position = (self.positions if kept is None else self.positions[..., -kept:])[..., None].to(x.device).float()
        if rule == "token":
            return position
        row = self.streams * position + torch.arange(self.computed - x.shape[-3], self.computed, device=x.device)
        return row / self.streams if rule == "scaled" else row

    def cos_and_sin(self, x: Tensor, rope: str, rule: str) -> tuple[Tensor, Tensor]:
        key = rope, rule, x.shape[-3], x.dtype, str(x.device), self.kept_tokens(x)
        if key not in self.made:
            self.made[key] = rotation(self.row_positions(x, rule), *self.ropes[rope], x.dtype)
        return self.made[key]

    def kept_tokens(self, x: Tensor) -> int | None:
        """How many of the last tokens x has, or None for all."""
        return None
