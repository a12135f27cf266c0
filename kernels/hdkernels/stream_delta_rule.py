"""The gated delta rule over packed documents and streams. No state crosses from one to another."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hdkernels.delta_rule import chunked_delta_rule
from hdkernels.documents import Documents

# q, k, v, log_decay and beta as `chunked_delta_rule` takes them, in a batch of one → the output
DeltaBackend = Callable[[list[Tensor], Documents], Tensor]
OLDEST_FLA = (0, 6)
rerun = partial(checkpoint, use_reentrant=False, preserve_rng_state=False, determinism_check="none")


def in_torch(inputs: list[Tensor], documents: Documents) -> Tensor:
    """Run again in the backward pass, as autograd would keep several times what a kernel does."""
    # Contiguous, as a kernel's output is: else the caller would keep a copy, which recomputation cannot free.
    return rerun(chunked_delta_rule, *inputs, documents.positions[None])[0].contiguous()


@cache
def library() -> ModuleType:
    version = import_module("fla").__version__
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_FLA:
        raise ImportError(f"version {version} is installed, but 0.6 or later is needed")
    return import_module("fla.ops.gated_delta_rule")


@lru_cache(maxsize=64)  # it keeps its index of chunks for as long as it is given the same tensors
def _offsets(documents: Documents) -> dict[str, Tensor]:
    return {"cu_seqlens": documents.cu_seqlens.long(), "cu_seqlens_cpu": torch.tensor(documents.offsets)}


def in_fla(inputs: list[Tensor], documents: Documents) -> Tensor:
    return library().chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **_offsets(documents))[0]


@cache
def fla_unsupported_reason(device: torch.device) -> str | None:
    """Why flash-linear-attention cannot run, or None if it can."""
    if device.type != "cuda":
        return "it needs a CUDA device"
    try:
        library()
    except Exception as error:  # a missing Triton fails in its own way
        return f"flash-linear-attention cannot be imported ({error})"
    triton = import_module("triton").__version__
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    if is_hopper and Version("3.4") <= Version(triton) < Version("3.7.1") and not find_spec("tilelang"):
        return f"on Hopper, its backward pass needs tilelang or Triton 3.7.1, and Triton is {triton}"
    return None


def stream_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Documents, backend: DeltaBackend
) -> Tensor:
    """All are [tokens, streams, heads, …], as the result is. Streams become extra heads."""
    return backend([x.flatten(1, 2)[None] for x in (q, k, v, log_decay, beta)], documents).reshape(v.shape)
