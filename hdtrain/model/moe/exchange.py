"""Dispatch among the ranks of an expert-parallel group.

A row goes once to each rank that has one of its experts, and that rank returns one sum. Where the group spans nodes,
it first goes once to each such node, to a relay that hands it on and adds up what returns. Rows travel in chunks, so
that one is under way while the experts work on another. Their choices and weights go ahead, and are sorted for all
chunks at once. The host reads back one table of counts, which gives the size of every message and matmul.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, product

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hdkernels.grouped import Groups
from hdtrain.distributed import nodes, world
from hdtrain.model.moe.message import Message
from hdtrain.model.moe.slots import Slots, Sorting
from hdtrain.model.recompute import with_recipe
from hdtrain.partition.dispatch import MOST_CHUNKS
from hdtrain.spec.recompute import Recompute

RunExperts = Callable[[Tensor, Tensor, Groups], Tensor]  # sorted rows and their weights → the experts' outputs

NO_EXPERT = -1  # the choice of a message's padding
NOWHERE = 2**30  # the target of a choice that needs no copy


def _shift(parts: Sequence[Tensor], offsets: Sequence[int]) -> None:
    torch._foreach_add_(list(parts), list(offsets))


class _Targets:
    """Where a row goes next for each expert: to one of `count` ranks or local experts. A negative one is none."""

    def __init__(self, of_expert: Sequence[int], count: int) -> None:
        table = [target if 0 <= target < count else NOWHERE for target in (*of_expert, NO_EXPERT)]
        self._of_expert = torch.tensor(table, dtype=torch.int32, device=world.device())
        self._every = torch.arange(MOST_CHUNKS * count, dtype=torch.int32, device=world.device())
        self._count, self._may_repeat = count, len(table) - table.count(NOWHERE) > len(set(table) - {NOWHERE})

    def sort(self, choices: Tensor, chunk_rows: list[int]) -> Sorting:
        """By chunk, then by target."""
        targets, every = self._of_expert[choices], self._every[: len(chunk_rows) * self._count]
        if self._may_repeat:
            targets.masked_fill_((targets[:, :, None] == targets[:, None]).tril_(-1).any(2), NOWHERE)
        _shift(targets.split(chunk_rows), range(0, len(every), self._count))
        return Sorting(targets, every)


def _by_chunk(sorting: Sorting, chunk_rows: list[int], chunk_slots: list[int], fuse: bool) -> list[Slots]:
    """It uses up `sorting.slots_of_row`."""
    rows, slots = sorting.row_of_slot(sum(chunk_slots)).split(chunk_slots), sorting.slots_of_row.split(chunk_rows)
    starts = [*accumulate(chunk_rows[:-1], initial=0), *accumulate(chunk_slots[:-1], initial=0)]
    _shift([*rows, *slots], [-start for start in starts])
    torch._foreach_clamp_max_([*rows, *slots], [size - 1 for size in chunk_rows + chunk_slots])
    return [Slots(*indices, fuse, has_gaps=True) for indices in zip(rows, slots, strict=True)]


@dataclass
class _Hop:
    """One all-to-all of each chunk, out and back. `sent` and `received` are [chunks, ranks of `group`]."""

    group: dist.ProcessGroup
    sent: list[list[int]]
    received: list[list[int]]

    def send_routing(self, routing: Tensor, sorting: Sorting, chunk_rows: list[int], fuse: bool) -> list[Message]:
        """Call first. `routing` has a line for each row of all chunks."""
        sizes = list(map(sum, self.sent))
        rows, last = sorting.row_of_slot(sum(sizes)), len(routing) - 1
        copies = Slots(rows.clamp(max=last), sorting.slots_of_row.clamp(max=len(rows) - 1), fuse=False).fill(routing)
        parts = copies.masked_fill((rows > last)[:, None], NO_EXPERT).split(sizes)
        self._slots = _by_chunk(sorting, chunk_rows, sizes, fuse)
        return [Message(part, self.group, *each) for part, *each in zip(parts, self.sent, self.received, strict=True)]

    def send(self, chunk: int, rows: Tensor) -> Message:
        return Message(self._slots[chunk].fill(rows), self.group, self.sent[chunk], self.received[chunk])

    def send_back(self, chunk: int, sums: Tensor) -> Message:
        return Message(sums, self.group, self.received[chunk], self.sent[chunk])

    def returned(self, chunk: int, message: Message) -> Tensor:
        return self._slots[chunk].sum_by_row(message.wait())


class Exchange:
    def __init__(self, group: dist.ProcessGroup, experts: int, fuse: bool) -> None:
        self._group, self._nodes, self._experts, self._fuse = group, nodes.of_experts(), experts, fuse
        rank, ranks = group.rank(), group.size()
        share = experts // ranks
        self._local = slice(rank * share, (rank + 1) * share)
        self._to_experts = _Targets(range(-self._local.start, experts - self._local.start), share)
        if self._nodes is None:
            self._first = _Targets(np.arange(ranks).repeat(share).tolist(), ranks)
            return
        relay = self._nodes.relay
        self._first = _Targets(np.repeat([relay(rank, owner) for owner in range(ranks)], share).tolist(), ranks)
        self._neighbours = own = next(node for node in self._nodes.members if rank in node)
        positions = [own.index(owner) if owner in own else -1 for owner in range(ranks)]
        self._second = _Targets(np.repeat(positions, share).tolist(), len(own))
        # [source, neighbour]: whether the one's rows enter this node at the other
        self._enters = np.equal.outer([relay(source, rank) for source in range(ranks)], own).astype(np.int64)

    def start(
        self, rows: Tensor, weights: Tensor, choices: Tensor, chunks: int, run_experts: RunExperts
    ) -> Callable[[], Tensor]:
        """Sends the rows off. The result does the rest, and returns each row's sum."""
        size = -(-len(rows) // chunks)
        chunk_rows = [min(size, len(rows) - start) for start in range(0, len(rows), size)]
        sorting, routing = self._first.sort(choices, chunk_rows), torch.cat([weights, choices], dim=1)
        counts = self._counts(choices, sorting, chunk_rows)
        if (counts.any(2).sum(1) != len(chunk_rows)).any():  # ranks with other numbers of rows; all of them see it
            return self.start(rows, weights, choices, 1, run_experts)
        hops, expert_rows = self._sizes(counts[:, : len(chunk_rows)])

        top_k, first = choices.shape[1], hops[0]

        def sent_off() -> list[Message]:
            return [first.send(chunk, part) for chunk, part in enumerate(rows.split(size))]

        ahead = first.send_routing(routing, sorting, chunk_rows, self._fuse)
        messages, again = sent_off(), list[Message]()
        for hop, following in zip(hops, [*hops[1:], None], strict=True):
            routing, chunk_rows = torch.cat([each.wait() for each in ahead]), list(map(sum, hop.received))
            choices = routing.detach()[:, top_k:].long()
            if following:
                ahead = following.send_routing(routing, self._second.sort(choices, chunk_rows), chunk_rows, self._fuse)

        def sent_again(chunk: int) -> Tensor:
            """Recomputation asks for the chunks in their order. The later ones travel while it works on the first."""
            if chunk == 0:
                again.extend(sent_off())
            return reduce(lambda part, hop: hop.send(chunk, part).wait(), hops[1:], again.pop(0).wait())

        compute = self._on_this_rank(routing[:, :top_k], choices, chunk_rows, expert_rows, run_experts, sent_again)
        return lambda: _pipelined(messages, hops, compute)

    def _counts(self, choices: Tensor, first: Sorting, chunk_rows: list[int]) -> np.ndarray:
        """[source, MOST_CHUNKS, ·]: the first hop's rows for each rank; those that need each rank; and each expert."""
        chunks, ranks = len(chunk_rows), self._group.size()
        chosen = torch.zeros(chunks * chunk_rows[0], self._experts, dtype=torch.bool, device=choices.device)
        chosen.scatter_(1, choices, True)
        needed = torch.cat([chosen.view(len(chosen), ranks, -1).any(2), chosen], dim=1)
        sent, needs = F.pad(first.ends, (1, 0)).diff(), needed.unflatten(0, (chunks, -1)).sum(1, dtype=torch.int32)
        own = F.pad(torch.cat([sent.view(chunks, ranks), needs], dim=1), (0, 0, 0, MOST_CHUNKS - chunks))
        counts = own.new_empty(ranks * MOST_CHUNKS, own.shape[1])
        dist.all_gather_into_tensor(counts, own, self._group)
        return counts.cpu().numpy().reshape(ranks, MOST_CHUNKS, -1)

    def _sizes(self, counts: np.ndarray) -> tuple[list[_Hop], list[list[int]]]:
        """The hops, and each chunk's rows for each local expert. All include their padding."""
        rank, ranks = self._group.rank(), self._group.size()
        sent, for_rank, for_expert = np.split(counts, [ranks, 2 * ranks], axis=2)
        hops = [_Hop(self._group, sent[rank].tolist(), sent[:, :, rank].T.tolist())]
        if self._nodes is not None:
            within = np.einsum("sr,sct->rct", self._enters, for_rank[:, :, self._neighbours]) + 1
            position = self._neighbours.index(rank)
            hops.append(_Hop(self._nodes.group, within[position].tolist(), within[:, :, position].T.tolist()))
        return hops, (for_expert[:, :, self._local].sum(0) + 1).tolist()

    def _on_this_rank(
        self,
        weights: Tensor,
        choices: Tensor,
        chunk_rows: list[int],
        sizes: list[list[int]],
        run_experts: RunExperts,
        sent_again: Callable[[int], Tensor],
    ) -> Callable[[int, Tensor], Tensor]:
        """What takes a chunk of the rows that have arrived to the sums of this rank's experts."""
        sorting, chunk_slots = self._to_experts.sort(choices, chunk_rows), list(map(sum, sizes))
        of_slots = sorting.weights_of_slots(weights, sum(chunk_slots)).split(chunk_slots)
        slots, ends = _by_chunk(sorting, chunk_rows, chunk_slots, self._fuse), sorting.ends.chunk(len(sizes))
        _shift(ends, [-start for start in accumulate(chunk_slots[:-1], initial=0)])

        def compute(chunk: int, rows: Tensor) -> Tensor:
            groups = Groups(ends[chunk], sizes[chunk], is_first=chunk == 0)
            fill = slots[chunk].fill
            copies = with_recipe(Recompute.DISPATCH, fill(rows), lambda: fill(sent_again(chunk)))
            return slots[chunk].sum_by_row(run_experts(copies, of_slots[chunk], groups))

        return compute


def _pipelined(messages: list[Message], hops: list[_Hop], compute: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Each stage waits for a chunk's message and sends its next, one chunk behind the stage before it."""
    first, last = hops[0], hops[-1]
    stages = [lambda chunk, message: last.send_back(chunk, compute(chunk, message.wait()))]
    if last is not first:
        stages.insert(0, lambda chunk, message: last.send(chunk, message.wait()))
        stages.append(lambda chunk, message: first.send_back(chunk, last.returned(chunk, message)))
    for stage, chunk in sorted(product(range(len(stages)), range(len(messages))), key=sum):
        messages[chunk] = stages[stage](chunk, messages[chunk])
    return torch.cat([first.returned(chunk, message) for chunk, message in enumerate(messages)])
