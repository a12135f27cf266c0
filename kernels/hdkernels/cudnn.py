"""cuDNN's attention over packed documents, as torch ships it. It has no windows."""

from functools import lru_cache
from types import ModuleType

import torch
from torch import Tensor

from hdkernels import torch_cuda
from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first

OLDEST_TORCH, OLDEST_CUDNN = (2, 11), 91800  # the cuDNN from which torch itself trusts this kernel
SHORTEST_BOUND = 256  # torch keeps lengths up to 128 away from it
MOST_ELEMENTS = 2**31 - 1  # its offsets have 32 bits


def library() -> ModuleType:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise ImportError(f"torch {torch.__version__} is installed, but 2.11 or later is needed")
    if (torch.backends.cudnn.version() or 0) < OLDEST_CUDNN:
        raise ImportError(f"torch has cuDNN {torch.backends.cudnn.version()}, but {OLDEST_CUDNN} or later is needed")
    return torch.backends.cudnn


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@lru_cache(maxsize=64)  # all layers of the micro-batches in flight share it
def _packing(documents: Documents) -> tuple[Tensor, Tensor, int, int]:
    """cuDNN builds a new plan for each count of documents and bound on their lengths, so both are rounded up."""
    empty_documents = _power_of_two(len(documents.lengths)) - len(documents.lengths)
    cu_seqlens = torch.nn.functional.pad(documents.cu_seqlens, (0, empty_documents), value=documents.total)
    bound = max(_power_of_two(documents.longest), SHORTEST_BOUND)
    return cu_seqlens, cu_seqlens, bound, bound


def _is_beyond(q: Tensor, documents: Documents) -> bool:
    """Its causal mask begins at the first key, so it cannot have more keys than queries."""
    return q.numel() > MOST_ELEMENTS or documents.keys is not documents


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
