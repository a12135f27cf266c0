"""Which rank the others wait for, and a warning when it stays slower than its work explains."""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from hdtrain.step.timers import Lap, Phase

log = logging.getLogger(__name__)

SLOW_SHARE = 0.1  # of a step, by which a slow rank is behind
SLOW_SECONDS = 0.03  # less is a host's jitter, or rank 0's reporting
SLOW_STEPS, WINDOW = 8, 10  # a rank stays slow if it is in so many of the last steps
UNEVEN_STAGES = 2  # one pipeline stage's time predicts another's only so well
REMINDER_SECONDS = 3600
MOST_NAMED = 16

_PLACES = ("reading data", "between steps", "in its forward and backward passes", "in its optimizer")


class RankStep(NamedTuple):
    lap: Lap
    pipeline_rank: float
    layers: float
    flops: float  # of its samples in its layers
    parameters: float  # that train in its layers


def _beyond_typical(seconds: Sequence[float]) -> list[float]:
    typical = median_low(seconds)
    return [each - typical for each in seconds]


def _beyond_work(seconds: Sequence[float], work: Sequence[float], ranks: Sequence[RankStep]) -> list[float]:
    """Over the typical rank of the same pipeline stage, and with more slack over those of all other stages.

    More work excuses more time in proportion, and so do more layers: small ones take time to launch, not to compute.
    """
    stages = defaultdict(list)
    for at, rank in enumerate(ranks):
        stages[rank.pipeline_rank].append(at)
    typical = [
        (median_low(seconds[at] for at in members), max(1, median_low(work[at] for at in members)), members)
        for members in stages.values()
    ]
    behind = [0.0] * len(ranks)
    for usual, usual_work, members in typical:
        by_other_stages = (
            took * max(1, usual_work / did, ranks[members[0]].layers / max(1, ranks[others[0]].layers))
            for took, did, others in typical
            if others is not members
        )
        expected = min(usual, UNEVEN_STAGES * max(by_other_stages, default=math.inf))
        for at in members:
            behind[at] = seconds[at] - expected * max(1, work[at] / usual_work)
    return behind


def _delays(ranks: Sequence[RankStep]) -> list[tuple[float, ...]]:
    """For each rank, the seconds that it took too long in each of `_PLACES`."""
    own = [rank.lap.own for rank in ranks]
    passes = [each[Phase.FORWARD] + each[Phase.BACKWARD] for each in own]
    by_place = (
        _beyond_typical([each[Phase.DATA] for each in own]),
        _beyond_typical([each[Phase.BETWEEN_STEPS] for each in own]),
        _beyond_work(passes, [rank.flops for rank in ranks], ranks),
        _beyond_work([each[Phase.OPTIMIZER] for each in own], [rank.parameters for rank in ranks], ranks),
    )
    return [tuple(max(0.0, seconds) for seconds in each) for each in zip(*by_place, strict=True)]


class Stragglers:
    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._recent = deque[dict[int, tuple[float, ...]]](maxlen=WINDOW)  # each step's slow ranks, with their delays
        self._named_at = dict[int, float]()

    def slowest(self, ranks: Sequence[RankStep]) -> int:
        """Call once for each step. The rank that is furthest behind if any is slow, or else the busiest."""
        step = ranks[0].lap.whole(*Phase) - ranks[0].lap.whole(Phase.VALIDATION, Phase.SAVE)
        least = max(SLOW_SECONDS, SLOW_SHARE * step)
        slow = {rank: delays for rank, delays in enumerate(_delays(ranks)) if sum(delays) > least}
        self._recent.append(slow)
        if slow:
            self._warn(list(slow), step)
            return max(slow, key=lambda rank: sum(slow[rank]))
        return max(range(len(ranks)), key=lambda rank: sum(ranks[rank].lap.own))

    def _warn(self, slow: list[int], step: float) -> None:
        now = time.monotonic()
        unnamed = (rank for rank in slow if now - self._named_at.get(rank, -math.inf) > REMINDER_SECONDS)
        history = {rank: [each[rank] for each in self._recent if rank in each] for rank in unnamed}
        usual = {
            rank: sorted(each, key=sum)[len(each) // 2] for rank, each in history.items() if len(each) >= SLOW_STEPS
        }
        if not usual:
            return
        self._named_at |= dict.fromkeys(usual, now)
        worst, *others = sorted(usual, key=lambda rank: -sum(usual[rank]))
        named = [f"rank {rank} on {self._hosts[rank]}" for rank in others[:MOST_NAMED]]
        named += [f"{len(others) - MOST_NAMED} more"] * (len(others) > MOST_NAMED)
        log.warning(
            "Rank %d on %s is slow: in %d of the last %d steps it was about %.2f s behind the others, mostly %s. "
            "A step takes %.2f s.%s",
            *(worst, self._hosts[worst], len(history[worst]), len(self._recent), sum(usual[worst])),
            *(_PLACES[usual[worst].index(max(usual[worst]))], step, f" Also slow: {', '.join(named)}." * bool(named)),
        )
