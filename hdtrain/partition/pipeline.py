"""Which layers go to which pipeline rank. Chunk c of pp × vpp runs on rank c mod pp."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product

from hdtrain.config.schema import ParallelConfig
from hdtrain.errors import require
from hdtrain.method.plan import Plan
from hdtrain.partition.flops import head_flops, layer_flops
from hdtrain.partition.timeline import rank_loads, step_length

TYPICAL_ROUNDS = 8  # a step of 8 · pp micro-batches judges interleaved splits
REACH = 3  # layers, by which a boundary may move at once
CHUNK_WEIGHT = 0.3  # a rank's load is the sum of its chunks, but chunks of very unequal cost stall their neighbours

_Partial = dict[tuple[int, int], tuple[float, list[int], list[int]]]


def layer_costs(plan: Plan, lengths: Sequence[int]) -> list[int]:
    """Forward FLOPs over documents of these lengths. The last layer carries the head."""
    costs = [layer_flops(plan, layer, lengths) for layer in plan.layers]
    costs[-1] += head_flops(plan, sum(lengths))
    return costs


def split_layers(plan: Plan, parallel: ParallelConfig, seq_len: int) -> list[range]:
    """The layers of each chunk. The balanced split assumes one document that fills the sequence."""
    layers, chunks, split = len(plan.layers), parallel.pp * parallel.vpp, parallel.split
    if split == "balanced":
        counts = balanced_counts(layer_costs(plan, [seq_len]), parallel.pp, parallel.vpp)
    elif split == "even":
        counts = _even(layers, chunks)
    else:
        require(
            isinstance(split, list) and all(type(count) is int and count > 0 for count in split),
            f"parallel.split is {split!r}. Use balanced, even, or a list with the layers of each chunk, all above 0.",
        )
        require(
            len(split) == chunks and sum(split) == layers,
            f"parallel.split has {sum(split)} layers in {len(split)} chunks, but the model has {layers} layers "
            f"and pp × vpp is {chunks}.",
        )
        counts = split
    return [range(*ends) for ends in pairwise([0, *accumulate(counts)])]


def capped_counts(costs: Sequence[int], pp: int, most_layers: int) -> list[int]:
    """The balanced split with few layers on each rank: skipped layers are cheap to run, but no lighter to hold."""
    return _cheapest_chunks([0, *accumulate(costs)], pp, most_layers)


def balanced_counts(costs: Sequence[int], pp: int, vpp: int) -> list[int]:
    """The number of layers in each chunk. Every rank must find the same, so nothing here is random."""
    total = [0, *accumulate(costs)]
    counts = _cheapest_chunks(total, pp * vpp, len(costs))
    if vpp == 1:
        return counts

    def length(counts: list[int]) -> float:
        return step_length(_chunk_costs(total, counts), pp, TYPICAL_ROUNDS * pp)

    def levelled(counts: list[int]) -> list[int]:
        for first in range(0, pp * (vpp - 1), pp):
            counts = min([counts, *_level_two_rounds(total, counts, pp, first)], key=length)
        return counts

    return min(levelled(counts), levelled(_even(len(costs), pp * vpp)), key=length)


def _even(layers: int, chunks: int) -> list[int]:
    return [layers // chunks + (chunk < layers % chunks) for chunk in range(chunks)]


def _chunk_costs(total: Sequence[int], counts: Sequence[int]) -> list[int]:
    return [total[end] - total[start] for start, end in pairwise([0, *accumulate(counts)])]


def _level_two_rounds(total: Sequence[int], counts: list[int], pp: int, first: int) -> Iterator[list[int]]:
    """For each place of their middle, the most level split of the 2·pp chunks from `first` on, found rank by rank.

    All their boundaries move at once, as moving single layers ends in a poor local minimum.
    """
    ends, costs = [0, *accumulate(counts)], _chunk_costs(total, counts)
    loads = rank_loads(costs, pp)

    def near(boundary: int) -> range:
        return range(max(0, ends[boundary] - REACH), min(ends[-1], ends[boundary] + REACH) + 1)

    for middle in near(first + pp):
        # Where a rank's two chunks start → the unevenness of the ranks before it, and their counts in each round.
        best: _Partial = {(ends[first], middle): (0.0, [], [])}
        for rank, chunk in enumerate(range(first, first + pp)):
            others = loads[rank] - costs[chunk] - costs[chunk + pp]
            extended: _Partial = {}
            for ((start, later_start), (score, early, late)), stop, later_stop in product(
                best.items(), near(chunk + 1), near(chunk + pp + 1)
            ):
                if stop > start and later_stop > later_start:
                    one, other = total[stop] - total[start], total[later_stop] - total[later_start]
                    score_here = score + (others + one + other) ** 2 + CHUNK_WEIGHT * (one**2 + other**2)
                    if (stop, later_stop) not in extended or score_here < extended[stop, later_stop][0]:
                        extended[stop, later_stop] = (
                            score_here,
                            [*early, stop - start],
                            [*late, later_stop - later_start],
                        )
            best = extended
        if found := best.get((middle, ends[first + 2 * pp])):
            yield counts[:first] + found[1] + found[2] + counts[first + 2 * pp :]


def _cheapest_chunks(total: Sequence[int], chunks: int, most_layers: int) -> list[int]:
    """The split whose dearest chunk is cheapest, as that one sets the pace; among those, the most even."""

    def best_split(limit: float, power: int | None) -> tuple[float, list[int]]:
        best: dict[int, tuple[float, list[int]]] = {0: (0, [])}  # layers placed → score, counts
        for _ in range(chunks):
            extended: dict[int, tuple[float, list[int]]] = {}
            for start, (score, counts) in best.items():
                for end in range(start + 1, min(len(total), start + most_layers + 1)):
                    cost = total[end] - total[start]
                    if cost > limit:
                        break
                    candidate = max(score, cost) if power is None else score + cost**power
                    if end not in extended or candidate < extended[end][0]:
                        extended[end] = candidate, [*counts, end - start]
            best = extended
        return best[len(total) - 1]

    dearest, _ = best_split(total[-1], None)
    return best_split(dearest, 2)[1]
