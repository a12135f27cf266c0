"""What the CUDA kernels, all descended from flash-attn, ask of their arguments."""

import torch
from torch import Tensor

from hdkernels.documents import Documents

ALIGNMENT = 8  # elements: the kernels load 16 bytes at a time


def packing(documents: Documents) -> tuple[Tensor, Tensor, int, int]:
    """`cu_seqlens` and a bound on the lengths, each for the queries and for the keys."""
    # A bound of 1 selects a path meant for decoding, which regroups the heads.
    return documents.cu_seqlens, documents.keys.cu_seqlens, max(documents.longest, 2), max(documents.keys.longest, 2)


def window_sides(window: int | None) -> tuple[int, int]:
    """How many keys a query sees before and after its own. -1 is no limit."""
    return -1 if window is None else window - 1, 0


def aligned(*tensors: Tensor) -> list[Tensor]:
    """Copies those whose heads do not start on 16 bytes, such as V cut from a projection with an output gate."""
    return [
        tensor.clone(memory_format=torch.contiguous_format)
        if any(step % ALIGNMENT for step in (tensor.storage_offset(), *tensor.stride()[:-1]))
        else tensor
        for tensor in tensors
    ]


def heads_first(lse: Tensor) -> Tensor:
    """[rows, heads] → [heads, rows], contiguous: the backward kernels assume so and never check."""
    return lse.T.contiguous()
