"""A rank's experts, as grouped products."""

from typing import Any

import torch
from torch import Tensor, nn

from hdkernels.grouped import GroupedProducts, Groups, has_grouped_kernel
from hdtrain.engine import world
from hdtrain.engine.accumulation import WeightGradient
from hdtrain.engine.compiler import fused_if
from hdtrain.engine.settings import Execution
from hdtrain.model.swiglu import weighted_swiglu, weighted_swiglu_backward


class Experts(nn.Module):
    def __init__(self, count: int, hidden: int, width: int, execution: Execution) -> None:
        super().__init__()
        device, dtype, self.fuse = world.device(), execution.dtype, execution.fuse
        self.gate_up = nn.Parameter(torch.empty(count, 2 * width, hidden, dtype=dtype, device=device))
        self.down = nn.Parameter(torch.empty(count, hidden, width, dtype=dtype, device=device))
        at_once = execution.grouped_experts and has_grouped_kernel(device, dtype, (count, hidden, width))
        self.products = GroupedProducts(at_once, triton=execution.fuse)

    def forward(self, rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        """`rows`, [rows, hidden], are sorted by expert; `weights`, [rows, 1], are the router's."""
        return _GroupedSwiGLU.apply(rows, weights, self.gate_up, self.down, groups, self.products, self.fuse)

    def matrices(self) -> list[tuple[Tensor, Tensor]]:
        """Gate with up, and down. Each pair holds an equal share of the experts, in their order."""
        return [(self.gate_up, self.down)]


class _GroupedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        groups: Groups,
        products: GroupedProducts,
        fuse: bool,
    ) -> Tensor:
        inner = products.multiply(rows, gate_up.mT, groups)
        ctx.save_for_backward(rows, weights, inner)
        ctx.call = gate_up, down, groups, products, fuse
        return products.multiply(fused_if(fuse, weighted_swiglu)(inner, weights), down.mT, groups)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, inner = ctx.saved_tensors
        gate_up, down, groups, products, fuse = ctx.call
        grad, dgate_up, ddown = grad.contiguous(), WeightGradient(gate_up), WeightGradient(down)

        activation_backward = fused_if(fuse, weighted_swiglu_backward)
        dinner, dweights, hidden = activation_backward(products.multiply(grad, down, groups), inner, weights)
        products.add_weight_gradients(hidden, grad, ddown.total, groups)
        products.add_weight_gradients(rows, dinner, dgate_up.total, groups)
        drows = products.multiply(dinner, gate_up, groups)
        return drows, dweights, dgate_up.for_autograd(), ddown.for_autograd(), None, None, None
