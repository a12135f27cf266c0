"""Attention of each token to strictly earlier ones in a paged cache, with its log-sum-exp.

A cache is [blocks, tokens, KV heads, a row]. A row is K and then V, or a latent, whose start also serves as V.
Each kernel writes [tokens, heads, V's dimensions and the log-sum-exp]. Where no token is seen, that is not finite.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

QUERY_BLOCK = 256  # tokens whose mask is made at once
WIDEST_FLASH_HEAD = 256
WIDE_BLOCK = 1024  # tokens in one call, as each takes a copy of its block table
WIDE_PROGRAMS = 512  # a few for each of a GPU's multiprocessors


@dataclass(frozen=True)
class Batch:
    """vLLM's own buffers, which a CUDA graph finds again when it replays."""

    starts: Tensor  # of each request's tokens, and the end
    lengths: Tensor  # with those tokens
    block_table: Tensor
    slots: Tensor | None  # None where the cache has the tokens already
    tokens: int
    longest_query: int
    longest: int

    def last_tokens(self) -> "Batch":
        starts = torch.arange(len(self.starts), dtype=self.starts.dtype, device=self.starts.device)
        return replace(self, starts=starts, slots=None, tokens=len(self.lengths), longest_query=1)


def on_cpu(q: Tensor, cache: Tensor, batch: Batch, window: int | None, scale: float, result: Tensor) -> None:
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    size, block, value_dim = q.shape[-1], cache.shape[1], result.shape[-1] - 1
    requests = zip(pairwise(batch.starts.tolist()), batch.lengths.tolist(), batch.block_table, strict=False)
    for (start, stop), length, table in requests:
        shift, reach = length - stop, window or length  # from an index in the batch to a position
        if start + shift == 0 < length:
            result[start, :, -1], start = -torch.inf, start + 1
        oldest = max(0, start + shift - reach + 1) // block * block
        rows = cache.index_select(0, table[oldest // block : -(-length // block)]).flatten(0, 1).transpose(0, 1)
        for first in range(start, stop, QUERY_BLOCK):
            count = min(QUERY_BLOCK, stop - first)
            keys = range(max(0, first + shift - reach + 1), first + shift + count - 1)
            seen = rows[None, :, keys.start - oldest : keys.stop - oldest]
            if count == 1:  # the heads that share a key become its queries, so it is read once
                queries, mask = q[first].view(1, len(rows), -1, size), None
            else:
                distance = torch.arange(count)[:, None] + first + shift - torch.arange(keys.start, keys.stop)
                mask = torch.where((distance > 0) & (distance < reach), 0, -torch.inf).to(q.dtype)
                queries = q[None, first : first + count].transpose(1, 2)
            out, lse = attend(queries, seen[..., :size], seen[..., -size:], attn_mask=mask, scale=scale)
            both = torch.cat([out[..., :value_dim], lse[..., None]], -1)
            result[first : first + count] = both.reshape(-1, count, value_dim + 1).transpose(0, 1)


def flash(q: Tensor, cache: Tensor, batch: Batch, window: int | None, scale: float, result: Tensor) -> None:
    from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    k, v = map(canonicalize_singleton_dim_strides, cache.chunk(2, -1))
    # Its causal mask ends at the last key, so one key fewer hides each token from itself.
    out, lse = flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=batch.starts,
        max_seqlen_q=batch.longest_query,
        seqused_k=(batch.lengths - 1).clamp_(min=0),
        max_seqlen_k=batch.longest,
        block_table=batch.block_table,
        softmax_scale=scale,
        causal=True,
        window_size=None if window is None else [window - 2, 0],
        return_softmax_lse=True,
        fa_version=get_flash_attn_version(head_size=q.shape[-1]),
    )
    result[..., :-1], result[..., -1] = out, lse.T


def triton_wide(q: Tensor, cache: Tensor, batch: Batch, window: None, scale: float, result: Tensor) -> None:
    """vLLM's kernel for decoding, to which every token is a request. No other takes such wide heads on every GPU."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd_grouped

    size, rank, one = q.shape[-1], result.shape[-1] - 1, torch.ones((), dtype=torch.float32, device=q.device)
    for first in range(0, batch.tokens, WIDE_BLOCK):
        block = slice(first, min(first + WIDE_BLOCK, batch.tokens))
        token = torch.arange(block.start, block.stop, dtype=batch.starts.dtype, device=q.device)
        request = torch.searchsorted(batch.starts[1:], token, right=True).clamp_(max=len(batch.lengths) - 1)
        to_come = batch.starts[request + 1] - token  # none for padding
        earlier = torch.where(to_come > 0, batch.lengths[request] - to_come, 0).clamp_(min=0)
        table, splits = batch.block_table[request], max(1, min(64, WIDE_PROGRAMS // len(token)))
        # It shares heads out wrongly among several KV heads, unless each has a multiple of 16.
        heads = cache.split(1, 2)
        parts = zip(q[block].chunk(len(heads), 1), heads, result[block].chunk(len(heads), 1), strict=True)
        for own, rows, found in parts:
            lse = found.new_empty(found.shape[:2])
            partial = found.new_empty(*lse.shape, splits, rank + 1)
            decode_attention_fwd_grouped(
                *(
                    own,
                    rows[..., :size],
                    rows[..., -size:][..., :rank],
                    found[..., :rank],
                    lse,
                    table,
                    earlier,
                    partial,
                    splits,
                    scale,
                ),
                page_size=cache.shape[1],
                k_scale=one,
                v_scale=one,
                is_mla=size > rank,
            )
            found[..., rank] = lse
