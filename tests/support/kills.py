"""kill -9 at seeded moments of a two-rank chain, which must still end as an undisturbed one does.

python -m tests.support.kills --count 20 --seed 0
"""

import argparse
import os
import random
import signal
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tests.support import sabotage
from tests.support.commands import small_run, write_corpus
from tests.support.processes import Ranks

STEPS = 8
SETTINGS = ("+stage=hd4", f"train.steps={STEPS}", "checkpoint.every=2", "checkpoint.keep=1", "parallel.ep=2")
# Each phase: the method that it is, and the longest wait in seconds between its start and the kill.
PHASES = {
    "write": (sabotage.WRITE, 0.05),
    "growth": ("hdtrain.training.start:Modules.start", 0.05),
    "step": (sabotage.STEP, 0.03),
    "publish": (sabotage.PUBLISH, 0.002),
    "prune": (sabotage.PRUNE, 0.0),
}


@dataclass
class Kill:
    """Called in each rank. Comes `delay` after `rank` first enters `phase` at or past `position`: (streams, step).

    A phase that is over sooner waits for it, so that it lands there however fast the machine is.
    """

    position: tuple[int, int]
    phase: str
    rank: int
    delay: float
    trace: Path

    def __call__(self):
        if int(os.environ["RANK"]) == self.rank:
            self._now, self._trace = (0, 0), os.open(self.trace, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for phase, (method, _) in PHASES.items():
                sabotage.wrap(method, partial(self._around, phase))

    def _around(self, phase, original, owner, *arguments):
        if phase == "step":
            self._now = (owner.config.stage.streams, arguments[0])
        elif phase == "growth":
            self._now = (arguments[0].config.stage.streams, 0)
        os.write(self._trace, f"+{phase}\n".encode())
        timer = threading.Timer(self.delay, sabotage.kill)
        if is_aimed_at := phase == self.phase and self._now >= self.position:
            timer.start()
        result = original(owner, *arguments)
        if is_aimed_at:
            timer.join()
        os.write(self._trace, f"-{phase}\n".encode())
        return result

    def landed_in(self):
        """The phases that had begun and not ended."""
        events = Counter(self.trace.read_text().split())
        return [phase for phase in PHASES if events[f"+{phase}"] > events[f"-{phase}"]]


def plan_kills(count, seed, folder):
    rng, kills = random.Random(seed), []
    for index in range(count):
        phase = list(PHASES)[index % len(PHASES)]
        streams = rng.choice((2, 4) if phase == "growth" else (1, 2, 4))
        # A stage's last save, where it can be; the last stage keeps steps in hand for the kills that follow.
        step = STEPS if index % 2 == 0 and phase != "step" else rng.randint(1, STEPS)
        step = 0 if phase == "growth" else min(step, STEPS - 4) if streams == 4 else step
        rank = 0 if phase in ("publish", "prune") else rng.randrange(2)
        kills.append(Kill((streams, step), phase, rank, rng.uniform(0, PHASES[phase][1]), folder / f"trace{index}"))
    order = ("growth", "step", "write", "publish", "prune")
    return sorted(kills, key=lambda kill: (kill.position, order.index(kill.phase)))


def survive(count, seed, folder, corpus):
    """Returns how many kills landed in each phase."""

    def start(name, *hooks):
        return Ranks(2, small_run(folder / name, corpus, *SETTINGS, *sabotage.EXPERT_BIAS), folder / "log", hooks)

    start("undisturbed").succeed()
    landed = Counter()
    for kill in plan_kills(count, seed, folder):
        ranks = start("killed", kill)
        ranks.processes[kill.rank].join()
        ranks.kill()
        assert ranks.processes[kill.rank].exitcode == -signal.SIGKILL, ranks.err
        assert "damaged" not in ranks.err
        landed.update(kill.landed_in())
        left = sorted(str(path.relative_to(folder / "killed")) for path in folder.glob("killed/hd*/*") if path.is_dir())
        print(f"rank {kill.rank}, aimed at {kill.phase} {kill.position}, in {kill.landed_in()}; left {left[-3:]}")
    start("killed").succeed()
    sabotage.assert_same_run(folder / "killed", folder / "undisturbed")
    return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        phases = survive(options.count, options.seed, Path(scratch), write_corpus(Path(scratch) / "corpus.jsonl"))
    print(f"After {options.count} kills the run equals an undisturbed one to the bit. Kills landed in: {dict(phases)}")
