"""`train.fuse`: an RMS norm in one pass, also with RoPE after it, or with the gradient of the residual before it."""

from typing import Any

import torch
from torch import Tensor, nn

from hdtrain.fusion.compiler import fused
from hdtrain.model.batch import Batch
from hdtrain.model.norm import RMSNorm, gain
from hdtrain.model.rope import Rope


class FusedNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _AddAndNorm.apply(x, None, gain(self.weight, self.zero_centered), self.eps)[1]


class FusedResidualNorm(nn.Module):
    """As `norm.ResidualNorm`."""

    def __init__(self, weight: nn.Parameter, eps: float, zero_centered: bool) -> None:
        super().__init__()
        self.weight, self.eps, self.zero_centered = weight, eps, zero_centered

    def forward(self, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return _AddAndNorm.apply(x, update, gain(self.weight, self.zero_centered), self.eps)


class FusedRotaryHeads(nn.Module):
    """As `rope.RotaryHeads`. Without a weight there is no norm."""

    def __init__(self, weight: nn.Parameter | None, eps: float, zero_centered: bool, rope: Rope) -> None:
        super().__init__()
        self.weight, self.eps, self.zero_centered, self.rope = weight, eps, zero_centered, rope

    def forward(self, x: Tensor, batch: Batch, rule: str) -> Tensor:
        cos, sin = self.rope.row_tables(batch, rule, x.shape[1])
        weight = None if self.weight is None else gain(self.weight, self.zero_centered)
        return _NormAndRotate.apply(x.flatten(0, 1), weight, cos, sin, self.eps).view(x.shape)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In float32."""
    return x.float() * _inverse_rms(x.float(), eps) * weight


def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float, trains: bool) -> tuple[Tensor, Tensor | None]:
    """The gradients of x, in float32, and of the weight if that `trains`."""
    scale = _inverse_rms(x.float(), eps)
    unit, dunit = x * scale, grad.float() * weight
    dx = scale * (dunit - unit * (dunit * unit).mean(-1, keepdim=True))
    return dx, (grad * unit).flatten(0, -2).sum(0).to(weight.dtype) if trains else None


def _rounded_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, weight, eps).to(x.dtype)


def _add_and_norm_backward(
    dsum: Tensor, dnormed: Tensor, x: Tensor, weight: Tensor, eps: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    dx, dweight = _norm_backward(dnormed, x, weight, eps, trains)
    return (dx + dsum).to(x.dtype), dweight


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2).contiguous()


class _AddAndNorm(torch.autograd.Function):
    """It returns the sum too, so that both of the sum's gradients meet in one kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        # In one kernel the norm would read the sum unrounded, and could not be recomputed from the sum that is kept.
        total = _rows(x if update is None else x + update)
        normed = fused(_rounded_norm)(total, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.has_update = eps, update is not None
        return total.view(x.shape), normed.view(x.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dsum: Tensor, dnormed: Tensor) -> tuple[Tensor | None, ...]:
        (total, weight), trains = ctx.saved_tensors, ctx.needs_input_grad[2]
        dx, dweight = fused(_add_and_norm_backward)(_rows(dsum), _rows(dnormed), total, weight, ctx.eps, trains)
        dx = dx.view(dsum.shape)
        return dx, dx if ctx.has_update else None, dweight, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, unrotated = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1)


def _norm_and_rotate(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    return _rotate(x.float() if weight is None else _norm(x, weight, eps), cos, sin).to(x.dtype)


def _norm_and_rotate_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    dx, dweight = _rotate(grad.float(), cos, -sin), None
    if x is not None and weight is not None:
        dx, dweight = _norm_backward(dx, x, weight, eps, trains)
    return dx.to(grad.dtype), dweight


class _NormAndRotate(torch.autograd.Function):
    """x is [rows, heads, d]; cos and sin are [rows, 1, rotary_dims / 2]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(None if weight is None else x, weight, cos, sin)
        ctx.eps = eps
        return fused(_norm_and_rotate)(x, weight, cos, sin, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments = grad.contiguous(), *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[1]
        return *fused(_norm_and_rotate_backward)(*arguments), None, None, None
