"""The least changes that would make a stage fit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple

from hdtrain.config.schema import Config
from hdtrain.planner.estimate import Estimate, Estimator

LORA_RANK = 16
SHORTEST_LENGTH = 512
MOST_GPUS = 16384  # where the search for a count that fits gives up


class Change(NamedTuple):
    override: str
    effect: str
    applied: Callable[[Config], Config]


RECOMPUTE = Change(
    "train.recompute=auto",
    "recomputes what the plan has no room for",
    lambda config: replace(config, train=replace(config.train, recompute=config.train.recompute or "auto")),
)
RECOMPUTE_ALL = Change(
    "train.recompute=true",
    "runs each layer again in the backward pass",
    lambda config: replace(config, train=replace(config.train, recompute=True)),
)
ONE_SEQUENCE = Change(
    "train.micro_batch=1",
    "runs one sequence at a time",
    lambda config: replace(config, train=replace(config.train, micro_batch=config.train.micro_batch and 1)),
)
OFFLOAD = Change(
    "optim.offload=true",
    "keeps the optimizer's state on the host",
    lambda config: replace(config, optim=replace(config.optim, offload=True)),
)
LORA = Change(
    f"lora.rank={LORA_RANK}",
    "trains only adapters, the embedding tables and the head",
    lambda config: replace(config, lora=replace(config.lora, rank=config.lora.rank or LORA_RANK)),
)


@dataclass(frozen=True)
class Remedy:
    changes: Sequence[Change]
    estimate: Estimate  # its fastest layout


def open_changes(config: Config, changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.applied(config) != config]


def _shorter(config: Config) -> Iterator[Change]:
    def to(length: int) -> Change:
        return Change(
            f"data.seq_len={length}",
            "shortens the context",
            lambda config: replace(config, data=replace(config.data, seq_len=length)),
        )

    powers = reversed(range(SHORTEST_LENGTH.bit_length() - 1, (config.data.seq_len - 1).bit_length()))
    return (to(2**power) for power in powers)


def find_remedies(config: Config, gpus: int, estimator_of: Callable[[Config], Estimator]) -> list[Remedy]:
    """Each set of changes that fits on `gpus` and has none to spare; then the fewest GPUs that need no change."""

    def tried(changes: Sequence[Change], gpus: int = gpus) -> Remedy | None:
        changed = reduce(lambda config, change: change.applied(config), changes, config)
        fitting = estimator_of(changed).fitting(gpus)
        return Remedy(changes, fitting[0]) if fitting else None

    switches, found = open_changes(config, (RECOMPUTE, ONE_SEQUENCE, OFFLOAD, LORA)), list[Remedy]()
    subsets = [each for size in range(len(switches) + 1) for each in combinations(switches, size)]
    for changes in subsets[1:]:
        if not any(set(remedy.changes) <= set(changes) for remedy in found) and (remedy := tried(changes)):
            found.append(remedy)
    enough = [set(remedy.changes) for remedy in found]
    for changes in subsets:
        if not any(each <= set(changes) for each in enough):
            shortened = (tried([*changes, length]) for length in _shorter(config))
            if remedy := next(filter(None, shortened), None):
                found.append(remedy)
                enough.append(set(changes))
    more = (tried((), gpus << doublings) for doublings in range(1, (MOST_GPUS // gpus).bit_length()))
    return found + list(filter(None, [next(filter(None, more), None)]))
