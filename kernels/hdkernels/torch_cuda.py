"""The flash kernel inside torch, on CUDA: half precision, head sizes up to 256."""

from typing import Any

import torch
from torch import Tensor

from hdkernels.documents import Documents


def _packing(documents: Documents) -> tuple[Tensor, Tensor, int, int]:
    return documents.cu_seqlens, documents.cu_seqlens, documents.longest, documents.longest


def _window(window: int | None) -> dict[str, Any]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *_packing(documents), 0.0, True, False, **_window(window)
    )
    return out, lse.T


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    rng_state = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only with dropout
    # The kernel assumes a contiguous [heads, rows] LSE and never checks.
    return torch.ops.aten._flash_attention_backward(
        grad, q, k, v, out, lse.T.contiguous(), *_packing(documents), 0.0, True, rng_state, rng_state, **_window(window)
    )
