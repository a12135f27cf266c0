"""Attention with shared K and V: a row sees stream 0 of earlier tokens, and rows of its own token."""

import torch
from torch import Tensor

from hdtrain.hf.modeling.step import Step, masked_attention

SHARED_QUERY_BLOCK = 64  # tokens. Each query also meets the other streams of its whole block


def attend_to_stream_0(
    step: Step, q: Tensor, k: Tensor, v: Tensor, crosses: bool, window: int | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """q is [batch, the last tokens, the last streams, heads, head_dim]. k and v are those of `SharedAttention`."""
    new, others = step.positions.shape[1], step.streams - 1
    first_streams = k.shape[2] - new * others
    oldest, first = step.tokens - first_streams, step.tokens - q.shape[1]
    group, streams = q.shape[3] // k.shape[1], q.shape[2]
    outputs = []
    for block in q.split(SHARED_QUERY_BLOCK, 1):
        tokens = range(first, first + block.shape[1])
        earliest = oldest if window is None else max(oldest, first - window + 1)
        own = k.shape[2] - (step.tokens - first) * others
        seen = slice(earliest - oldest, tokens.stop - oldest), slice(own, own + len(tokens) * others)
        keys, values = (x if new == 1 else torch.cat([x[:, :, rows] for rows in seen], 2) for x in (k, v))
        key = (tokens, streams, earliest, crosses, window, q.device)
        if (mask := step.made.get(key)) is None:
            mask = _shared_mask(step, *key).tile(group, 1)
            if new == 1:  # a prompt's masks together would grow with the square of its length
                step.made[key] = mask
        # The heads that share a key become its queries, so the cache is read once and never repeated.
        grouped = block.permute(0, 3, 1, 2, 4).reshape(*k.shape[:2], -1, q.shape[-1])
        rows = len(tokens) * streams
        own_sinks = None if sinks is None else sinks.repeat_interleave(rows).view(k.shape[1], -1, 1)
        out = masked_attention(grouped, keys, values, mask, scale, own_sinks)
        outputs.append(out.reshape(len(q), -1, len(tokens), streams, out.shape[-1]).permute(0, 2, 3, 1, 4))
        first = tokens.stop
    return torch.cat(outputs, 1)


def _shared_mask(
    step: Step, tokens: range, streams: int, earliest: int, crosses: bool, window: int | None, device: torch.device
) -> Tensor:
    """[batch or 1, 1, the last `streams` of `tokens`, stream 0 from `earliest` on and then the others of `tokens`]."""
    n = step.streams
    rows = torch.arange(earliest * n, tokens.stop * n, device=device).view(-1, n)
    own = rows[-len(tokens) :]
    query, key = own[:, -streams:].reshape(-1, 1), torch.cat([rows[:, 0], own[:, 1:].flatten()])[None]
    distance = query // n - key // n
    earlier = (distance > 0) & (distance < (window or step.tokens)) & (key % n == 0)
    in_its_token = (distance == 0) & (key <= query if crosses else key == query)
    return step.within_segments(earlier | in_its_token, query // n, key // n)
