"""The order in which Megatron's 1F1B and interleaved schedules run a step, and how long that takes."""

from collections.abc import Sequence
from functools import cache

from hdtrain.partition.flops import TRAINING_PASSES

Task = tuple[bool, int, int]  # whether forward, micro-batch, chunk
_STEADY_ROUNDS = 3  # of pp micro-batches: by then every rank has left its warm-up


@cache  # a plan asks for the same few orders many thousand times
def rank_order(rank: int, pp: int, vpp: int, micro_batches: int) -> list[Task]:
    """Some forward passes to fill the pipeline, then a forward and a backward pass in turn."""
    table = [
        (micro_batch, own)
        for first in range(0, micro_batches, pp)
        for own in range(vpp)
        for micro_batch in range(first, min(first + pp, micro_batches))
    ]
    forward = [(True, micro_batch, own * pp + rank) for micro_batch, own in table]
    backward = [(False, micro_batch, (vpp - 1 - own) * pp + rank) for micro_batch, own in table]
    warmup = min(len(table), pp - rank - 1 if vpp == 1 else 2 * (pp - rank - 1) + (vpp - 1) * pp)
    steady = [task for pair in zip(forward[warmup:], backward, strict=False) for task in pair]
    return forward[:warmup] + steady + backward[len(table) - warmup :]


def most_held(sizes: Sequence[float], rank: int, pp: int, micro_batches: int) -> float:
    """The peak of what a rank holds, where a pass through chunk c holds `sizes[c]` until its backward pass."""
    held = peak = 0.0
    for forward, _, chunk in rank_order(rank, pp, len(sizes) // pp, min(micro_batches, _STEADY_ROUNDS * pp)):
        held += sizes[chunk] if forward else -sizes[chunk]
        peak = max(peak, held)
    return peak


def step_length(costs: Sequence[int], pp: int, micro_batches: int) -> float:
    """From the first forward pass to the last backward pass, in the unit of `costs`: one forward pass of each chunk."""
    simulated = _STEADY_ROUNDS * pp
    if micro_batches <= simulated + pp:
        return _simulate(costs, pp, micro_batches)
    length = _simulate(costs, pp, simulated + pp)
    # No pipeline is faster than its busiest rank, though a short one may hide that rank in its warm-up.
    each_round = max(length - _simulate(costs, pp, simulated), TRAINING_PASSES * pp * max(rank_loads(costs, pp)))
    return length + each_round * (micro_batches - simulated - pp) / pp


def rank_loads(costs: Sequence[int], pp: int) -> list[int]:
    return [sum(costs[rank::pp]) for rank in range(pp)]


def _simulate(costs: Sequence[int], pp: int, micro_batches: int) -> int:
    """Each pass starts as soon as its rank is free and its input exists."""
    waiting = [rank_order(rank, pp, len(costs) // pp, micro_batches)[::-1] for rank in range(pp)]
    clock, last = [0] * pp, len(costs) - 1
    ends: dict[Task, int] = {(True, micro_batch, -1): 0 for micro_batch in range(micro_batches)}
    while any(waiting):
        for rank, tasks in enumerate(waiting):
            while tasks:
                forward, micro_batch, chunk = tasks[-1]
                if forward:
                    needs = True, micro_batch, chunk - 1
                else:
                    needs = chunk == last, micro_batch, min(chunk + 1, last)
                if needs not in ends:
                    break
                cost = costs[chunk] * (1 if forward else TRAINING_PASSES - 1)
                clock[rank] = ends[tasks.pop()] = max(clock[rank], ends[needs]) + cost
    return max(clock)
