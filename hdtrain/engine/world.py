"""This process among the others: its device, and the process groups of a layout."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from hdtrain.config.schema import ParallelConfig
from hdtrain.engine import compiler, network
from hdtrain.errors import UserError, require

Item = TypeVar("Item")
Result = TypeVar("Result")

HOST_GROUPS = ("main", "background")
_host_groups: dict[str, Any] = {}


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def start(timeout_minutes: float = 30.0) -> None:
    """Joins torchrun's ranks, or makes a world of one. Does nothing the second time."""
    if dist.is_initialized():
        return
    ranks, local_ranks = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if ranks == local_ranks and os.path.exists("/sys/class/net/lo"):
        # One machine needs no open port, and no host name that resolves.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if torch.cuda.is_available():
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        require(local_rank < gpus, f"Local rank {local_rank} has no GPU: this machine shows {gpus}. Start fewer ranks.")
        torch.cuda.set_device(local_rank)
    elif local_ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1" and hasattr(os, "sched_getaffinity"):
        # torchrun's default of one thread a rank would leave cores idle.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // local_ranks))
    backend, timeout = "nccl" if torch.cuda.is_available() else "gloo", timedelta(minutes=timeout_minutes)
    compiler.keep_caches_on_this_node()
    # Each gloo group has a socket for every other rank, and rank 0 may also serve the store.
    network.allow_sockets((len(HOST_GROUPS) + 1) * ranks)
    store: dist.Store = dist.HashStore()
    rank = 0
    if ranks > 1:
        store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
        # torchrun keeps its store when it restarts the ranks.
        store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if ranks > local_ranks:
        network.choose_interface(store, rank, ranks)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=ranks)
    for name in HOST_GROUPS:
        _host_groups[name] = dist.new_group(backend="gloo", timeout=timeout)


def stop() -> None:
    if dist.is_initialized():
        _host_groups.clear()
        dist.destroy_process_group()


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
    own = [group for group in groups if group not in outside]
    try:
        yield
    except BaseException:
        own = []  # other ranks may be inside a collective, and destroying its group would wait for them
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
        return error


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
