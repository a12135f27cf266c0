"""What the timers and the search for a slow rank cost the host, against a step.

    torchrun --standalone --nproc-per-node 2 benchmarks/timer_cost.py parallel.tp=2    # any overrides

Steps differ by more than that cost. So it counts what a step times, and then times as many empty phases and waits.
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch.distributed as dist

import hdtrain
from hdtrain.distributed import world
from hdtrain.step.timers import Lap, Phase, Timers
from hdtrain.training.monitoring.stragglers import RankStep, Stragglers

SETTINGS = ("+stage=hd2", "train.steps=12", "train.peak_tflops=1", "data.valid_sequences=2")


class Counts(hdtrain.Callback):
    """Of the last step but one, as the last also validates."""

    def __init__(self) -> None:
        self.running, self.of_a_step = Counter[str](), Counter[str]()

    def on_step(self, metrics: dict[str, Any]) -> None:
        if "validation_time" not in metrics:
            self.of_a_step = self.running
        self.running = Counter()

    def counting(self, timed: Callable[..., Any], phase: Callable[..., Any]) -> dict[str, Any]:
        def counted_timed(timers: Timers, method: Callable[..., Any]) -> Callable[..., Any]:
            return timed(timers, lambda *a, **k: (self.running.update(["calls"]), method(*a, **k))[1])

        return {"as_wait": counted_timed, "phase": lambda *a: (self.running.update(["phases"]), phase(*a))[1]}


def median_seconds(action: Callable[[], object]) -> float:
    def once() -> float:
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(30))


def timers_seconds(phases: int, calls: int) -> float:
    """Every call is taken to be timed, though one that only starts a collective is not."""
    timers = Timers()
    wait = timers.as_wait(lambda work: None)

    def step() -> None:
        for _ in range(phases):
            with timers.phase(Phase.FORWARD):
                pass
        for _ in range(calls):
            wait(None)
        timers.lap()

    return median_seconds(step)


def search_seconds(ranks: int) -> float:
    stragglers = Stragglers(ranks * ["host"])
    step = [RankStep(Lap([1.0] * len(Phase), [1.0] * len(Phase)), rank % 4, 8, 1e12, 1e9) for rank in range(ranks)]
    return median_seconds(lambda: stragglers.slowest(step))


def main(overrides: Sequence[str]) -> None:
    world.start()
    counts = Counts()
    with (
        tempfile.TemporaryDirectory() as own,
        mock.patch.multiple(Timers, **counts.counting(Timers.as_wait, Timers.phase)),
    ):
        folder = world.on_first_rank(lambda: own)
        lines = hdtrain.train([*SETTINGS, f"run.dir={folder}", *overrides], callbacks=[counts]).metrics
        world.together(lambda: None)
    if dist.get_rank() == 0:
        step = statistics.median(line["step_time"] for line in lines[1:])
        phases, calls, ranks = counts.of_a_step["phases"], counts.of_a_step["calls"], world.size()
        timers, search = timers_seconds(phases, calls), search_seconds(ranks)
        print(f"A step on {ranks} ranks takes {1e3 * step:.1f} ms, and has {phases} phases and {calls} calls or waits.")
        print(f"Timers {1e3 * timers:.3f} ms, the search {1e3 * search:.3f} ms: {(timers + search) / step:.2%} of it.")
        print(", ".join(f"The search among {many}: {1e3 * search_seconds(many):.2f} ms" for many in (64, 1024)))
    world.stop()


if __name__ == "__main__":
    main(sys.argv[1:])
