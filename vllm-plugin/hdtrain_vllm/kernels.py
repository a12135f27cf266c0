"""Attention to a paged cache.

A cache is [blocks, tokens, KV heads, a row]. A row is K and then V, or a latent, whose start also serves as V. A kernel
writes `out`, [tokens, heads, V's dimensions]. Given an `lse` to write too, it hides each token from itself, so that the
token's own rows can join later. Where no token is then seen, the log-sum-exp is not finite.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from vllm import _custom_ops as ops

QUERY_BLOCK = 256  # tokens whose mask is made at once
WIDEST_FLASH_HEAD = 256
CPU_HEAD_SIZES, CPU_BLOCK = (32, 64, 96, 128, 256, 512), 128  # of vLLM's kernel there
WIDE_BLOCK = 1024  # tokens in one call, as each takes a copy of its block table
WIDE_PROGRAMS = 512  # a few for each of a GPU's multiprocessors


@dataclass(frozen=True, eq=False)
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


@lru_cache(maxsize=4)
def places(batch: Batch, block: int) -> tuple[Tensor, Tensor]:
    """The block and the row of each token, on a CPU."""
    assert batch.slots is not None
    return batch.slots[: batch.tokens] // block, batch.slots[: batch.tokens] % block


class _Piece(NamedTuple):
    """One call of the CPU's kernel."""

    tokens: slice
    blocks: Tensor
    keys: slice  # of those blocks' rows
    mask: Tensor | None
    is_square: bool


@lru_cache(maxsize=4)  # the layers of a step share them
def _pieces(batch: Batch, block: int, window: int | None, lag: int, dtype: torch.dtype) -> list[_Piece]:
    pieces = []
    requests = zip(pairwise(batch.starts.tolist()), batch.lengths.tolist(), batch.block_table, strict=False)
    for (start, stop), length, table in requests:
        shift, reach = length - stop, window or length  # from an index in the batch to a position
        start = max(start, lag - shift)
        is_square = start + shift == lag and length <= reach
        for first in range(start, stop, stop if is_square else QUERY_BLOCK):
            tokens = slice(first, stop if is_square else min(first + QUERY_BLOCK, stop))
            oldest, end, mask = max(0, first + shift - reach + 1), tokens.stop + shift - lag, None
            if not is_square and tokens.stop > first + 1:
                distance = torch.arange(first, tokens.stop)[:, None] + shift - torch.arange(oldest, end)
                mask = torch.where((distance >= lag) & (distance < reach), 0, -torch.inf).to(dtype)
            keys = slice(oldest % block, oldest % block + end - oldest)
            pieces.append(_Piece(tokens, table[oldest // block : -(-end // block)], keys, mask, is_square))
    return pieces


def on_cpu(
    q: Tensor, cache: Tensor, batch: Batch, window: int | None, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    size, value_dim = q.shape[-1], out.shape[-1]
    if lse is None and window is None and size == value_dim and size in CPU_HEAD_SIZES:
        return _in_vllms_cpu_kernel(q, cache, batch, scale, out)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    if lse is not None:
        lse.fill_(-torch.inf)
    for tokens, blocks, keys, mask, is_square in _pieces(batch, cache.shape[1], window, lse is not None, q.dtype):
        rows = cache.index_select(0, blocks).view(1, -1, *cache.shape[2:])[:, keys].transpose(1, 2)
        k, v = (rows, rows) if rows.shape[-1] == size else rows.chunk(2, -1)
        if tokens.stop == tokens.start + 1:  # the heads that share a key become its queries, so that is read once
            found, sums = attend(q[tokens].view(1, cache.shape[2], -1, size), k, v, scale=scale)
            found, sums = found.reshape(-1, size), sums.flatten()
        else:
            found, sums = attend(
                q[None, tokens].transpose(1, 2), k, v, is_causal=is_square, attn_mask=mask, scale=scale
            )
            found, sums = found[0].transpose(0, 1), sums[0].T
        out[tokens] = found if size == value_dim else found[..., :value_dim]
        if lse is not None:
            lse[tokens] = sums


def _in_vllms_cpu_kernel(q: Tensor, cache: Tensor, batch: Batch, scale: float, out: Tensor) -> None:
    """Twice as fast as torch's on a prompt. It gives no log-sum-exp, and takes K and V in a layout of its own."""
    (heads, size), kv_heads = q.shape[1:], cache.shape[2]
    requests = zip(pairwise(batch.starts.tolist()), batch.lengths.tolist(), batch.block_table, strict=False)
    for (start, stop), length, table in requests:
        rows = cache.index_select(0, table[: -(-length // cache.shape[1])]).flatten(0, 1)[:length]
        blocks = torch.arange(-(-length // CPU_BLOCK), dtype=torch.int32)
        keys, values = cache.new_zeros(2, len(blocks), kv_heads, CPU_BLOCK, size)
        ops.cpu_attn_reshape_and_cache(*rows.chunk(2, -1), keys, values, torch.arange(length), "vec")
        request = {"query_start_loc": blocks.new_tensor([0, stop - start]), "seq_lens": blocks.new_tensor([length])}
        sizes = {"num_reqs": 1, "num_heads": heads, "num_kv_heads": kv_heads, "head_dim": size, "dtype": q.dtype}
        schedule = ops.cpu_attn_get_scheduler_metadata(
            **sizes, **request, causal=True, sliding_window_size=-1, isa="vec", enable_kv_split=True
        )
        tensors = {"query": q[start:stop], "key_cache": keys, "value_cache": values, "output": out[start:stop]}
        plain = {"causal": True, "alibi_slopes": None, "sliding_window": -1, "softcap": 0, "s_aux": None}
        ops.cpu_attention_with_kv_cache(
            **tensors, **request, **plain, scale=scale, block_table=blocks[None], scheduler_metadata=schedule
        )


def flash(
    q: Tensor, cache: Tensor, batch: Batch, window: int | None, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    k, v = map(canonicalize_singleton_dim_strides, cache.chunk(2, -1))
    lag = int(lse is not None)  # its causal mask ends at the last key
    found = flash_attn_varlen_func(
        q=q,
        k=k,
        v=v,
        out=out if lse is None else None,
        cu_seqlens_q=batch.starts,
        max_seqlen_q=batch.longest_query,
        seqused_k=(batch.lengths - 1).clamp_(min=0) if lag else batch.lengths,
        max_seqlen_k=batch.longest,
        block_table=batch.block_table,
        softmax_scale=scale,
        causal=True,
        window_size=None if window is None else [window - 1 - lag, 0],
        return_softmax_lse=lse is not None,
        fa_version=get_flash_attn_version(head_size=q.shape[-1]),
    )
    if lse is not None:
        out[:], lse[:] = found[0], found[1].T


def triton_wide(
    q: Tensor, cache: Tensor, batch: Batch, window: None, scale: float, out: Tensor, lse: Tensor | None
) -> None:
    """vLLM's kernel for decoding, to which every token is a request. No other takes such wide heads on every GPU."""
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd_grouped

    size, rank, one = q.shape[-1], out.shape[-1], torch.ones((), dtype=torch.float32, device=q.device)
    for first in range(0, batch.tokens, WIDE_BLOCK):
        block = slice(first, min(first + WIDE_BLOCK, batch.tokens))
        token = torch.arange(block.start, block.stop, dtype=batch.starts.dtype, device=q.device)
        request = torch.searchsorted(batch.starts[1:], token, right=True).clamp_(max=len(batch.lengths) - 1)
        to_come = batch.starts[request + 1] - token  # none for padding
        seen = torch.where(to_come > 0, batch.lengths[request] - to_come + (lse is None), 0).clamp_(min=0)
        table, splits = batch.block_table[request], max(1, min(64, WIDE_PROGRAMS // len(token)))
        group = q.shape[1] // cache.shape[2]
        # It shares heads out wrongly among several KV heads, unless each has a multiple of 16.
        for head, rows in enumerate(cache.split(1, 2)):
            own = block, slice(head * group, (head + 1) * group)
            sums, partial = one.new_empty(len(token), group), one.new_empty(len(token), group, splits, rank + 1)
            k, v = rows[..., :size], rows[..., -size:][..., :rank]
            options = {"page_size": cache.shape[1], "k_scale": one, "v_scale": one, "is_mla": size > rank}
            decode_attention_fwd_grouped(q[own], k, v, out[own], sums, table, seen, partial, splits, scale, **options)
            if lse is not None:
                lse[own] = sums
