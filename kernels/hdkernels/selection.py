"""Which backends can run on a device, and in what order to prefer them."""

from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch

from hdkernels import cpp_attention, cudnn, flash2, flash3, flash4, te
from hdkernels.backend import default_backend
from hdkernels.tiled import WIDEST_FLASH_HEAD

# cuDNN's kernel comes after the one that always runs, so it is used only by name. Its faults in torch depend on the
# packing (see cudnn.py), and so a check on other data does not show them.
NAMES = ("flash3", "flash4", "te", "flash2", "torch", "cudnn")


class _Optional(NamedTuple):
    module: ModuleType
    library: str
    oldest: int = 8  # compute capability
    newest: int | None = None


_OPTIONAL = {
    "flash3": _Optional(flash3, "flash-attn 3", newest=9),
    "flash4": _Optional(flash4, "flash-attn 4", oldest=9, newest=12),
    "te": _Optional(te, "Transformer Engine", newest=10),  # on 12.0 its packed backward pass has been wrong
    "cudnn": _Optional(cudnn, "cuDNN's kernel", oldest=9, newest=10),
    "flash2": _Optional(flash2, "flash-attn 2"),
    "cpp": _Optional(cpp_attention, "the C++ kernel"),
}


@cache
def import_failure(name: str) -> str | None:
    try:
        _OPTIONAL[name].module.library()
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        return f"{_OPTIONAL[name].library} cannot be imported ({error})"
    return None


def unsupported_reason(name: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Why backend `name` cannot run, or None if it can."""
    if name == "cpp":
        return import_failure(name) if device.type == "cpu" and dtype.itemsize <= 4 else "it computes in fp32 on a CPU"
    if device.type != "cuda":
        return None if name == "torch" else "it needs a CUDA device"
    major, minor = torch.cuda.get_device_capability(device)
    oldest, newest = (8, None) if name == "torch" else (_OPTIONAL[name].oldest, _OPTIONAL[name].newest)
    if not oldest <= major <= (newest or major):
        needed = f"{oldest}.0 to {newest}.0" if newest else f"{oldest}.0 or more"
        return f"it needs compute capability {needed}, and this GPU has {major}.{minor}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it takes half precision, not {dtype}"
    if head_dim > WIDEST_FLASH_HEAD and name == "torch":
        return None
    if head_dim % 8 or head_dim > WIDEST_FLASH_HEAD:
        return f"it takes head sizes that are multiples of 8 up to {WIDEST_FLASH_HEAD}, not {head_dim}"
    if major > 9 and head_dim > 128 and (name == "cudnn" or (name == "flash4" and head_dim < 256)):
        return f"on this GPU it has no kernel for the head size {head_dim}"
    if name == "te" and major == 9 and (torch.backends.cudnn.version() or 0) < cudnn.OLDEST_CUDNN:
        return "on Hopper it needs cuDNN 9.18 or later, as the backward pass of earlier ones reads uninitialised memory"
    if name == "te" and major < 9 and import_failure("flash2"):
        return "before Hopper it runs packed documents on flash-attn 2, which cannot be imported"
    return None if name == "torch" else import_failure(name)


def _preference(device: torch.device, head_dim: int) -> tuple[str, ...]:
    """All but flash-attn 2 gain by instructions that came with Hopper. cuDNN covers wide heads only in part."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 9:
        return "flash2", "torch", "flash3", "te"
    return NAMES if head_dim <= 128 else ("flash3", "flash4", "flash2", "torch", "te", "cudnn")


def can_run(name: str, *, needs_lse: bool, needs_window: bool) -> bool:
    return not (needs_lse and name == "te") and not (needs_window and name == "cudnn")


def available_backends(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    *,
    needs_lse: bool = False,
    needs_window: bool = True,
    may_compile: bool = False,
) -> dict[str, Any]:
    """The backends that can run, by name, in the order of preference. With `needs_lse` each is a `Backend`."""
    return {
        name: _OPTIONAL[name].module if name in _OPTIONAL else default_backend(device)
        for name in ("cpp",) * may_compile + _preference(device, head_dim)
        if can_run(name, needs_lse=needs_lse, needs_window=needs_window)
        and unsupported_reason(name, device, dtype, head_dim) is None
    }
