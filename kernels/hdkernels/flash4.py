"""flash-attn 4, which compiles its own kernels with no toolkit. Only its private functions take a merged LSE."""

import math
import os
from functools import cache
from importlib import import_module, metadata
from types import ModuleType
from typing import Any, cast

import torch
from packaging.version import Version
from torch import Tensor

from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first

OLDEST = Version("4.0.0b43")
SHORTEST_BOUND = 1024  # rows: above any tile


@cache
def library() -> ModuleType:
    # flash-attn 2 has files of the same names, from an early flash-attn 4.
    if (version := Version(metadata.version("flash-attn-4"))) < OLDEST:
        raise ImportError(f"version {version} is installed, but {OLDEST} or later is needed")
    # On Blackwell it would fold query heads or not by the documents' mean length, and compile a kernel for each way.
    os.environ.setdefault("FLASH_ATTENTION_BWD_PACK_GQA", "0")
    os.environ.setdefault("FLASH_ATTENTION_BWD_HEAD_LOOP", "0")
    interface: Any = import_module("flash_attn.cute.interface")
    # Above so many documents it would compile other kernels, for half a minute in the middle of a run.
    interface.BIN_BATCH_SEARCH_THRESH = math.inf
    return cast(ModuleType, interface)


def _settings(documents: Documents, window: int | None) -> dict[str, Any]:
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return {
        "cu_seqlens_q": documents.cu_seqlens,
        "cu_seqlens_k": documents.keys.cu_seqlens,
        # The bounds choose among compiled variants, and not the amount of work. These do not change with the packing.
        "max_seqlen_q": max(documents.total, SHORTEST_BOUND),
        "max_seqlen_k": max(documents.keys.total, SHORTEST_BOUND),
        "causal": True,
        **sides,
    }


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = library()._flash_attn_fwd(
        *aligned(q, k, v),
        return_lse=True,
        disable_scheduler_metadata=True,  # else Blackwell compiles another forward kernel for many short documents
        **_settings(documents, window),
    )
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
