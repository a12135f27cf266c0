"""Which layers go to which pipeline rank. Chunk c of pp × vpp runs on rank c mod pp."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from hdtrain.config.schema import ParallelConfig
from hdtrain.errors import require
from hdtrain.method.flops import head_flops, layer_flops
from hdtrain.method.plan import Plan


def layer_costs(plan: Plan, seq_len: int) -> list[int]:
    """Forward FLOPs for one document that fills the sequence. The last layer carries the head."""
    costs = [layer_flops(plan, layer, [seq_len]) for layer in plan.layers]
    costs[-1] += head_flops(plan, seq_len)
    return costs


def split_layers(plan: Plan, parallel: ParallelConfig, seq_len: int) -> list[range]:
    layers, chunks, split = len(plan.layers), parallel.pp * parallel.vpp, parallel.split
    if split == "balanced":
        counts = _balanced(layer_costs(plan, seq_len), chunks)
    elif split == "even":
        counts = [layers // chunks + (chunk < layers % chunks) for chunk in range(chunks)]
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


def _balanced(costs: Sequence[int], chunks: int) -> list[int]:
    """The split whose dearest chunk is cheapest, as that one sets the pace; among those, the most even."""
    total = [0, *accumulate(costs)]

    def best_split(limit: float, power: int | None) -> tuple[float, list[int]]:
        best: dict[int, tuple[float, list[int]]] = {0: (0, [])}  # layers placed → score, counts
        for _ in range(chunks):
            extended: dict[int, tuple[float, list[int]]] = {}
            for start, (score, counts) in best.items():
                for end in range(start + 1, len(total)):
                    cost = total[end] - total[start]
                    if cost > limit:
                        break
                    candidate = max(score, cost) if power is None else score + cost**power
                    if end not in extended or candidate < extended[end][0]:
                        extended[end] = candidate, [*counts, end - start]
            best = extended
        return best[len(costs)]

    dearest, _ = best_split(total[-1], None)
    return best_split(dearest, 2)[1]
