"""Attention as matmuls on tiles, for heads that are too wide for flash attention. Its memory is linear in the rows."""

from collections.abc import Iterator
from functools import lru_cache

import torch
from torch import Tensor

from hdkernels.documents import Documents, to_device
from hdkernels.matmul import float32_matmul

WIDEST_FLASH_HEAD = 256
TILE = 1024  # queries, and keys


@lru_cache(maxsize=64)
def _reach(documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    """[2, queries]: each one's first and last key. On the host, and on the device."""
    lengths, keys = torch.tensor(documents.lengths), torch.tensor(documents.keys.offsets)
    last = torch.arange(documents.total) + (keys[1:] - torch.tensor(documents.offsets[1:])).repeat_interleave(lengths)
    first = keys[:-1].repeat_interleave(lengths)
    both = torch.stack([first if window is None else first.maximum(last - window + 1), last])
    return both, to_device(both, documents.device)


def _tiles(q: Tensor, k: Tensor, documents: Documents, window: int | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Queries, keys and their scores, [KV heads, queries · group, keys], wherever a query sees a key."""
    on_host, (first, last) = _reach(documents, window)
    for start in range(0, documents.total, TILE):
        queries = slice(start, min(start + TILE, documents.total))
        own, end = _by_kv_head(q[queries], k), int(on_host[1, queries.stop - 1]) + 1
        for key in range(int(on_host[0, start]), end, TILE):
            keys = slice(key, min(key + TILE, end))
            index = torch.arange(keys.start, keys.stop, device=q.device)
            unseen = (index < first[queries, None]) | (index > last[queries, None])
            scores = float32_matmul(own, k[keys].permute(1, 2, 0)).mul_(q.shape[-1] ** -0.5)
            scores.unflatten(1, (len(unseen), -1)).masked_fill_(unseen[:, None], -torch.inf)
            yield queries, keys, scores


def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
    """[rows, heads, d] → [KV heads, rows · group, d]."""
    return x.unflatten(1, (k.shape[1], -1)).transpose(0, 1).flatten(1, 2)


def _by_row(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(1, (len(like), -1)).transpose(0, 1).flatten(1, 2)


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    out = torch.zeros_like(q, dtype=torch.float32, memory_format=torch.contiguous_format)
    # Finite, as a query may see no key of its first tile.
    peak, total = out.new_full((*q.shape[:2], 1), torch.finfo(out.dtype).min), out.new_zeros(*q.shape[:2], 1)
    for queries, keys, scores in _tiles(q, k, documents, window):
        rows = out[queries]
        new_peak = peak[queries].maximum(_by_row(scores.amax(-1, keepdim=True), rows))
        weights, kept = scores.sub_(_by_kv_head(new_peak, k)).exp_(), (peak[queries] - new_peak).exp_()
        total[queries] = total[queries] * kept + _by_row(weights.sum(-1, keepdim=True), rows)
        rows.mul_(kept).add_(_by_row(float32_matmul(weights.to(v.dtype), v[keys].transpose(0, 1)), rows))
        peak[queries] = new_peak
    return out.div_(total).to(q.dtype), (peak + total.log())[..., 0]


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    pairs = zip(grad.split(TILE), out.split(TILE), strict=True)
    mean = torch.cat([(own.float() * result).sum(-1, keepdim=True) for own, result in pairs])
    for queries, keys, scores in _tiles(q, k, documents, window):
        own_grad, own_q, own_lse, own_mean = (_by_kv_head(x[queries], k) for x in (grad, q, lse[..., None], mean))
        weights = scores.sub_(own_lse).exp_()
        dv[keys] += float32_matmul(weights.to(v.dtype).mT, own_grad).transpose(0, 1)
        dweights = float32_matmul(own_grad, v[keys].permute(1, 2, 0))
        dscores = dweights.sub_(own_mean).mul_(weights).mul_(q.shape[-1] ** -0.5).to(q.dtype)
        dq[queries] += _by_row(float32_matmul(dscores, k[keys].transpose(0, 1)), dq[queries])
        dk[keys] += float32_matmul(dscores.mT, own_q).transpose(0, 1)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)
