"""Matmuls whose result stays in float32, whatever the precision of their factors."""

import torch
from torch import Tensor


def float32_matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype == right.dtype != torch.float32:
        return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()  # a CPU has no matmul of mixed precision


def add_weight_gradient(x: Tensor, grad: Tensor, total: Tensor) -> None:
    """total += gradᵀ·x inside the matmul, where a linear took the rows `x` and `grad` is its output's gradient."""
    x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    if x.is_cuda and x.dtype != torch.float32:
        torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
    else:
        torch.addmm(total, grad.T.float(), x.float(), out=total)
