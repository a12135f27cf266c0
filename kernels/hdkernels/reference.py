"""The kernels from their definitions: a dense mask, and a loop over the tokens. For checking only."""

import torch
from torch import Tensor

from hdkernels.documents import Documents


def dense_mask(
    documents: Documents, streams: int, *, cross_stream: bool, window: int | None, shared_kv: bool = False
) -> Tensor:
    """[rows, rows]: whether row p (down) attends to row p′ (across)."""
    row = torch.arange(documents.total * streams)
    document = torch.arange(len(documents.lengths)).repeat_interleave(torch.tensor(documents.lengths) * streams)
    distance = row[:, None] - row
    mask = (distance >= 0) & (document[:, None] == document)
    if shared_kv:
        own_token = row[:, None] // streams == row // streams
        mask &= torch.where(own_token, (distance == 0) | cross_stream, row % streams == 0)
    elif not cross_stream:
        mask &= distance % streams == 0
    if window is not None:
        mask &= distance < streams * window
    return mask


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    *,
    cross_stream: bool,
    window: int | None = None,
    shared_kv: bool = False,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes and returns what `stream_attention` does."""
    streams = k.shape[1]
    mask = dense_mask(documents, streams, cross_stream=cross_stream, window=window, shared_kv=shared_kv).to(q.device)
    if q.shape[1] < streams:
        mask = mask[streams - 1 :: streams]
    k, v = (tensor.flatten(0, 1).repeat_interleave(q.shape[2] // k.shape[2], dim=1) for tensor in (k, v))
    scores = torch.einsum("phd,rhd->hpr", q.flatten(0, 1), k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(mask), 1)], dim=-1)
    return torch.einsum("hpr,rhd->phd", scores.softmax(-1)[..., : len(v)], v).reshape(q.shape)


def recurrent_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents
) -> Tensor:
    """Takes and returns what `stream_delta_rule` does, one token at a time."""
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2)[..., None] for x in (q, k))
    outputs = []
    for start, end in documents.spans():
        state = v.new_zeros(*v.shape[1:3], k.shape[3], v.shape[3])
        for at in range(start, end):
            state = state * log_decay[at, ..., None, None].exp()
            error = v[at] - (state * k[at]).sum(-2)
            state = state + k[at] * (beta[at, ..., None] * error)[..., None, :]
            outputs.append((state * q[at]).sum(-2) / q.shape[3] ** 0.5)
    return torch.stack(outputs)


def recurrent_state_space(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, step_size: Tensor, documents: Documents
) -> Tensor:
    """Mamba-2's, in the same form."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2)[..., None] for x in (q, k))
    outputs = []
    for start, end in documents.spans():
        state = v.new_zeros(*v.shape[1:3], k.shape[3], v.shape[3])
        for at in range(start, end):
            written = k[at] * (step_size[at, ..., None] * v[at])[..., None, :]
            state = state * log_decay[at, ..., None, None].exp() + written
            outputs.append((state * q[at]).sum(-2))
    return torch.stack(outputs)
