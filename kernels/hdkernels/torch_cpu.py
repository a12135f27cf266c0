"""Torch's fused CPU kernel. It knows neither documents nor windows, so both are cut into blocks here."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from hdkernels.documents import Documents

Block = tuple[slice, slice, Tensor | None]  # query rows, key rows and mask; no mask means plain causal

_kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_kernel_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

TILE = 64  # queries per block beyond the first window of a document
STRIP = 256  # keys per causal block of the backward pass


@lru_cache(maxsize=16)
def _band(window: int, dtype: torch.dtype) -> Tensor:
    """[TILE, TILE + window - 1] additive mask: query i sees keys i … i + window - 1 of its block."""
    distance = torch.arange(TILE + window - 1) - torch.arange(TILE)[:, None]
    return torch.zeros(distance.shape, dtype=dtype).masked_fill_((distance < 0) | (distance >= window), -torch.inf)


def _blocks(documents: Documents, window: int | None, dtype: torch.dtype) -> Iterator[Block]:
    """One for each kernel call."""
    for start, end in documents.spans():
        head = slice(start, end if window is None else min(end, start + window))
        yield head, head, None
        if window is not None:
            for first in range(head.stop, end, TILE):
                count = min(TILE, end - first)
                mask = _band(window, dtype)[:count, : count + window - 1]
                yield slice(first, first + count), slice(first - window + 1, first + count), mask


def _in_strips(blocks: Iterable[Block]) -> Iterator[Block]:
    """Cuts causal blocks by keys: the kernel works in squares of 512, and wastes half of each on the diagonal."""
    for queries, keys, mask in blocks:
        if mask is None:
            for first in range(keys.start, keys.stop, STRIP):
                # Its causal mask starts at the top left, so later queries see the whole strip.
                yield slice(first, queries.stop), slice(first, min(first + STRIP, keys.stop)), None
        else:
            yield queries, keys, mask


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _rows_first(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    outs, lses = [], []
    for queries, keys, mask in _blocks(documents, window, q.dtype):
        out, lse = _kernel(*map(_heads_first, (q[queries], k[keys], v[keys])), 0.0, mask is None, attn_mask=mask)
        outs.append(_rows_first(out))
        lses.append(_rows_first(lse))
    return (outs[0], lses[0]) if len(outs) == 1 else (torch.cat(outs), torch.cat(lses))


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    def run(queries: slice, keys: slice, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        tensors = (grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries])
        dq, dk, dv = _kernel_backward(*map(_heads_first, tensors), 0.0, mask is None, attn_mask=mask)
        return _rows_first(dq), _rows_first(dk), _rows_first(dv)

    blocks = list(_in_strips(_blocks(documents, window, q.dtype)))
    if len(blocks) == 1:
        return run(*blocks[0])
    # Blocks share rows, so their gradients add up: in float32 at least.
    dq, dk, dv = (torch.zeros(tensor.shape, dtype=lse.dtype) for tensor in (q, k, v))
    for queries, keys, mask in blocks:
        for total, part in zip((dq[queries], dk[keys], dv[keys]), run(queries, keys, mask), strict=True):
            total.add_(part)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)
