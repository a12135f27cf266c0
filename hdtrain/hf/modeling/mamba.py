"""Mamba-2, for the export and for vLLM alike. Each stream has a convolution and a state of its own."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .layer import Parts, by_rows
from .rotation import Rotations


class StateSpaceWeights(NamedTuple):
    convolutions: list[Tensor]  # of x, B and C
    biases: list[Tensor]
    A_log: Tensor
    dt_bias: Tensor
    D: Tensor


class Mamba2(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        hidden, sizes = parts.config.hidden_size, parts.config.model.mamba
        heads, width = sizes.heads, sizes.heads * sizes.head_dim
        for name, size in (("x", width), ("b", sizes.state_dim), ("c", sizes.state_dim)):
            by_heads = name == "x"
            self.add_module(f"{name}_proj", parts.linear(f"{name}_proj", hidden, size, False, by_heads))
            self.register_parameter(f"{name}_conv", parts.parameter(size, sizes.conv_size, by_heads=by_heads))
            self.register_parameter(f"{name}_conv_bias", parts.parameter(size, by_heads=by_heads))
        self.gate_proj = parts.linear("gate_proj", hidden, width, bias=False, by_heads=True)
        self.dt_proj = parts.linear("dt_proj", hidden, heads, bias=False, by_heads=True)
        self.A_log, self.dt_bias, self.D = (parts.parameter(heads, by_heads=True) for _ in range(3))
        self.norm = parts.norm_across_heads(heads, sizes.head_dim, zero_centered=False)
        self.o_proj = parts.output_projection("o_proj", width, bias=False)
        self.core = parts.state_space(layer, self._weights)

    def forward(self, x: Tensor, source: Tensor, step: Rotations) -> Tensor:
        projected = [by_rows(getattr(self, f"{name}_proj"), source) for name in ("x", "b", "c", "dt")]
        out = self.core(*projected, step)[..., -x.shape[-3] :, :, :]
        return by_rows(self.o_proj, self.norm(out * F.silu(by_rows(self.gate_proj, x))))

    def _weights(self) -> StateSpaceWeights:
        convolutions, biases = ([getattr(self, f"{name}_conv{kind}") for name in "xbc"] for kind in ("", "_bias"))
        return StateSpaceWeights(convolutions, biases, self.A_log, self.dt_bias, self.D)
