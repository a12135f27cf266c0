"""RMS normalisation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return _FewPasses.apply(x, self.weight, self.eps)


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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = (grad.float() * x).reshape(-1, x.shape[-1])
        dweight = scale.flatten() @ product
        along_x = (product @ weight.float()).view_as(scale) * scale.square() / x.shape[-1]
        dx = (grad * weight.float()).addcmul_(x, along_x, value=-1).mul_(scale)
        return dx.to(x.dtype), dweight.to(weight.dtype), None
