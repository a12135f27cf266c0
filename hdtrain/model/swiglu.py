"""SwiGLU of rows that hold their gate and up projections side by side. Only those rows are kept for backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hdtrain.engine.compiler import fused_if


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def swiglu_backward(grad: Tensor, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)], dim=1)


def weighted_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    """`weights`, [rows, 1], are the router's."""
    return swiglu(gate_up).mul_(weights)


def weighted_swiglu_backward(grad: Tensor, gate_up: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of both inputs, and the output once more."""
    hidden = swiglu(gate_up)
    dweights = (hidden * grad).sum(1, keepdim=True, dtype=weights.dtype)
    return swiglu_backward((grad * weights).to(grad.dtype), gate_up), dweights, hidden.mul_(weights)


class SwiGLU(torch.autograd.Function):
    """[…, 2 · width] → […, width]."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, fuse: bool) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.fuse = fuse
        return fused_if(fuse, swiglu)(gate_up.flatten(0, -2)).unflatten(0, gate_up.shape[:-1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        rows = fused_if(ctx.fuse, swiglu_backward)(grad.flatten(0, -2), gate_up.flatten(0, -2))
        return rows.view_as(gate_up), None
