"""Torch's fused CPU kernel. It knows neither documents nor windows, so both are cut into blocks here."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hdkernels.documents import Documents


class Block(NamedTuple):
    """One call of the kernel."""

    queries: slice
    keys: slice
    causal: bool = False  # from the top left
    mask: Tensor | None = None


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
    for (start, end), (first_key, end_key) in zip(documents.spans(), documents.keys.spans(), strict=True):
        shift = end_key - end  # from a query to its own key
        earlier = slice(first_key, start + shift)
        head = slice(start, end if window is None else max(start, min(end, first_key + window - shift)))
        if head.stop > start:
            yield Block(head, slice(start + shift, head.stop + shift), causal=True)
            if earlier.stop > first_key:
                yield Block(head, earlier)
        if window is not None:
            for first in range(head.stop, end, TILE):
                count = min(TILE, end - first)
                keys = slice(first + shift - window + 1, first + shift + count)
                yield Block(slice(first, first + count), keys, mask=_band(window, dtype)[:count, : count + window - 1])


def _in_strips(blocks: Iterable[Block]) -> Iterator[Block]:
    """Cuts causal blocks by keys: the kernel works in squares of 512, and wastes half of each on the diagonal."""
    for block in blocks:
        if block.causal:
            for done in range(0, block.keys.stop - block.keys.start, STRIP):
                strip = slice(block.keys.start + done, min(block.keys.start + done + STRIP, block.keys.stop))
                yield Block(slice(block.queries.start + done, block.queries.stop), strip, causal=True)
        else:
            yield block


def _heads_first(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1)[None]


def _rows_first(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    outs: list[Tensor] = []
    lses: list[Tensor] = []
    for queries, keys, causal, mask in _blocks(documents, window, q.dtype):
        inputs = map(_heads_first, (q[queries], k[keys], v[keys]))
        out, lse = map(_rows_first, _kernel(*inputs, 0.0, causal, attn_mask=mask))
        if not causal and mask is None:  # the earlier keys of the queries just done
            share = torch.sigmoid(lse - lses[-1])[..., None]
            out = outs.pop().to(lse.dtype).lerp(out.to(lse.dtype), share).to(q.dtype)
            lse = torch.logaddexp(lses.pop(), lse)
        outs.append(out)
        lses.append(lse)
    return (outs[0], lses[0]) if len(outs) == 1 else (torch.cat(outs), torch.cat(lses))


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    def run(queries: slice, keys: slice, causal: bool, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        tensors = (grad[queries], q[queries], k[keys], v[keys], out[queries], lse[queries])
        dq, dk, dv = _kernel_backward(*map(_heads_first, tensors), 0.0, causal, attn_mask=mask)
        return _rows_first(dq), _rows_first(dk), _rows_first(dv)

    blocks = list(_in_strips(_blocks(documents, window, q.dtype)))
    if len(blocks) == 1 and len(k) == len(q):
        return run(*blocks[0])
    # Blocks share rows, so their gradients add up: in float32 at least.
    dq, dk, dv = (torch.zeros(tensor.shape, dtype=lse.dtype) for tensor in (q, k, v))
    for block in blocks:
        for total, part in zip((dq[block.queries], dk[block.keys], dv[block.keys]), run(*block), strict=True):
            total.add_(part)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)
