"""A rank's experts, for Megatron's `MoELayer` where Transformer Engine's grouped ones are missing.

Megatron's `SequentialMLP` is deprecated, builds a graph of modules for each expert, and keeps twice the activations.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.engine import world


class Experts(nn.Module):
    def __init__(self, count: int, config: Any, **unused: Any) -> None:
        super().__init__()
        width = config.moe_ffn_hidden_size // parallel_state.get_expert_tensor_parallel_world_size()
        like = {"dtype": config.params_dtype, "device": world.device()}
        self.gate_up = nn.Parameter(torch.empty(count, 2 * width, config.hidden_size, **like))
        self.down = nn.Parameter(torch.empty(count, config.hidden_size, width, **like))

    def forward(self, rows: Tensor, counts: Tensor, weights: Tensor, **unused: Any) -> tuple[Tensor, None]:
        """`rows`, [rows, hidden], are sorted by expert; `weights`, [rows], are the router's."""
        return _SwiGLUByExpert.apply(rows, weights[:, None], self.gate_up, self.down, counts.tolist()), None


class _SwiGLUByExpert(torch.autograd.Function):
    """Each expert's products go straight into their part of one tensor, and the activation is recomputed."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, counts: list[int]) -> Tensor:
        inner, out = rows.new_empty(len(rows), gate_up.shape[1]), torch.empty_like(rows)
        parts = zip(*(tensor.split(counts) for tensor in (rows, weights, inner, out)), strict=True)
        for expert, (x, weight, projected, y) in enumerate(parts):
            gate, up = torch.mm(x, gate_up[expert].T, out=projected).chunk(2, dim=1)
            torch.mm(F.silu(gate).mul_(up).mul_(weight), down[expert].T, out=y)
        ctx.save_for_backward(rows, weights, inner, gate_up, down)
        ctx.counts = counts
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, inner, gate_up, down = ctx.saved_tensors
        drows, dweights, dgate_up, ddown = (tensor.new_empty(tensor.shape) for tensor in (rows, weights, gate_up, down))
        tensors = (rows, weights, inner, grad, drows, dweights)
        parts = zip(*(tensor.split(ctx.counts) for tensor in tensors), strict=True)
        for expert, (x, weight, projected, dy, dx, dweight) in enumerate(parts):
            gate, up = projected.chunk(2, dim=1)
            activated = F.silu(gate)
            hidden, dhidden = activated * up, dy @ down[expert]
            torch.sum(hidden * dhidden, dim=1, keepdim=True, dtype=dweight.dtype, out=dweight)
            torch.mm(dy.T, hidden.mul_(weight), out=ddown[expert])

            dprojected = torch.empty_like(projected)
            dgate, dup = dprojected.chunk(2, dim=1)
            torch.mul(dhidden.mul_(weight), activated, out=dup)
            torch.ops.aten.silu_backward.grad_input(dhidden.mul_(up), gate, grad_input=dgate)
            torch.mm(dprojected.T, x, out=dgate_up[expert])
            torch.mm(dprojected, gate_up[expert], out=dx)
        return drows, dweights, dgate_up, ddown, None
