"""The element-wise part of shared-KV attention: a row's softmax over its own token's n rows, merged with its history.

It has no matmul, as those would be n × n, so a compiler makes a few kernels of each function. q is
[tokens, queries, kv_heads, group, d], and k and v are [tokens, streams, kv_heads, d]. What the kernel gives for the
history has fewer rows than there are tokens: `place` is [tokens, 1], and holds each token's row there, or -1.
"""

from functools import reduce

import torch
from torch import Tensor

from hdkernels.sinks import with_sinks


def _exact(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _streams(rows: Tensor) -> tuple[Tensor, ...]:
    """Each shaped to broadcast against q."""
    return _exact(rows)[:, None, :, :, None].unbind(2)


def _scores(q: Tensor, keys: tuple[Tensor, ...], cross_stream: bool) -> list[Tensor]:
    """For each stream of K, [tokens, queries, kv_heads, group]."""
    query = torch.arange(len(keys) - q.shape[1], len(keys), device=q.device)[:, None, None]
    hidden = (stream > query if cross_stream else stream != query for stream in range(len(keys)))
    scores = ((q * key).sum(-1) / q.shape[-1] ** 0.5 for key in keys)
    return [score.masked_fill(mask, -torch.inf) for score, mask in zip(scores, hidden, strict=True)]


def _by_token(rows: Tensor, place: Tensor, absent: float = 0.0) -> Tensor:
    found = _exact(rows[place[:, 0].clamp(min=0)])
    return found.masked_fill(place.view(-1, *[1] * (rows.dim() - 1)) < 0, absent)


def _unfolded(heads: Tensor, q: Tensor) -> Tensor:
    """The kernel has all streams of a KV head side by side."""
    return heads.unflatten(1, (q.shape[2], q.shape[1], q.shape[3])).transpose(1, 2)


def merged_softmax(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cross_stream: bool, *history: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. `history`, if there is any: the kernel's two, and the place of the queries."""
    scores, values = _scores(_exact(q), _streams(k), cross_stream), _streams(v)
    if history:
        earlier_out, earlier_lse, place = history
        scores.append(_unfolded(_by_token(earlier_lse, place, -torch.inf), q))
        values += (_unfolded(_by_token(earlier_out, place), q),)
    largest = reduce(torch.maximum, scores)
    lse = largest + reduce(torch.add, [(score - largest).exp() for score in scores]).log()
    weights = [(score - lse).exp()[..., None] for score in scores]
    out = reduce(torch.add, map(torch.mul, weights, values))
    if sinks is not None:
        out, lse = with_sinks(out, lse, sinks.view(q.shape[2:4]))
    return out.to(q.dtype).contiguous(), lse.contiguous()


def merged_softmax_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, cross_stream: bool, *history: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`history`, if there is any: the kernel's dq, dk and dv, and the places of the queries and of the keys."""
    exact_q, grad, keys = _exact(q), _exact(grad), _streams(k)
    weights = [(score - lse).exp()[..., None] for score in _scores(exact_q, keys, cross_stream)]
    expected = (grad * out).sum(-1, keepdim=True)
    dscores = [
        weight * ((grad * value).sum(-1, keepdim=True) - expected) / q.shape[-1] ** 0.5
        for weight, value in zip(weights, _streams(v), strict=True)
    ]
    dq = reduce(torch.add, map(torch.mul, dscores, keys))
    dk = [(dscore * exact_q).sum((1, 3)) for dscore in dscores]
    dv = [(weight * grad).sum((1, 3)) for weight in weights]
    if history:
        earlier_dq, earlier_dk, earlier_dv, query_place, key_place = history
        dq = dq + _unfolded(_by_token(earlier_dq, query_place), q)
        dk[0], dv[0] = dk[0] + _by_token(earlier_dk, key_place), dv[0] + _by_token(earlier_dv, key_place)
    return dq.to(q.dtype).contiguous(), torch.stack(dk, 1).to(k.dtype), torch.stack(dv, 1).to(v.dtype)
