"""Transformer Engine's attention over packed documents, which is cuDNN's kernel where that can run. It has no LSE."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor, nn

from hdkernels.documents import Documents
from hdkernels.varlen import packing, window_sides


@cache
def library() -> ModuleType:
    # Without a fused kernel for a shape, it must fail rather than take memory quadratic in the length.
    os.environ.setdefault("NVTE_UNFUSED_ATTN", "0")
    return import_module("transformer_engine.pytorch")


@cache
def _attention(heads: int, kv_heads: int, head_dim: int) -> nn.Module:
    """It has no weights, so layers share one. Where streams are folded into heads, the counts include them."""
    return library().DotProductAttention(
        num_attention_heads=heads,
        kv_channels=head_dim,
        num_gqa_groups=kv_heads,
        qkv_format="thd",
        attn_mask_type="padding_causal",
    )


def _own_storage(tensor: Tensor) -> Tensor:
    # It guesses the layout from offsets, and takes a strided view for a contiguous tensor.
    size = tensor.numel() * tensor.element_size()
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == size
    owner = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
    return owner.view(-1).view(tensor.shape)  # it also compares the strides of dimensions of size 1


def attend(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor:
    cu_seqlens, _, bound, _ = packing(documents)
    out = _attention(q.shape[1], k.shape[1], q.shape[2])(
        *map(_own_storage, (q, k, v)),
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        # Without the next three it would read the lengths back from the device.
        max_seqlen_q=bound,
        max_seqlen_kv=bound,
        pad_between_seqs=False,
        window_size=window_sides(window),
    )
    return out.view(q.shape)
