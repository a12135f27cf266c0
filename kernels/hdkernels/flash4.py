"""flash-attn 4, which compiles its own kernels with no toolkit. Only its private functions take a merged LSE."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first, packing


@cache
def library() -> ModuleType:
    return import_module("flash_attn.cute.interface")


def _settings(documents: Documents, window: int | None) -> dict[str, Any]:
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return {**dict(zip(names, packing(documents), strict=True)), "causal": True, **sides}


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = library()._flash_attn_fwd(*aligned(q, k, v), return_lse=True, **_settings(documents, window))
    return out, lse.T


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    return library()._flash_attn_bwd(
        *aligned(q, k, v, out, grad),
        heads_first(lse),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        **_settings(documents, window),
    )
