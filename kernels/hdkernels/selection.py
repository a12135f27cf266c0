"""Which backends can run on a device, and in what order to prefer them."""

from functools import cache
from typing import Any

import torch

from hdkernels import flash2, flash3, te
from hdkernels.backend import default_backend

NAMES = ("flash3", "te", "flash2", "torch")

_OPTIONAL = {"flash3": flash3, "te": te, "flash2": flash2}
_LIBRARIES = {"flash3": "flash-attn 3", "te": "Transformer Engine", "flash2": "flash-attn 2"}


@cache
def _import_failure(name: str) -> str | None:
    try:
        _OPTIONAL[name].library()
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        return f"{_LIBRARIES[name]} cannot be imported ({error})"
    return None


def obstacle(name: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why backend `name` cannot run, or None if it can."""
    if device.type != "cuda":
        return None if name == "torch" else "it needs a CUDA device"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8 or (name == "flash3" and major > 9):
        needed = "8.0 to 9.0" if name == "flash3" else "8.0 or more"
        return f"it needs compute capability {needed}, and this GPU has {major}.{minor}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it takes half precision, not {dtype}"
    if head_dim % 8 or head_dim > 256:
        return f"it takes head sizes that are multiples of 8 up to 256, not {head_dim}"
    if name == "te" and major < 9 and _import_failure("flash2"):
        return "before Hopper it runs packed documents on flash-attn 2, which cannot be imported"
    return None if name == "torch" else _import_failure(name)


def _preference(device: torch.device, head_dim: int) -> tuple[str, ...]:
    """flash-attn 3 and cuDNN gain by instructions that came with Hopper. cuDNN covers wide heads only in part."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 9:
        return "flash2", "torch", "flash3", "te"
    return NAMES if head_dim <= 128 else ("flash3", "flash2", "torch", "te")


def available_backends(
    device: torch.device, dtype: torch.dtype, head_dim: int, *, needs_lse: bool = False
) -> dict[str, Any]:
    """The backends that can run, by name, the fastest first. With `needs_lse` each is a `Backend`."""
    return {
        name: _OPTIONAL.get(name) or default_backend(device)
        for name in _preference(device, head_dim)
        if not (needs_lse and name == "te") and obstacle(name, device, dtype, head_dim) is None
    }
