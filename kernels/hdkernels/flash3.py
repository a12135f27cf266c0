"""flash-attn 3. It has no releases, and the arguments of its low-level functions differ from commit to commit."""

import inspect
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hdkernels.documents import Documents
from hdkernels.varlen import aligned, heads_first, packing, window_sides


@cache
def library() -> ModuleType:
    try:
        return import_module("flash_attn_interface")
    except ModuleNotFoundError:
        return import_module("flash_attn_3.flash_attn_interface")  # where Transformer Engine has it installed


@cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    # Later commits wrap the functions as torch operators.
    return inspect.signature(getattr(function, "_init_fn", function)).parameters


def _call(function: Any, documents: Documents, window: int | None, **arguments: Any) -> Any:
    """Calls by name, in this commit's spelling. The inputs of features that we do not use are None."""
    parameters = _parameters(function)
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    arguments |= zip(names, packing(documents), strict=True)
    arguments["softmax_scale"] = arguments["q"].shape[-1] ** -0.5
    arguments["is_causal" if "is_causal" in parameters else "causal"] = True
    if "window_size" in parameters:
        arguments["window_size"] = window_sides(window)
    else:
        arguments["window_size_left"], arguments["window_size_right"] = window_sides(window)
    unused = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return function(**unused | arguments)


def forward(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None) -> tuple[Tensor, Tensor]:
    q, k, v = aligned(q, k, v)
    out, lse, *_ = _call(library()._flash_attn_forward, documents, window, q=q, k=k, v=v)
    return out, lse.T


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, documents: Documents, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    _call(
        library()._flash_attn_backward,
        documents,
        window,
        **dict(zip(("dout", "q", "k", "v", "out"), aligned(grad, q, k, v, out), strict=True)),
        softmax_lse=heads_first(lse),
        dq=dq,
        dk=dk,
        dv=dv,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    return dq, dk, dv
