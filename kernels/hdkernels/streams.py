"""Every layer kind, and the staircase, expressed through one causal primitive."""

from typing import Any

import torch
from torch import Tensor

from hdkernels.backend import Backend, BackendWithoutLse, default_backend
from hdkernels.documents import Documents
from hdkernels.sinks import sink_gradient, with_sinks


def stream_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    *,
    cross_stream: bool,
    window: int | None = None,
    backend: Backend | BackendWithoutLse | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention over the rows of packed documents.

    q is [tokens, n, heads, d], or [tokens, 1, heads, d] for the final stream alone. k and v are
    [tokens, n, kv_heads, d]. `window` counts tokens. The result has the shape of q. `sinks`, [heads], are
    scores that join every row's softmax, with no value.
    """
    tokens, query_streams, _, size = q.shape
    streams = k.shape[1]
    if k.shape != v.shape or k.shape[0] != tokens or documents.total != tokens or query_streams not in (1, streams):
        raise ValueError(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit "
            f"documents of {documents.total} tokens in all."
        )
    if window is not None and window < 1:
        raise ValueError(f"The window is {window}, but a token must at least see itself.")
    # Not on CUDA, where a kernel with a window is another one to compile.
    if window is not None and window >= documents.keys.longest and not q.is_cuda:
        window = None
    backend = backend or default_backend(q.device)

    if not cross_stream:
        # Streams become extra heads, which keeps the grouping of Q heads over KV heads.
        if query_streams < streams:
            k, v = k[:, -1:], v[:, -1:]
        sinks = None if sinks is None else sinks.repeat(query_streams)
        q_rows, k, v = q.flatten(1, 2), k.flatten(1, 2)[:, None], v.flatten(1, 2)[:, None]
    elif query_streams == streams:
        q_rows, k, v = q.flatten(0, 1), k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]
        documents, window = documents.in_rows(streams), window and window * streams
    else:
        # The staircase: the final stream of token t sees every stream of tokens up to t.
        q_rows = q[:, 0]
    if not hasattr(backend, "attend"):
        out = _MergedAttention.apply(*map(_unit_stride, (q_rows, k, v)), sinks, documents, window, backend)
    elif k.shape[1] == 1 and sinks is None:
        out = backend.attend(q_rows, k.squeeze(1), v.squeeze(1), documents, window)
    else:
        raise ValueError("Sinks, and the final stream's queries against all keys, need a backend that returns its LSE.")
    return out.reshape(tokens, query_streams, -1, size)


def _unit_stride(tensor: Tensor) -> Tensor:
    # The kernels read the last dimension as contiguous, and the CPU's does so without checking.
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class _MergedAttention(torch.autograd.Function):
    """One softmax over several causal sets of keys: q is [rows, heads, d], k and v [rows, sets, kv_heads, d].

    The backward pass is written out because the kernels drop the gradient of their log-sum-exp: merging
    through autograd gives the right output and wrong dq and dk.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        documents: Documents,
        window: int | None,
        backend: Backend,
    ) -> Tensor:
        out, lse = backend.forward(q, k[:, 0], v[:, 0], documents, window)
        for index in range(1, k.shape[1]):
            part, part_lse = backend.forward(q, k[:, index], v[:, index], documents, window)
            share = torch.sigmoid(part_lse - lse)[..., None]
            out = out.to(lse.dtype).lerp_(part.to(lse.dtype), share)
            lse = torch.logaddexp(lse, part_lse)
        if sinks is not None:
            out, lse = with_sinks(out, lse, sinks)
        out = out.to(q.dtype).contiguous()
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.call = documents, window, backend
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        documents, window, backend = ctx.call
        grad = grad.contiguous()
        dsinks = None if sinks is None else sink_gradient(grad, out, lse, sinks)
        dq, dk, dv = backend.backward(grad, q, k[:, 0], v[:, 0], out, lse, documents, window)
        if k.shape[1] == 1:
            return dq, dk[:, None], dv[:, None], dsinks, None, None, None
        dq, dks, dvs = dq.to(lse.dtype), [dk], [dv]
        for index in range(1, k.shape[1]):
            part, dk, dv = backend.backward(grad, q, k[:, index], v[:, index], out, lse, documents, window)
            dq += part
            dks.append(dk)
            dvs.append(dv)
        return dq.to(q.dtype), torch.stack(dks, 1), torch.stack(dvs, 1), dsinks, None, None, None
