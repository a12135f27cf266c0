"""What the CUDA kernels, all descended from flash-attn, ask of their arguments."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from hdkernels.documents import Documents

ALIGNMENT = 8  # elements: the kernels load 16 bytes at a time
MOST_KEYS_PER_QUERY = 2  # up to which the expanded dK and dV are small beside the queries' own buffers

Backward = Callable[..., tuple[Tensor, Tensor, Tensor]]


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


def without_expanded_keys(backward: Backward) -> Backward:
    """flash-attn 2 makes a dK and a dV for every Q head. Under context parallelism those would dwarf all else.

    So there it gets one Q head of each KV head at a time, and the sums are ours.
    """

    @wraps(backward)
    def by_turns(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        group = q.shape[1] // k.shape[1]
        if group <= 2 or len(k) <= MOST_KEYS_PER_QUERY * len(q):  # the float32 sums take as much as two heads
            return backward(grad, q, k, v, out, lse, *rest)
        dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=lse.dtype), v.new_zeros(v.shape, dtype=lse.dtype)
        for heads in (slice(first, None, group) for first in range(group)):
            own_grad, own_q, own_out, own_lse = (rows[:, heads].contiguous() for rows in (grad, q, out, lse))
            dq[:, heads], own_dk, own_dv = backward(own_grad, own_q, k, v, own_out, own_lse, *rest)
            dk += own_dk
            dv += own_dv
            del own_dk, own_dv
        return dq, dk.to(k.dtype), dv.to(v.dtype)

    return by_turns
