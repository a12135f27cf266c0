"""What this device can do, and what this process has used of it."""

import ctypes
import platform
import re
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from hdtrain.distributed import world
from hdtrain.partition.cards import data_sheet_tflops


def seconds(action: Callable[[], object]) -> float:
    world.synchronize()
    started = time.perf_counter()
    action()
    world.synchronize()
    return time.perf_counter() - started


@cache
def matmul_rate(dtype: torch.dtype) -> float:
    """FLOP/s of a large matmul on this rank: the best of a few tries, within about half a second."""
    on_cuda = world.device().type == "cuda"
    size, best, spent = 8192 if on_cuda else 256, 0.0, 0.0
    generator = torch.Generator(world.device())
    for _ in range(8):
        matrix = torch.randn(size, size, dtype=dtype, device=world.device(), generator=generator)
        took = seconds(partial(torch.mm, matrix, matrix))
        best, spent = max(best, 2 * size**3 / took), spent + took
        if spent > 0.3 and not on_cuda:
            break
        if not on_cuda and size < 1024 and took < 0.02:  # a CPU without bf16 units would take minutes at full size
            size *= 2
    return best


class PeakRate(NamedTuple):
    flops_per_second: float
    source: str

    def __str__(self) -> str:
        return f"{self.flops_per_second / 1e12:,.4g} TFLOP/s, {self.source}"


def peak_rate(tflops: float | None, dtype: torch.dtype) -> PeakRate:
    """What this rank's MFU is a share of. `tflops` is train.peak_tflops."""
    if tflops:
        return PeakRate(tflops * 1e12, "from train.peak_tflops")
    if world.device().type == "cuda" and (peak := data_sheet_tflops(device_name())):
        return PeakRate(peak * 1e12, "the data sheet's dense bf16 peak")
    return PeakRate(matmul_rate(dtype), "a measured matmul's rate (train.peak_tflops sets another)")


def peak_memory() -> int:
    """Bytes: allocated on a GPU, resident on a CPU."""
    if world.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return 1024 * int(match[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    if world.device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return
    with suppress(OSError, AttributeError):  # Linux with glibc only
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def free_host_memory() -> float:
    """Within the limit of a container or a Slurm job, which is often far below the machine's."""
    free = [psutil.virtual_memory().available]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        if line.startswith("0::/"):
            group = Path(line.removeprefix("0::/"))
            for level in (group, *group.parents):
                limit = Path("/sys/fs/cgroup") / level / "memory.max"
                if limit.is_file() and (value := limit.read_text().strip()).isdigit():
                    free.append(int(value) - psutil.Process().memory_info().rss)
    return min(free)


def device_name() -> str:
    if world.device().type == "cuda":
        return torch.cuda.get_device_name()
    name = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name}, {torch.get_num_threads()} threads"


def is_out_of_memory(error: RuntimeError) -> bool:
    """Triton, NCCL and cuBLAS allocate beside torch, and have errors of their own."""
    by_a_library = re.search(r"(?i)\b(cuda|nccl).*out of memory|_STATUS_ALLOC_FAILED", str(error), re.DOTALL)
    return isinstance(error, torch.OutOfMemoryError) or by_a_library is not None
