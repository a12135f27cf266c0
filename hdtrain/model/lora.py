"""LoRA's adapters, beside frozen linears and experts. What ranks exchange for them is only as wide as the rank."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from hdkernels.grouped import GroupedMatmuls, Groups
from hdtrain.model.activation import ActivateWeighted
from hdtrain.model.batch import on_device
from hdtrain.model.moe.experts import Experts
from hdtrain.model.recompute import recomputable
from hdtrain.spec.recompute import Recompute

GROUPED_MULTIPLE = 8  # of the sides of a grouped matmul in bf16


class Factors(nn.Module):
    """A and B of the projections that are one matmul, one below the other. Those of experts are stacked.

    `heights` are this rank's outputs of each projection, and `adapted` says which have an adapter.
    """

    def __init__(
        self, a: nn.Parameter, b: nn.Parameter, heights: Sequence[int], adapted: Sequence[bool], scale: float
    ) -> None:
        super().__init__()
        self.a, self.b, self.scale = a, b, scale
        self.outputs, self.count = sum(heights), sum(adapted)
        rows = np.flatnonzero(np.repeat(adapted, heights))
        adapter_of_row = np.repeat(np.cumsum(adapted) - 1, heights)[rows]
        self.places = on_device(rows * self.count + adapter_of_row) if len(heights) > 1 else None

    def forward(self) -> tuple[Tensor, Tensor]:
        """A, and the scaled B as a block-diagonal matrix: so each is one matmul too."""
        b = self.b if self.scale == 1 else self.b * self.scale
        if self.places is None:
            return self.a, b
        *experts, _, rank = b.shape
        blocks = b.new_zeros(*experts, self.outputs * self.count, rank).index_copy(-2, self.places, b)
        return self.a, blocks.view(*experts, self.outputs, -1)


class Adapter(nn.Module):
    """`exchange` does between A and B what the linear does with its input or its output."""

    def __init__(self, factors: Factors, exchange: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.factors, self.exchange = factors, exchange

    def forward(self, x: Tensor, out: Tensor) -> Tensor:
        """`out` is what the linear made of `x`."""
        a, b = self.factors()
        narrow = self.exchange(F.linear(x, a))
        return torch.addmm(out.flatten(0, -2), narrow.flatten(0, -2), b.T).view(out.shape)


class AdaptedLinear(nn.Module):
    def __init__(self, linear: nn.Module, adapter: Adapter) -> None:
        super().__init__()
        self.linear, self.adapter = linear, adapter

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return self.adapter(x, self.linear(x)[0]), None


class AdaptedExperts(nn.Module):
    """As `Experts`. The ranks of `group` share each expert, so each has a copy of the first A and of the second B."""

    def __init__(self, base: Experts, gate_up: Factors | None, down: Factors | None, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.base, self.gate_up, self.down, self.group = base, gate_up, down, group

    def forward(self, rows: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        base, inner = self.base, recomputable(Recompute.GATE_UP, self._inner, rows, groups)
        hidden = recomputable(Recompute.ELEMENTWISE, ActivateWeighted.apply, inner, weights, base.activation, base.fuse)
        out = _GroupedLinear.apply(hidden, base.down, groups, base.matmuls)
        if self.down is None:
            return out
        a, b = self.down()
        return self._low_rank(hidden, a, self._copied(b), groups).add_(out)

    def _inner(self, rows: Tensor, groups: Groups) -> Tensor:
        base = self.base
        inner = _GroupedLinear.apply(rows, base.gate_up, groups, base.matmuls)
        if base.gate_up_bias is not None:
            inner = inner.addmm(groups.one_hot(rows), base.gate_up_bias.view(len(base.gate_up), -1))
        if self.gate_up is None:
            return inner
        a, b = self.gate_up()
        return self._low_rank(rows, self._copied(a), b, groups).add_(inner)

    def _copied(self, factor: Tensor) -> Tensor:
        """Its gradient is summed over the copies."""
        return copy_to_tensor_model_parallel_region(factor, group=self.group) if self.group.size() > 1 else factor

    def _low_rank(self, rows: Tensor, a: Tensor, b: Tensor, groups: Groups) -> Tensor:
        if padding := -a.shape[1] % GROUPED_MULTIPLE:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        for factor in (a, b):
            rows = _GroupedLinear.apply(rows, factor, groups, self.base.matmuls)
        return rows


class _GroupedLinear(torch.autograd.Function):
    """[rows, inputs] and [groups, outputs, inputs] → [rows, outputs]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, groups: Groups, matmuls: GroupedMatmuls) -> Tensor:
        ctx.save_for_backward(rows if matrices.requires_grad else None, matrices)
        ctx.call = groups, matmuls
        return matmuls.multiply(rows, matrices.mT, groups)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrices), (groups, matmuls) = ctx.saved_tensors, ctx.call
        grad, dmatrices = grad.contiguous(), None
        if rows is not None:
            total = torch.zeros_like(matrices, dtype=torch.float32)
            matmuls.add_weight_gradients(rows, grad, total, groups)
            dmatrices = total.to(matrices.dtype)
        return matmuls.multiply(grad, matrices, groups), dmatrices, None, None
