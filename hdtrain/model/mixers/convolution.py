"""The short convolution of a recurrent mixer. It reads no other stream or document."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hdkernels.delta_rule import convolution_taps, convolve
from hdtrain.fusion.compiler import fused_if
from hdtrain.model.batch import Batch, ContextBatch
from hdtrain.model.recompute import recomputable
from hdtrain.spec.recompute import Recompute


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, batch: Batch, fuse: bool) -> Tensor:
    """Causal, on each channel of [tokens, streams, channels], and then SiLU."""
    if not isinstance(batch, ContextBatch):
        return _Convolution.apply(x, weight, bias, batch.positions, fuse)
    halo = batch.shard.exchange(weight.shape[-1])
    x = recomputable(Recompute.PROJECTIONS, halo, x)
    return _Convolution.apply(x, weight, bias, halo.documents.keys.positions, fuse)[halo.own_keys]


def _taps(x: Tensor, size: int, positions: Tensor) -> list[Tensor]:
    return convolution_taps(F.pad(x, (0, 0, 0, 0, size - 1, 0)), size, positions[:, 0])


def _summed(taps: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    return convolve(taps, weight) if bias is None else convolve(taps, weight) + bias


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    return F.silu(_summed(_taps(x, weight.shape[-1], positions), weight, bias)).to(x.dtype)


def _convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    size = weight.shape[-1]
    taps = _taps(x, size, positions)
    grad = torch.ops.aten.silu_backward(grad.float(), _summed(taps, weight, bias))
    dweight = torch.stack([(grad * tap).sum((0, 1)) for tap in taps], dim=-1).to(weight.dtype) if trains else None
    dbias = grad.sum((0, 1)).to(bias.dtype) if trains and bias is not None else None
    # The token `back` places later read this one, if that lies within its document.
    later = [F.pad(grad * (positions[..., None] >= back), (0, 0, 0, 0, 0, back))[back:] for back in range(size)]
    return convolve(later[::-1], weight).to(x.dtype), dweight, dbias


class _Convolution(torch.autograd.Function):
    """It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, fuse: bool) -> Tensor:
        arguments = x, weight[None], bias, positions[:, None]  # so that the compiler knows which sizes count rows
        ctx.save_for_backward(*arguments)
        ctx.fuse = fuse
        return fused_if(fuse, _convolution)(*arguments)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, positions), backward = ctx.saved_tensors, fused_if(ctx.fuse, _convolution_backward)
        return *backward(grad.contiguous(), x, weight, bias, positions, ctx.needs_input_grad[1]), None, None
