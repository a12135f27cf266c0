"""cuDNN's attention over packed documents, as torch ships it. It has no windows."""

import math
from functools import lru_cache
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from hdkernels import torch_cuda
from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first

OLDEST_TORCH = (2, 14)  # earlier ones take the head size for the longest length, and write out of bounds
OLDEST_CUDNN = 91800  # before, its packed backward pass on Hopper reads a workspace that it has not cleared
SHORTEST_BOUND = 256  # torch keeps lengths up to 128 away from it
MOST_ELEMENTS = 2**31 - 1  # its offsets have 32 bits
# Its backward pass takes a float32 dq for documents × bound rows. These many are allowed for each real row.
MOST_PADDING, FEW_ROWS = 4, 2**13


def library() -> ModuleType:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise ImportError(f"torch {torch.__version__} is installed, but 2.14 or later is needed")
    if (torch.backends.cudnn.version() or 0) < OLDEST_CUDNN:
        raise ImportError(f"torch has cuDNN {torch.backends.cudnn.version()}, but {OLDEST_CUDNN} or later is needed")
    return torch.backends.cudnn


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _padded_shape(documents: Documents) -> tuple[int, int]:
    """cuDNN builds a new plan for each count of documents and bound on their lengths, so both are rounded up."""
    return _power_of_two(len(documents.lengths)), max(_power_of_two(documents.longest), SHORTEST_BOUND)


@lru_cache(maxsize=64)  # all layers of the micro-batches in flight share it
def _packing(documents: Documents) -> tuple[Tensor, Tensor, int, int]:
    count, bound = _padded_shape(documents)
    cu_seqlens = F.pad(documents.cu_seqlens, (0, count - len(documents.lengths)), value=documents.total)
    return cu_seqlens, cu_seqlens, bound, bound


def _is_beyond(q: Tensor, documents: Documents) -> bool:
    """Its causal mask begins at the first key, so it cannot have more keys than queries."""
    too_uneven = math.prod(_padded_shape(documents)) > max(MOST_PADDING * documents.total, FEW_ROWS)
    return too_uneven or q.numel() > MOST_ELEMENTS or documents.keys is not documents


def _dense(*tensors: Tensor) -> list[Tensor]:
    return aligned(*(tensor.contiguous() for tensor in tensors))


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    if window is not None:
        raise ValueError("cuDNN's attention has no windows.")
    if _is_beyond(q, documents):
        return torch_cuda.forward(q, k, v, documents, window)
    out, lse, *_ = torch.ops.aten._cudnn_attention_forward(
        *_dense(q, k, v), None, *_packing(documents), compute_log_sumexp=True, is_causal=True
    )
    return out, lse.T


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    if _is_beyond(q, documents):
        return torch_cuda.backward(grad, q, k, v, out, lse, documents, window)
    seed = torch.empty((), dtype=torch.int64, device=q.device)  # read only with dropout
    return torch.ops.aten._cudnn_attention_backward(
        *_dense(grad, q, k, v, out), heads_first(lse), seed, seed, None, *_packing(documents), 0.0, True
    )
