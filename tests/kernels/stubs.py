"""flash-attn's compiled kernels, rewritten densely from their documentation, and as unforgiving as they are."""

from dataclasses import dataclass
from itertools import pairwise

import torch


@dataclass
class Kernel:
    cu_q: torch.Tensor
    cu_k: torch.Tensor
    max_q: int
    max_k: int
    scale: float | None
    causal: bool
    left: int
    right: int

    def _scores(self, q, k):
        """[heads, queries, keys]. The masks align with the bottom right corner of each sequence."""
        assert self.cu_q.dtype == self.cu_k.dtype == torch.int32
        assert self.max_q > 1, "the decoding path"
        seen, right = torch.zeros(len(q), len(k), dtype=torch.bool), 0 if self.causal else self.right
        for (q0, q1), (k0, k1) in zip(pairwise(self.cu_q.tolist()), pairwise(self.cu_k.tolist()), strict=True):
            assert q1 - q0 <= self.max_q and k1 - k0 <= self.max_k
            ahead = torch.arange(k1 - k0) - torch.arange(q1 - q0)[:, None] - ((k1 - k0) - (q1 - q0))
            seen[q0:q1, k0:k1] = ((ahead >= -self.left) | (self.left < 0)) & ((ahead <= right) | (right < 0))
        return (torch.einsum("qhd,khd->hqk", q, k) * self._scale(q)).masked_fill(~seen, -torch.inf)

    def _scale(self, q):
        return q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def forward(self, q, k, v):
        dtype, (q, k, v) = q.dtype, _loaded(q, k, v)
        scores = self._scores(q, k)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(dtype), scores.logsumexp(-1).float()

    def backward(self, dout, q, k, v, out, lse, dq, dk, dv):
        """Like the real one it trusts `out` and `lse`, and takes the memory of `lse` as [heads, rows]."""
        assert lse.dtype == torch.float32
        lse = lse.as_strided((q.shape[1], len(q)), (len(q), 1))
        q, k, v, dout, out = _loaded(q, k, v, dout, out)
        weights = (self._scores(q, k) - lse[..., None]).exp()
        dweights = torch.einsum("qhd,khd->hqk", dout, v) - (dout * out).sum(-1).T[..., None]
        dscores = weights * dweights * self._scale(q)
        dq.copy_(torch.einsum("hqk,khd->qhd", dscores, k))
        dk.copy_(torch.einsum("hqk,qhd->khd", dscores, q).unflatten(1, (dk.shape[1], -1)).sum(2))
        dv.copy_(torch.einsum("hqk,qhd->khd", weights, dout).unflatten(1, (dv.shape[1], -1)).sum(2))
        return dq, dk, dv, torch.empty(0)


def _loaded(*tensors):
    """In float32, with a KV head for each Q head."""
    for tensor in tensors:
        assert tensor.dim() == 3 and tensor.dtype in (torch.bfloat16, torch.float16) and tensor.stride(-1) == 1
        assert tensor.data_ptr() % 16 == tensor.stride(0) % 8 == tensor.stride(1) % 8 == 0, "misaligned address"
    return [tensor.float().repeat_interleave(tensors[0].shape[1] // tensor.shape[1], dim=1) for tensor in tensors]


def _all_off(*features):
    assert not any(torch.is_tensor(feature) or feature for feature in features), features


class Flash2Extension:
    """`flash_attn_2_cuda`, whose arguments are positional."""

    @staticmethod
    def varlen_fwd(q, k, v, out, cu_q, cu_k, *rest):
        *unused, max_q, max_k, dropout, scale, zero, causal, left, right, softcap, return_softmax, generator = rest
        _all_off(out, *unused, dropout, zero, softcap, return_softmax, generator)
        out, lse = Kernel(cu_q, cu_k, max_q, max_k, scale, causal, left, right).forward(q, k, v)
        return out, lse, torch.empty(0), torch.empty(2, dtype=torch.int64)

    @staticmethod
    def varlen_bwd(*arguments):
        cu_q, cu_k, alibi, max_q, max_k, dropout, scale, zero, causal, left, right, softcap, _, _, rng = arguments[9:]
        _all_off(alibi, dropout, zero, softcap)
        assert rng.shape == (2,)
        return Kernel(cu_q, cu_k, max_q, max_k, scale, causal, left, right).backward(*arguments[:9])


class Flash3Extension:
    """`torch.ops.flash_attn_3`."""

    @staticmethod
    def fwd(q, k, v, *rest):
        _all_off(*rest[:4], *rest[6:9], *rest[11:20], *rest[24:26])
        return *Kernel(*rest[4:6], *rest[9:11], *rest[20:24]).forward(q, k, v), None, None

    @staticmethod
    def bwd(*arguments):
        cu_q, cu_k, used_q, used_k, max_q, max_k, scale, causal, left, right, softcap, _, _ = arguments[9:]
        _all_off(used_q, used_k, softcap)
        return Kernel(cu_q, cu_k, max_q, max_k, scale, causal, left, right).backward(*arguments[:9])


def torch_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, window_size_left, window_size_right):
    _all_off(dropout, debug)
    kernel = Kernel(cu_q, cu_k, max_q, max_k, None, causal, window_size_left, window_size_right)
    return *kernel.forward(q, k, v), torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def torch_backward(*arguments, window_size_left, window_size_right):
    cu_q, cu_k, max_q, max_k, dropout, causal, rng_state, _ = arguments[6:]
    _all_off(dropout)
    assert rng_state.dtype == torch.uint64
    kernel = Kernel(cu_q, cu_k, max_q, max_k, None, causal, window_size_left, window_size_right)
    return kernel.backward(*arguments[:6], *map(torch.empty_like, arguments[1:4]))[:3]


def _cudnn_kernel(tensors, bias, cu_q, cu_k, max_q, max_k, dropout, causal):
    _all_off(bias, dropout)
    assert all(tensor.is_contiguous() for tensor in tensors) and max_q > 128
    return Kernel(cu_q, cu_k, max_q, max_k, None, causal, -1, -1)


def cudnn_forward(q, k, v, bias, cu_q, cu_k, max_q, max_k, with_lse, dropout=0.0, causal=False):
    assert with_lse
    out, lse = _cudnn_kernel((q, k, v), bias, cu_q, cu_k, max_q, max_k, dropout, causal).forward(q, k, v)
    seed = torch.zeros((), dtype=torch.int64)
    return out, lse, cu_q.clone(), cu_k.clone(), max_q, max_k, seed, seed.clone(), torch.empty(0)


def cudnn_backward(*arguments):
    tensors, (seed, offset, *rest) = arguments[:6], arguments[6:]
    assert seed.dtype == offset.dtype == torch.int64
    return _cudnn_kernel(tensors, *rest).backward(*tensors, *map(torch.empty_like, tensors[1:4]))[:3]


def flash4_forward(q, k, v, return_lse, disable_scheduler_metadata, **settings):
    assert return_lse
    return *_flash4_kernel(**settings).forward(q, k, v), None, None, None


def flash4_backward(q, k, v, out, dout, lse, deterministic, **settings):
    assert lse.shape == (q.shape[1], len(q))
    return _flash4_kernel(**settings).backward(dout, q, k, v, out, lse, *map(torch.empty_like, (q, k, v)))[:3]


def _flash4_kernel(causal, window_size_left=-1, window_size_right=-1, **packing):
    packing = [packing.pop(f"{name}_{side}") for name in ("cu_seqlens", "max_seqlen") for side in "qk"] + [*packing]
    return Kernel(*packing, None, causal, window_size_left, window_size_right)
