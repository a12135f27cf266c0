"""A rank's experts, as grouped matmuls."""

from typing import Any

import torch
from torch import Tensor, nn

from hdkernels.grouped import GroupedMatmuls, Groups, has_grouped_kernel
from hdkernels.matmul import add_weight_gradient
from hdtrain.config.model import ModelConfig
from hdtrain.distributed import world
from hdtrain.distributed.accumulation import WeightGradient
from hdtrain.distributed.settings import Execution
from hdtrain.fusion.compiler import fused_if
from hdtrain.model.activation import activate_weighted, activate_weighted_backward, activation_of
from hdtrain.model.recompute import recomputable
from hdtrain.spec.recompute import Recompute


class Experts(nn.Module):
    def __init__(self, count: int, width: int, model: ModelConfig, execution: Execution) -> None:
        super().__init__()
        device, dtype, hidden = world.device(), execution.dtype, model.hidden
        self.activation, self.fuse = activation_of(model), execution.fuse

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device=device))

        self.gate_up, self.down = parameter(count, 2 * width, hidden), parameter(count, hidden, width)
        # Flat, as the optimizer spares weights of one dimension its decay.
        self.gate_up_bias = parameter(count * 2 * width) if model.moe.linear_bias else None
        at_once = execution.grouped_experts and has_grouped_kernel(device, dtype, (count, hidden, width))
        self.matmuls = GroupedMatmuls(at_once, triton=execution.fuse)

    def forward(self, rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        """`rows`, [rows, hidden], are sorted by expert; `weights`, [rows, 1], are the router's."""
        return _GroupedMLP.apply(rows, weights, self.gate_up, self.down, self.gate_up_bias, groups, self)

    def inner(self, rows: Tensor, groups: Groups) -> Tensor:
        """Gate and up, side by side. It has no gradient."""
        inner = self.matmuls.multiply(rows, self.gate_up.mT, groups)
        if self.gate_up_bias is not None:
            inner.addmm_(groups.one_hot(rows), self.gate_up_bias.view(len(self.gate_up), -1))
        return inner

    def matrices(self) -> list[tuple[Tensor, Tensor]]:
        """Gate with up, and down. Each pair holds an equal share of the experts, in their order."""
        return [(self.gate_up, self.down)]


class _GroupedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        bias: Tensor | None,
        groups: Groups,
        experts: Experts,
    ) -> Tensor:
        inner = recomputable(Recompute.GATE_UP, experts.inner, rows, groups)
        ctx.save_for_backward(rows if gate_up.requires_grad else None, weights, inner)
        ctx.call = gate_up, down, bias, groups, experts
        hidden = fused_if(experts.fuse, activate_weighted)(inner, weights, experts.activation)
        return experts.matmuls.multiply(hidden, down.mT, groups)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, inner = ctx.saved_tensors
        gate_up, down, bias, groups, experts = ctx.call
        grad, matmuls, backward = grad.contiguous(), experts.matmuls, fused_if(experts.fuse, activate_weighted_backward)
        dhidden, trains = matmuls.multiply(grad, down, groups), gate_up.requires_grad
        dinner, dweights, hidden = backward(dhidden, inner, weights, experts.activation, trains)
        del dhidden
        if not trains:
            return matmuls.multiply(dinner, gate_up, groups), dweights, None, None, None, None, None

        dgate_up, ddown = WeightGradient(gate_up), WeightGradient(down)
        matmuls.add_weight_gradients(hidden, grad, ddown.total, groups)
        matmuls.add_weight_gradients(rows, dinner, dgate_up.total, groups)
        drows, dbias = matmuls.multiply(dinner, gate_up, groups), None
        if bias is not None:
            gradient = WeightGradient(bias)
            add_weight_gradient(dinner, groups.one_hot(rows), gradient.total.view(len(gate_up), -1))
            dbias = gradient.for_autograd()
        if dgate_up.in_place and not groups.is_first:  # autograd would add up the placeholders of all chunks
            return drows, dweights, None, None, dbias, None, None
        return drows, dweights, dgate_up.for_autograd(), ddown.for_autograd(), dbias, None, None
