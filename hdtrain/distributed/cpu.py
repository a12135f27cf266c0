"""Lets Megatron-core run on a CPU over gloo, so CPU runs use the code that a cluster does.

Megatron's modules get a `torch` of their own, in which CUDA is the CPU. torch itself stays as it is.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import optimizer, parallel_state  # noqa: F401  (DDP imports it only once it is built)
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random

from hdtrain import process
from hdtrain.patching import replaced

_CPU = torch.device("cpu")
_DDP_COLLECTIVES = ("dist_reduce_scatter_func", "dist_all_gather_func")


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Inert:
    """A CUDA stream or event: on the CPU everything has already happened."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait_stream = wait_event = record = wait = synchronize = _nothing

    def record_event(self, *args: Any) -> "_Inert":
        return self


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return factory(*args, **kwargs)

    return create


class _Proxy(ModuleType):
    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(replacements, __getattr__=functools.partial(getattr, module))


_STREAM = _Inert()
_CUDA = _Proxy(
    torch.cuda,
    current_device=lambda: _CPU,
    synchronize=_nothing,
    Stream=_Inert,
    Event=_Inert,
    current_stream=lambda *args: _STREAM,
    default_stream=lambda *args: _STREAM,
    stream=lambda *args: contextlib.nullcontext(),
    is_current_stream_capturing=lambda: False,
)
_FACTORIES = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty", "empty_like")}
_TORCH = _Proxy(torch, cuda=_CUDA, **_FACTORIES)


def _share_groups_of_one() -> None:
    """Each gloo group has a thread that wakes every 10 ms, and a layout has dozens, most with a single member."""
    initialize, new_group = parallel_state.initialize_model_parallel, dist.new_group

    def initialize_with_shared_groups(*args: Any, **kwargs: Any) -> None:
        alone: dict[int, Any] = {}

        def group_of(ranks: list[int] | None = None, **options: Any) -> Any:
            if ranks is None or len(ranks) > 1:
                return new_group(ranks, **options)
            if ranks[0] not in alone:
                alone[ranks[0]] = new_group(ranks, **options)
            return alone[ranks[0]]

        with replaced(dist, "new_group", group_of):
            initialize(*args, **kwargs)

    parallel_state.initialize_model_parallel = initialize_with_shared_groups


def _spare_lone_ranks() -> None:
    """DDP reduces and gathers its buffers in place. Alone that changes nothing, yet gloo copies them several times."""

    def sparing(collective: Callable[..., Any]) -> Callable[..., Any]:
        def run(output: torch.Tensor, tensor: torch.Tensor, *args: Any, group: Any, **kwargs: Any) -> Any:
            if group.size() == 1 and output.data_ptr() == tensor.data_ptr():
                output, tensor = output[:1], tensor[:1]  # the caller still wants a handle
            return collective(output, tensor, *args, group=group, **kwargs)

        return run

    for name in _DDP_COLLECTIVES:
        setattr(param_and_grad_buffer, name, sparing(getattr(param_and_grad_buffer, name)))


def avoid_coalescing() -> None:
    """DDP's calls go to gloo one by one, as a coalesced one can corrupt the heap (seen in torch 2.13 and 2.14).

    A group's two threads store the name of their last call without a lock. Only a coalesced call's name is too long
    for a `std::string` to hold in itself, and both threads may then free it.
    """

    @contextlib.contextmanager
    def one_by_one(group: Any, async_ops: bool) -> Iterator[Any]:
        handles = dist.distributed_c10d._CoalescingManager()

        def keeping_its_handle(collective: Callable[..., Any]) -> Callable[..., None]:
            return lambda *args, **kwargs: handles.append(collective(*args, **kwargs))

        with contextlib.ExitStack() as patches:
            for name in _DDP_COLLECTIVES:
                collective = keeping_its_handle(getattr(param_and_grad_buffer, name))
                patches.enter_context(replaced(param_and_grad_buffer, name, collective))
            yield handles

    param_and_grad_buffer._coalescing_manager = one_by_one


def _keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, and the next one then faults in page by page."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**28)


@functools.cache
def _patch_megatron() -> None:
    _share_groups_of_one()
    _spare_lone_ranks()
    avoid_coalescing()
    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def adapt() -> None:
    """Call again after importing more of Megatron. On CUDA it does nothing."""
    if torch.cuda.is_available():
        return
    _patch_megatron()
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and module and vars(module).get("torch") is torch:
            vars(module)["torch"] = _TORCH
    if process.is_ours:  # there is no way back
        _keep_freed_memory()
