"""The one primitive that every layer kind reduces to, and torch's own kernel for it."""

from typing import Protocol

import torch
from torch import Tensor

from hdkernels import torch_cpu, torch_cuda
from hdkernels.documents import Documents


class Backend(Protocol):
    """Causal attention within documents. A query sees `window` keys, its own included, or all if None.

    q and out are [rows, heads, d]; k and v are [rows, kv_heads, d]; lse is [rows, heads], in at least float32.
    `backward` must accept an `out` and `lse` that were merged over more keys than it is given. Where
    `documents` has more keys than queries, the queries are each document's last rows.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        documents: Documents,
        window: int | None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...


class BackendWithoutLse(Protocol):
    """The same attention, differentiated by autograd. Its results cannot be merged, so it runs no staircase."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> Tensor: ...


def default_backend(device: torch.device) -> Backend:
    if device.type == "cuda":
        return torch_cuda
    return torch_cpu
