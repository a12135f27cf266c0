"""The shared-KV ablation: of earlier tokens, only stream 0's K and V are seen."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdkernels.backend import Backend, default_backend
from hdkernels.documents import Documents, to_device
from hdkernels.own_token import merged_softmax, merged_softmax_backward
from hdkernels.sinks import sink_gradient


class Earlier(NamedTuple):
    """The queries of tokens that have a predecessor, as plain causal attention over strictly earlier tokens."""

    queries: Tensor  # indices of tokens
    keys: Tensor  # those whose K and V the backend is given
    documents: Documents


class OwnToken(NamedTuple):
    """A caller may give compiled versions."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]


UNCOMPILED = OwnToken(merged_softmax, merged_softmax_backward)


def shared_kv_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    *,
    cross_stream: bool,
    window: int | None = None,
    backend: Backend | None = None,
    sinks: Tensor | None = None,
    earlier: Earlier | None = None,
    own_token: OwnToken = UNCOMPILED,
) -> Tensor:
    """Takes what `stream_attention` does, with all n streams in k and v. `backend` must return a log-sum-exp.

    Within its own token a row sees the streams up to its own if `cross_stream`, else itself alone. Give `earlier`
    where a token's predecessor may be on another rank.
    """
    history = None if window == 1 else earlier or _earlier(documents)
    backend = backend or default_backend(q.device)
    return _SharedKV.apply(q, k, v, sinks, history, cross_stream, window, backend, own_token)


def _folded(rows: Tensor, tokens: Tensor) -> Tensor:
    """[tokens, queries, kv_heads, group, …] → [some tokens, heads, …], with all streams of a KV head side by side."""
    return rows.transpose(1, 2).index_select(0, tokens).flatten(1, 3)


def _places(tokens: Tensor, count: int) -> Tensor:
    return tokens.new_full([count], -1).scatter_(0, tokens, torch.arange(len(tokens), device=tokens.device))[:, None]


@lru_cache(maxsize=64)  # all layers of the micro-batches in flight share it
def _earlier(documents: Documents) -> Earlier | None:
    lengths = [length - 1 for length in documents.lengths if length > 1]
    if not lengths:
        return None
    tokens = torch.cat([torch.arange(start + 1, end) for start, end in documents.spans()])
    tokens = to_device(tokens, documents.device)
    return Earlier(tokens, tokens - 1, Documents(lengths, documents.device))


class _SharedKV(torch.autograd.Function):
    """One softmax over the kernel's history and the token's own rows, merged as the staircase is."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        history: Earlier | None,
        cross_stream: bool,
        window: int | None,
        backend: Backend,
        own_token: OwnToken,
    ) -> Tensor:
        q, earlier = q.unflatten(2, (k.shape[2], -1)), list[Tensor]()
        # p − p′ < n·W holds for stream 0 of the W − 1 earlier tokens, whatever the query's stream.
        reach = window and window - 1
        if history is not None:
            at, keys, shifted = history
            results = backend.forward(_folded(q, at), k[keys, 0], v[keys, 0], shifted, reach)
            earlier = [*results, _places(at, len(q))] if len(at) else []
        out, lse = own_token.forward(q, k, v, sinks, cross_stream, *earlier)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.call = history, reach, cross_stream, backend, own_token
        return out.flatten(2, 3)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        history, reach, cross_stream, backend, own_token = ctx.call
        grad, earlier = grad.reshape(q.shape), list[Tensor]()
        if history is not None:
            at, keys, shifted = history
            later_grad, later_q, later_out, later_lse = (_folded(x, at) for x in (grad, q, out, lse))
            dq, dk, dv = backend.backward(
                later_grad, later_q, k[keys, 0], v[keys, 0], later_out, later_lse, shifted, reach
            )
            del later_grad, later_q, later_out
            # A context-parallel rank with no such query still gets the gradients of its keys.
            dq = dq if len(at) else dq.new_zeros(1, *dq.shape[1:])
            earlier = [dq, dk, dv, _places(at, len(q)), _places(keys, len(k))]
        dq, dk, dv = own_token.backward(grad, q, k, v, out, lse, cross_stream, *earlier)
        dsinks = None if sinks is None else sink_gradient(grad, out, lse, sinks.view(q.shape[2:4])).flatten()
        return dq.flatten(2, 3), dk, dv, dsinks, None, None, None, None, None
