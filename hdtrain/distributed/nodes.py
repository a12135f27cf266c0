"""Which ranks of an expert-parallel group share a node."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from megatron.core import parallel_state


@dataclass(frozen=True)
class Nodes:
    members: list[list[int]]  # of each node, as ranks within the expert-parallel group
    group: dist.ProcessGroup  # the members of this rank's node

    def relay(self, source: int, target: int) -> int:
        """The rank of `target`'s node that takes what `source` sends there. Like positions share a network switch."""
        position = next(node.index(source) for node in self.members if source in node)
        return next(node[position % len(node)] for node in self.members if target in node)


_of_layout: list[Nodes] = []


def of_experts() -> Nodes | None:
    """None if this rank's expert-parallel group lies in one node, or has no two ranks in any."""
    return _of_layout[0] if _of_layout else None


def _node_name() -> str:
    """Every launcher's hosts have names. torchrun also numbers its nodes, which tells like-named containers apart."""
    return f"{socket.gethostname()} {os.environ.get('GROUP_RANK')}"


@contextmanager
def found(host_group: dist.ProcessGroup | None, timeout: timedelta) -> Iterator[None]:
    """For all ranks at once, when Megatron has its groups. The caller destroys the new ones."""
    own = tuple(dist.get_process_group_ranks(parallel_state.get_expert_model_parallel_group()))
    told = [(own, _node_name())] * dist.get_world_size()
    if len(own) > 1:
        dist.all_gather_object(told, told[0], group=host_group)
    try:
        for ranks in sorted({ranks for ranks, _ in told}):
            names = [told[rank][1] for rank in ranks]
            members = [[at for at, name in enumerate(names) if name == node] for node in dict.fromkeys(names)]
            for node in members if 1 < len(members) < len(ranks) else ():
                neighbours = [ranks[at] for at in node]
                group = dist.new_group(neighbours, timeout=timeout)
                if dist.get_rank() in neighbours:
                    _of_layout.append(Nodes(members, group))
        yield
    finally:
        _of_layout.clear()
