"""Stream attention from its definition, with a dense mask. Quadratic in memory: for checking only."""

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
) -> Tensor:
    """Takes and returns what `stream_attention` does."""
    streams = k.shape[1]
    mask = dense_mask(documents, streams, cross_stream=cross_stream, window=window, shared_kv=shared_kv).to(q.device)
    if q.shape[1] < streams:
        mask = mask[streams - 1 :: streams]
    k, v = (tensor.flatten(0, 1).repeat_interleave(q.shape[2] // k.shape[2], dim=1) for tensor in (k, v))
    scores = torch.einsum("phd,rhd->hpr", q.flatten(0, 1), k) / q.shape[-1] ** 0.5
    return torch.einsum("hpr,rhd->phd", scores.masked_fill(~mask, -torch.inf).softmax(-1), v).reshape(q.shape)
