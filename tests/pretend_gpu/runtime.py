"""`torch.cuda` as an H100 answers it, and NCCL groups that are gloo underneath."""

import inspect
import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.pretend_gpu.memory import GPU, names_the_gpu

MEMORY = 80 * 2**30
PROPERTIES = SimpleNamespace(
    name="pretend H100",
    major=9,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
nccl_groups = set()


def _always(answer):
    return lambda *args, **kwargs: answer


class _StreamOrEvent:
    __init__ = wait_stream = wait_event = record = wait = synchronize = _always(None)

    def record_event(self, event=None):
        return self


class _Event(_StreamOrEvent):
    def __init__(self, enable_timing=False, **options):
        self._is_timed, self._seconds = enable_timing, None

    def record(self, stream=None):
        self._seconds = time.perf_counter() if self._is_timed else None

    query = _always(True)

    def elapsed_time(self, end):
        return 1000 * (end._seconds - self._seconds)


class _Device(nullcontext):
    pass


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = GPU if names_the_gpu(device) else torch.device("cpu")

    @property
    def device(self):
        return self._device


def install():
    stream, cuda = _StreamOrEvent(), torch.cuda
    for name in (
        "_lazy_init",
        "set_device",
        "empty_cache",
        "set_sync_debug_mode",
        "reset_peak_memory_stats",
        "manual_seed",
        "manual_seed_all",
    ):
        setattr(cuda, name, _always(None))
    cuda.is_available = cuda.is_bf16_supported = _always(True)
    cuda.is_current_stream_capturing = _always(False)
    cuda.current_device, cuda.device_count = _always(GPU.index), _always(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    cuda.get_device_properties, cuda.get_device_name = _always(PROPERTIES), _always(PROPERTIES.name)
    cuda.get_device_capability = lambda device=None: (PROPERTIES.major, PROPERTIES.minor)
    cuda.mem_get_info = _always((MEMORY, MEMORY))
    cuda.max_memory_allocated = cuda.memory_allocated = cuda.memory_reserved = _always(1)
    cuda.get_rng_state = cuda.random.get_rng_state = _always(torch.get_rng_state())
    cuda.set_rng_state = cuda.nvtx.range_push = cuda.nvtx.range_pop = torch.Tensor.record_stream = _always(None)
    cuda.Stream, cuda.Event = _StreamOrEvent, _Event
    cuda.current_stream = cuda.default_stream = _always(stream)
    cuda.device = _Device
    cuda.cudart = _always(SimpleNamespace(cudaHostRegister=_always(0), cudaHostUnregister=_always(0)))
    cuda.stream, cuda.synchronize = _always(nullcontext()), _always(None)
    cuda.nccl.version, torch.backends.cudnn.version = _always((2, 0, 0)), _always(92000)
    torch.Generator = _Generator
    _nccl_on_gloo()


def _nccl_on_gloo():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_with_gloo(backend, **options):
        from hdtrain.distributed import cpu

        cpu.avoid_coalescing()
        init_process_group("gloo", **options)
        if backend == "nccl":
            nccl_groups.add(dist.group.WORLD.group_name)

    def new_gloo_group(*args, **kwargs):
        options = inspect.signature(new_group).bind(*args, **kwargs).arguments
        group = new_group(**options | {"backend": "gloo", "pg_options": None})
        if options.get("backend") != "gloo" and isinstance(group, dist.ProcessGroup):
            nccl_groups.add(group.group_name)
        return group

    def device_for_objects(group=None):
        return "cuda" if (group or dist.group.WORLD).group_name in nccl_groups else "cpu"

    dist.init_process_group, dist.new_group = init_with_gloo, new_gloo_group
    dist.distributed_c10d._get_object_coll_device = device_for_objects
