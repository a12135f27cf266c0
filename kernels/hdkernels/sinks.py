"""Attention sinks: one more score in each head's softmax, with no value. It is merged in once, after all keys."""

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """`out` is […, heads, d], `lse` […, heads] and `sinks` [heads]. The kernels' backward passes take the result."""
    return out * torch.sigmoid(lse - sinks)[..., None], torch.logaddexp(lse, sinks.to(lse.dtype))


def sink_gradient(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """`out` and `lse` are those of `with_sinks`."""
    by_row = (sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)
    return -by_row.sum_to_size(sinks.shape).to(sinks.dtype)
