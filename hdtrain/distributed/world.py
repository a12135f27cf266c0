"""This process among the others: its device, and the process groups of a layout."""

import os
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import count
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hdtrain import attempt, process
from hdtrain.config.schema import ParallelConfig
from hdtrain.distributed import cpu, flight_recorder, network, nodes, point_to_point
from hdtrain.distributed.scope import megatron_scope
from hdtrain.errors import UserError, require
from hdtrain.fusion import compiler

Item = TypeVar("Item")
Result = TypeVar("Result")

HOST_GROUPS = ("main", "background")
# Those that `start` may set
_VARIABLES = (
    *("GLOO_SOCKET_IFNAME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *(*flight_recorder.SIZE, flight_recorder.ON_TIMEOUT),
)
_host_groups: dict[str, Any] = {}
_stores: dict[tuple[int, int], dist.Store] = {}
_joins = count()
_abandoned: list[dist.ProcessGroup] = []  # of layouts that an error ended


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def start(timeout_minutes: float = 30.0) -> None:
    """Joins torchrun's ranks, or makes a world of one, unless the program has. Does nothing the second time."""
    if dist.is_initialized() and _host_groups:
        return
    timeout = timedelta(minutes=timeout_minutes)
    ranks, local_ranks = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks == local_ranks and os.path.exists("/sys/class/net/lo"):
        # One machine needs no open port, and no host name that resolves.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:  # `submit` has checked the count, so in its jobs a GPU has dropped out
            refusal = UserError(f"Local rank {local_rank} has no GPU: this machine shows {gpus}. Start fewer ranks.")
            raise attempt.blamed(refusal, "error")
        if "LOCAL_RANK" in os.environ:  # else a notebook's choice stands
            torch.cuda.set_device(local_rank)
    elif local_ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1" and hasattr(os, "sched_getaffinity"):
        # torchrun's default of one thread a rank would leave cores idle.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // local_ranks))
    compiler.keep_caches_on_this_node()
    flight_recorder.switch_on()
    # Each gloo group has a socket for every other rank, and rank 0 may also serve the store.
    network.allow_sockets((len(HOST_GROUPS) + 1) * ranks)
    if not dist.is_initialized():
        rank = int(os.environ["RANK"]) if ranks > 1 else 0
        store = _new_store(rank, ranks, timeout)
        if ranks > local_ranks:
            network.choose_interface(store, rank, ranks)
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=ranks)
    for name in HOST_GROUPS:
        _host_groups[name] = dist.new_group(backend="gloo", timeout=timeout)


def _new_store(rank: int, ranks: int, timeout: timedelta) -> dist.Store:
    if ranks == 1:
        return dist.HashStore()
    # It is kept, as a rank that rejoins early could else reach a server that rank 0 is about to close.
    if (rank, ranks) not in _stores:
        _stores[rank, ranks] = next(dist.rendezvous("env://", timeout=timeout))[0]
    # Keys stay in it when the ranks join again, and when torchrun restarts them.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return dist.PrefixStore(f"attempt {restarts}/{next(_joins)}", _stores[rank, ranks])


def stop() -> None:
    if dist.is_initialized():
        _host_groups.clear()
        _abandoned.clear()
        dist.destroy_process_group()


def size() -> int:
    """The number of ranks, also before they have joined."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined(timeout_minutes: float = 30.0, have_all_left: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """`start`, undone at the end of the block. Groups that were there before stay.

    After an error, other ranks may be inside a collective, and leaving would wait for them unless they `have_all_left`.
    """
    if dist.is_initialized() and _host_groups:
        yield
        return
    leave = _destroy_own_groups if dist.is_initialized() else stop
    with ExitStack() as restore:
        restore.enter_context(process.environment_restored(*_VARIABLES))
        restore.callback(setattr, sys, "excepthook", sys.excepthook)  # torch adds the rank to it
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        start(timeout_minutes)
        try:
            yield
        except BaseException:
            if dist.get_world_size() == 1 or have_all_left():
                leave()
            raise
        leave()


def has_layout() -> bool:
    """Megatron holds one for the whole process."""
    return bool(parallel_state.is_initialized())


@contextmanager
def alone() -> Iterator[None]:
    """A layout of one rank, also in one of torchrun's processes."""
    require(
        not dist.is_initialized() or dist.get_world_size() == 1,
        "This runs the model in a process group of its own. Call torch.distributed.destroy_process_group() first.",
    )
    with process.environment_restored("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.update(WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        with joined(), layout(ParallelConfig()):
            yield


def _destroy_own_groups() -> None:
    while _abandoned:
        dist.destroy_process_group(_abandoned.pop())
    while _host_groups:
        dist.destroy_process_group(_host_groups.popitem()[1])


def collectives_begun() -> dict[str, int]:
    """By the name of each group that this rank is in."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}


def host_group() -> dist.ProcessGroup | None:
    """All ranks, for small messages between hosts that need not wait for a device."""
    return _host_groups.get("main")


def background_group() -> dist.ProcessGroup | None:
    """The same ranks for the thread that saves: two threads must not share a group."""
    return _host_groups.get("background")


@contextmanager
def layout(parallel: ParallelConfig) -> Iterator[None]:
    """Megatron's process groups for one layout."""
    start(parallel.timeout_minutes)
    cpu.adapt()
    with megatron_scope(), _parallel_groups(parallel):
        yield


@contextmanager
def _parallel_groups(parallel: ParallelConfig) -> Iterator[None]:
    groups = dist.distributed_c10d._world.pg_map
    outside = set(groups)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.expert_tp,
        distributed_timeout_minutes=parallel.timeout_minutes,
        create_gloo_process_groups=False,  # only Megatron's own checkpoints use them
    )
    timeout = timedelta(minutes=parallel.timeout_minutes)
    own: list[dist.ProcessGroup] = []
    try:
        with nodes.found(host_group(), timeout), point_to_point.gradient_groups(timeout):
            own = [group for group in groups if group not in outside]
            yield
    except BaseException:
        if dist.get_world_size() > 1:  # others may be inside a collective, and destroying its group would wait for them
            _abandoned.extend(own)
            own = []
        raise
    finally:
        parallel_state.destroy_model_parallel()
        # Megatron only forgets most of its groups, and each keeps its threads.
        for group in own:
            if group in groups:
                dist.destroy_process_group(group)


def _outcome(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (UserError, OSError) as error:
        return attempt.blamed(error)


def _results(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, UserError | OSError):
            raise outcome
    return outcomes


def together(action: Callable[[], Result], group: dist.ProcessGroup | None = None) -> list[Result]:
    """Runs `action` on every rank, and returns all results. A user or file error on one is raised on all."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, _outcome(action), group=group or host_group())
    return _results(outcomes)


def on_first_rank(action: Callable[[], Result], group: dist.ProcessGroup | None = None) -> Result:
    """Runs `action` on rank 0 while the others wait for its result. Rank 0 does not wait for them first."""
    outcomes = [_outcome(action) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(outcomes, src=0, group=group or host_group())
    return cast(Result, _results(outcomes)[0])


def shared_out(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`work` on each item, done by one rank for all."""
    if not dist.is_initialized():
        return list(map(work, items))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    of_ranks = together(lambda: list(map(work, items[rank::ranks])))
    return [of_ranks[at % ranks][at // ranks] for at in range(len(items))]
