"""Positions and masks, which the layers of one forward pass share."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache

from hdtrain.hf.modeling.kernels import Kernels
from hdtrain.hf.modeling.rotation import Ropes, Rotations

QUERY_BLOCK = 256  # tokens whose mask is made at once


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, sinks: Tensor | None
) -> Tensor:
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q @ k.mT).float() * scale
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    return torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1].to(v.dtype) @ v


class Step(Rotations):
    """`positions` is [batch or 1, new tokens], and `attention_mask` [batch, all tokens]."""

    def __init__(
        self,
        streams: int,
        ropes: Ropes,
        positions: Tensor,
        attention_mask: Tensor | None,
        cache: Cache | None,
        kernels: Kernels,
        computed: int | None = None,
    ) -> None:
        super().__init__(streams, ropes, positions, computed)
        self.kernels, self.cache = kernels, cache
        past = 0 if cache is None else cache.get_seq_length()
        self.tokens = past + positions.shape[1]
        if attention_mask is not None and attention_mask.shape[1:] != (self.tokens,):
            raise ValueError("attention_mask must be [batch, cached and new tokens].")
        self.real = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        self.documents = None
        if attention_mask is None and not past:
            # Packed documents are known by their positions, which start again.
            documents = F.pad(positions.diff() != 1, (1, 0)).cumsum(1)
            self.documents = documents if documents.any() else None
        # A token sees only those of its own segment, which sets padding and packed documents apart.
        self.segments = self.documents if self.real is None else self.real

    @cached_property
    def positions_in_documents(self) -> Tensor | None:
        if self.documents is None:
            return None
        index = torch.arange(self.tokens, device=self.documents.device)
        return index - (index * F.pad(self.documents.diff(), (1, 0))).cummax(1).values

    def kept_tokens(self, x: Tensor) -> int:
        return x.shape[1]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_streams: int,
        rows: int,
        window: int | None,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """All are [batch, heads, rows, head_dim], and end at the newest token.

        k and v have `rows` rows for each token, and q has the last `query_streams` of those. `sinks` is [heads].
        """
        tokens, group = q.shape[2] // query_streams, q.shape[1] // k.shape[1]
        sinks = None if sinks is None else sinks[:, None, None].expand(*q.shape[:3], 1)
        end = self.tokens * rows
        start, reach = end - k.shape[2], end if window is None else window * rows
        if tokens == 1 and k.shape[2] < reach + query_streams:
            # The heads that share a key become its queries, so the cache is read once and never repeated.
            key = (query_streams, rows, start, reach, q.device)
            if key not in self.made:
                sees_all = query_streams == 1 and self.segments is None
                newest, keys = range(self.tokens - 1, self.tokens), range(start, end)
                self.made[key] = (
                    None if sees_all else self._mask(newest, query_streams, keys, rows, reach, q).tile(group, 1)
                )
            grouped = q.reshape(*k.shape[:2], group * query_streams, -1)
            sinks = None if sinks is None else sinks.reshape(*grouped.shape[:3], 1)
            return masked_attention(grouped, k, v, self.made[key], scale, sinks).reshape(q.shape)

        only_causal = q.shape[2] == k.shape[2] <= reach and self.segments is None and sinks is None
        if only_causal and self.kernels.causal:
            return self.kernels.causal(q, k, v, scale)
        if group > 1:  # CUDA's kernels take either a mask or grouped heads
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        if only_causal:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        outputs, first = [], self.tokens - tokens
        for block in q.split(QUERY_BLOCK * query_streams, 2):
            queries = range(first, first + block.shape[2] // query_streams)
            keys = range(max(start, first * rows - reach + 1), queries.stop * rows)
            seen, mask = (
                slice(keys.start - start, keys.stop - start),
                self._mask(queries, query_streams, keys, rows, reach, q),
            )
            own_sinks = None if sinks is None else sinks[:, :, : block.shape[2]]
            outputs.append(masked_attention(block, k[:, :, seen], v[:, :, seen], mask, scale, own_sinks))
            first = queries.stop
        return torch.cat(outputs, 2)

    def _mask(self, tokens: range, query_streams: int, keys: range, rows: int, reach: int, like: Tensor) -> Tensor:
        """[batch or 1, 1, the query rows of `tokens`, the rows `keys`]: which query sees which key."""
        query = torch.arange(tokens.start * rows, tokens.stop * rows, device=like.device)
        query = query.view(-1, rows)[:, -query_streams:].reshape(-1, 1)
        key = torch.arange(keys.start, keys.stop, device=like.device)[None]
        return self.within_segments((key <= query) & (key > query - reach), query // rows, key // rows)

    def within_segments(self, visible: Tensor, query_tokens: Tensor, key_tokens: Tensor) -> Tensor:
        """[queries, keys] → [batch or 1, 1, queries, keys]."""
        if self.segments is None:
            return visible[None, None]
        segments = self.segments.to(visible.device)
        return (visible & (segments[:, query_tokens] == segments[:, key_tokens]))[:, None]
