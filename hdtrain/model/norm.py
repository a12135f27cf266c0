"""RMS normalisation."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, reduce_from_tensor_model_parallel_region
from torch import Tensor, nn


def gain(weight: Tensor, zero_centered: bool) -> Tensor:
    """In float32 where 1 is added, as bf16 would lose most of the weight."""
    return weight.float() + 1 if zero_centered else weight


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        self.weight, self.eps, self.zero_centered = weight, eps, zero_centered

    def forward(self, x: Tensor) -> Tensor:
        weight = gain(self.weight, self.zero_centered)
        if x.is_cuda:
            return F.rms_norm(x.to(weight.dtype), weight.shape, weight, self.eps).to(x.dtype)
        return _FewPasses.apply(x, weight, self.eps)


class SplitNorm(RMSNorm):
    """Over a width that is shared out among the ranks of `group`."""

    def __init__(self, weight: nn.Parameter, eps: float, zero_centered: bool, group: dist.ProcessGroup) -> None:
        super().__init__(weight, eps, zero_centered)
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        share = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
        # Every rank uses the sum for its own columns, so its gradient is summed as well.
        total = reduce_from_tensor_model_parallel_region(share, group=self.group)
        total = copy_to_tensor_model_parallel_region(total, group=self.group)
        scale = (total / (x.shape[-1] * self.group.size()) + self.eps).rsqrt()
        return (x * scale * gain(self.weight, self.zero_centered)).to(x.dtype)


class ResidualNorm(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The residual with `update` added, and its norm."""
        x = x if update is None else x + update
        return x, self.norm(x)


class _FewPasses(torch.autograd.Function):
    """torch fuses this on CUDA only. On a CPU its backward pass takes twice the passes over memory of this one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        product = (grad.float() * x).reshape(-1, x.shape[-1])
        dweight = (scale.flatten() @ product).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along_x = (product @ weight.float()).view_as(scale) * scale.square() / x.shape[-1]
        dx = (grad * weight.float()).addcmul_(x, along_x, value=-1).mul_(scale)
        return dx.to(x.dtype), dweight, None
