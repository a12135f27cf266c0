"""CUDA_DEVICE_MAX_CONNECTIONS, which only counts if it is set before CUDA's driver starts. So nothing here needs torch.

Tensor parallelism issues a collective, and then the matmul that is to hide it. Before Blackwell, only a single work
queue keeps that order. Other layouts gain nothing by it, and in it a message that waits holds up all behind it.
"""

import ctypes
import logging
import os
from functools import cache

VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL = 10
_NOT_INITIALIZED = 3  # from cuda.h

log = logging.getLogger(__name__)
_is_chosen = False


def choose(tensor_parallel: bool) -> None:
    """The first call counts. A user's own value stands."""
    global _is_chosen
    has_peers = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if tensor_parallel and has_peers and not _is_chosen and reorders_launches() and not _has_driver_started():
        os.environ.setdefault(VARIABLE, "1")
    _is_chosen = True


def warn_if_unset() -> None:
    if VARIABLE not in os.environ and reorders_launches():
        log.warning("CUDA started without %s=1, so parallel.tp hides fewer of its messages. Export it.", VARIABLE)


@cache
def reorders_launches() -> bool:
    """Whether this machine has a GPU from before Blackwell. NVML, which NCCL needs too, does not start the driver."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    device, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    if nvml.nvmlInit_v2():
        return False
    if not nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)):
        nvml.nvmlDeviceGetCudaComputeCapability(device, ctypes.byref(major), ctypes.byref(minor))
    nvml.nvmlShutdown()
    return 0 < major.value < _BLACKWELL


def _has_driver_started() -> bool:
    """`torch.cuda.is_available()` starts it, though `torch.cuda.is_initialized()` then still says no."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:  # it is not even loaded
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
