"""The copy of flash-attn 2 inside torch, and tiles for wider heads than that takes."""

from typing import Any

import torch
from torch import Tensor

from hdkernels import tiled
from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first, packing, window_sides, without_expanded_keys


def _window(window: int | None) -> dict[str, Any]:
    left, right = window_sides(window)
    return {"window_size_left": left, "window_size_right": right}


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    if q.shape[-1] > tiled.WIDEST_FLASH_HEAD:
        return tiled.forward(q, k, v, documents, window)
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        *aligned(q, k, v),
        *packing(documents),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        **_window(window),
    )
    return out, lse.T


@without_expanded_keys
def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if q.shape[-1] > tiled.WIDEST_FLASH_HEAD:
        return tiled.backward(grad, q, k, v, out, lse, documents, window)
    rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only with dropout
    return torch.ops.aten._flash_attention_backward(
        *aligned(grad, q, k, v, out),
        heads_first(lse),
        *packing(documents),
        dropout_p=0.0,
        is_causal=True,
        rng_state=rng_state,
        unused=rng_state,
        **_window(window),
    )
