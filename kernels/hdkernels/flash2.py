"""flash-attn 2.7 and 2.8. Its public functions cannot be given a merged LSE, so this calls the layer below them."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first, packing, window_sides, without_expanded_keys


@cache
def library() -> ModuleType:
    version = import_module("flash_attn").__version__
    if not (2, 7) <= tuple(int(part) for part in version.split(".")[:2]) < (3, 0):
        raise ImportError(f"version {version} is installed, but 2.7 or a later 2.x is needed")
    return import_module("flash_attn.flash_attn_interface")


def _settings(q: Tensor, window: int | None) -> dict[str, Any]:
    left, right = window_sides(window)
    return {
        "dropout_p": 0.0,
        "softmax_scale": q.shape[-1] ** -0.5,
        "causal": True,
        "window_size_left": left,
        "window_size_right": right,
        "softcap": 0.0,
        "alibi_slopes": None,
    }


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = library()._flash_attn_varlen_forward(*aligned(q, k, v), *packing(documents), **_settings(q, window))
    return out, lse.T


@without_expanded_keys
def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    library()._flash_attn_varlen_backward(
        *aligned(grad, q, k, v, out),
        heads_first(lse),
        *(dq, dk, dv),
        *packing(documents),
        **_settings(q, window),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        # The kernel reads it even without dropout.
        rng_state=torch.empty(2, dtype=torch.int64, device=q.device),
    )
    return dq, dk, dv
