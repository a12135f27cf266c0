"""Our own CPU kernel, compiled on first use. torch's makes many small calls to BLAS, slow for narrow heads."""

import ctypes
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hdkernels.documents import Documents

WIDEST_VECTOR = 16  # floats; heads are padded to whole vectors
_TENSORS = ("q", "k", "v", "grad", "delta", "out", "lse", "dq", "dk", "dv", "offsets", "key_offsets")
_SIZES = ("documents", "key_rows", "heads", "kv_heads", "size", "window", "threads")


class _Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_int64) for name in _SIZES),
        ("scale", ctypes.c_double),
    )


@cache
def library() -> ctypes.CDLL:
    """Inductor knows this machine's compiler, vector flags and OpenMP, and locks its cache against other ranks."""
    from torch._inductor.codecache import CppCodeCache

    source = Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8")
    compiled = CppCodeCache.load(source, device_type="cpu", extra_flags=("-ffp-contract=fast",))
    assert isinstance(compiled, ctypes.CDLL)
    return compiled


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % WIDEST_VECTOR
    return (F.pad(tensor, (0, missing)) if missing else tensor).float().contiguous()


def _run(name: str, documents: Documents, window: int | None, head_dim: int, **tensors: Tensor) -> None:
    _, heads, size = tensors["q"].shape
    tensors |= {"offsets": documents.cu_seqlens, "key_offsets": documents.keys.cu_seqlens}
    call = _Call(
        **{key: tensor.data_ptr() for key, tensor in tensors.items()},
        documents=len(documents.lengths),
        key_rows=documents.keys.total,
        heads=heads,
        kv_heads=len(tensors["k"]),
        size=size,
        window=window or documents.keys.total,
        threads=torch.get_num_threads(),
        scale=head_dim**-0.5,
    )
    getattr(library(), name)(ctypes.byref(call))


def _inputs(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> dict[str, Tensor]:
    # The kernel trusts these, and would read past the end of a tensor.
    if (len(q), len(k)) != (documents.total, documents.keys.total) or k.shape != v.shape or q.shape[2] != k.shape[2]:
        raise ValueError(f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit the documents.")
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} Q heads cannot share {k.shape[1]} KV heads.")
    return {"q": _padded(q), "k": _padded(k.transpose(0, 1)), "v": _padded(v.transpose(0, 1))}


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    inputs, head_dim = _inputs(q, k, v, documents), q.shape[2]
    out, lse = torch.empty_like(inputs["q"]), q.new_empty(q.shape[:2], dtype=torch.float32)
    _run("forward", documents, window, head_dim, **inputs, out=out, lse=lse)
    return out[..., :head_dim].to(q.dtype), lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, head_dim = _inputs(q, k, v, documents), q.shape[2]
    inputs |= {"grad": _padded(grad), "delta": (grad.float() * out).sum(-1).contiguous(), "lse": lse.contiguous()}
    dq = torch.empty_like(inputs["q"])
    dk, dv = of_heads = dq.new_zeros(2, k.shape[1], q.shape[1] // k.shape[1], len(k), dq.shape[2])
    _run("backward", documents, window, head_dim, **inputs, dq=dq, dk=dk, dv=dv)
    dk, dv = of_heads.sum(2).transpose(1, 2)
    return dq[..., :head_dim].to(q.dtype), dk[..., :head_dim].to(k.dtype), dv[..., :head_dim].to(v.dtype)
