"""The shared-KV ablation: of earlier tokens, only stream 0's K and V are seen."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdkernels.backend import Backend, default_backend
from hdkernels.documents import Documents, to_device
from hdkernels.sinks import sink_gradient, with_sinks


class Earlier(NamedTuple):
    """The queries of tokens that have a predecessor, as plain causal attention over strictly earlier tokens."""

    queries: Tensor  # indices of tokens
    keys: Tensor  # those whose K and V the backend is given
    documents: Documents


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
) -> Tensor:
    """Takes what `stream_attention` does, with all n streams in k and v. `backend` must return a log-sum-exp.

    Within its own token a row sees the streams up to its own if `cross_stream`, else itself alone. Give `earlier`
    where a token's predecessor may be on another rank.
    """
    history = None if window == 1 else earlier or _earlier(documents)
    return _SharedKV.apply(q, k, v, sinks, history, cross_stream, window, backend or default_backend(q.device))


def _own_scores(q: Tensor, k: Tensor, cross_stream: bool) -> Tensor:
    """[tokens, queries, kv_heads, group, streams]: each row against its own token's rows. n × n for a token."""
    stream = torch.arange(k.shape[1], device=q.device)
    query = stream[-q.shape[1] :, None]
    hidden = stream > query if cross_stream else stream != query
    scores = torch.einsum("tqhgd,tshd->tqhgs", q, k) / q.shape[-1] ** 0.5
    return scores.masked_fill_(hidden[:, None, None], -torch.inf)


def _folded(rows: Tensor) -> Tensor:
    """[tokens, queries, kv_heads, group, …] → [tokens, heads, …], with all streams of a KV head side by side."""
    return rows.transpose(1, 2).flatten(1, 3)


def _unfolded(heads: Tensor, like: Tensor) -> Tensor:
    return heads.unflatten(1, (like.shape[2], like.shape[1], like.shape[3])).transpose(1, 2)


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
    ) -> Tensor:
        exact, q = torch.promote_types(q.dtype, torch.float32), q.unflatten(2, (k.shape[2], -1))
        scores = _own_scores(q.to(exact), k.to(exact), cross_stream)
        lse, out = scores.logsumexp(-1), torch.einsum("tqhgs,tshd->tqhgd", scores.softmax(-1), v.to(exact))
        # p − p′ < n·W holds for stream 0 of the W − 1 earlier tokens, whatever the query's stream.
        reach = window and window - 1
        if history is not None:
            at, keys, shifted = history
            part, part_lse = backend.forward(_folded(q[at]).contiguous(), k[keys, 0], v[keys, 0], shifted, reach)
            part, part_lse = _unfolded(part, q).to(exact), _unfolded(part_lse, q)
            out[at] = out[at].lerp_(part, torch.sigmoid(part_lse - lse[at])[..., None])
            lse[at] = torch.logaddexp(lse[at], part_lse)
        if sinks is not None:
            sinks = sinks.view(q.shape[2:4])
            out, lse = with_sinks(out, lse, sinks)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.call = history, reach, cross_stream, backend
        return out.flatten(2, 3)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        history, reach, cross_stream, backend = ctx.call
        grad = grad.reshape(q.shape)
        exact_q, exact_k, exact_v, exact_grad = (tensor.to(lse.dtype) for tensor in (q, k, v, grad))
        weights = (_own_scores(exact_q, exact_k, cross_stream) - lse[..., None]).exp_()
        dweights = torch.einsum("tqhgd,tshd->tqhgs", exact_grad, exact_v) - (exact_grad * out).sum(-1, keepdim=True)
        dscores = weights * dweights / q.shape[-1] ** 0.5
        dq = torch.einsum("tqhgs,tshd->tqhgd", dscores, exact_k)
        dk = torch.einsum("tqhgs,tqhgd->tshd", dscores, exact_q)
        dv = torch.einsum("tqhgs,tqhgd->tshd", weights, exact_grad)
        if history is not None:
            at, keys, shifted = history
            later_grad, later_q, later_out, later_lse = (_folded(x[at]).contiguous() for x in (grad, q, out, lse))
            part_dq, part_dk, part_dv = backend.backward(
                later_grad, later_q, k[keys, 0], v[keys, 0], later_out, later_lse, shifted, reach
            )
            dq[at] += _unfolded(part_dq, q)
            dk[keys, 0] += part_dk
            dv[keys, 0] += part_dv
        dsinks = None if sinks is None else sink_gradient(grad, out, lse, sinks).flatten()
        return dq.flatten(2, 3).to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None, None, None
