"""Matmuls of rows that are sorted into groups, each group with a matrix of its own."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from hdkernels.matmul import add_weight_gradient

MOST_GROUPS = 1023  # of torch's CUDA kernel


@dataclass
class Groups:
    """`ends`, [groups] in int32, holds the row after each group's last. The groups cover all rows.

    None may be empty: torch's CUDA kernel has been reported to hang on one, and to leave its gradient unwritten.
    """

    ends: Tensor
    known_sizes: list[int] | None = None
    is_first: bool = True  # of the chunks of rows that meet the same matrices in one pass

    @cached_property
    def sizes(self) -> list[int]:
        """Unless they are known, this waits for the device."""
        return self.known_sizes or [end - start for start, end in pairwise([0, *self.ends.tolist()])]

    def one_hot(self, rows: Tensor) -> Tensor:
        """[rows, groups], in the precision of `rows`."""
        row, starts = torch.arange(len(rows), device=rows.device)[:, None], F.pad(self.ends[:-1], (1, 0))
        return ((row >= starts) & (row < self.ends)).to(rows.dtype)


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, shape: tuple[int, int, int]) -> bool:
    """Whether `torch._grouped_mm` takes matrices of `shape`, [groups, ·, ·], without reading the offsets back."""
    groups, *sides = shape
    if any(side * dtype.itemsize % 16 for side in sides):
        return False
    if device.type != "cuda":
        return True
    return dtype == torch.bfloat16 and groups <= MOST_GROUPS and torch.cuda.get_device_capability(device)[0] in (9, 10)


@dataclass(frozen=True)
class GroupedMatmuls:
    at_once: bool  # one kernel for all groups; else a matmul for each, which needs their sizes on the host
    triton: bool  # whether Triton can compile here

    def multiply(self, rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
        """[rows, a] · [groups, a, b] → [rows, b]."""
        if self.at_once:
            return torch._grouped_mm(rows, matrices, groups.ends)
        out = rows.new_empty(len(rows), matrices.shape[2])
        for part, matrix, result in zip(rows.split(groups.sizes), matrices, out.split(groups.sizes), strict=True):
            torch.mm(part, matrix, out=result)
        return out

    def add_weight_gradients(self, x: Tensor, grad: Tensor, total: Tensor, groups: Groups) -> None:
        """total[g] += grad[rows of g]ᵀ · x[rows of g], where `total` is float32."""
        if not (self.at_once and x.is_cuda):
            for operands in zip(x.split(groups.sizes), grad.split(groups.sizes), total, strict=True):
                add_weight_gradient(*operands)
        elif self.triton:
            from hdkernels import grouped_triton

            grouped_triton.add_weight_gradients(x, grad, total, groups.ends)
        else:
            total += torch._grouped_mm(grad.T, x, groups.ends)
