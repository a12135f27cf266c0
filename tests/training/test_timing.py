import random
import re
import threading
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from hdtrain.step import timers
from hdtrain.step.timers import Lap, Phase
from hdtrain.training.monitoring import progress_bar, stragglers
from hdtrain.training.monitoring.stragglers import RankStep, Stragglers
from tests.support.commands import hdtrain, metrics, small_run
from tests.support.processes import run_module
from tests.support.sabotage import Before, stall
from tests.training.slow_ranks import FOR_GOOD, PAUSE, PLACES, folder_name, slow_rank

PARTS = ("data_time", "forward_time", "backward_time", "optimizer_time")
ON_TWO = ("tp=1", "tp=2", "pp=2", "ep=2")
ON_FOUR = ("tp=2,pp=2", "pp=2,vpp=2,overlap=on", "cp=2,overlap=on", "tp=2,ep=4", "pp=4")


def assert_found(folder, layout, ranks):
    lines = metrics(folder / folder_name(layout) / "hd1")
    for at, place in enumerate(PLACES):
        line = lines[at + 1 + (place == "between")]
        assert line["slowest_rank"] == slow_rank(place, ranks), (layout, place, line)
        assert [part for part in PARTS if line[part] >= PAUSE] == [place] * (place in PARTS), (layout, place, line)
        assert (line["step_time"] >= PAUSE) or place == "between"


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("slow")
    return folder, run_module(2, "tests.training.slow_ranks", folder, corpus, *ON_TWO, FOR_GOOD)


@pytest.mark.long
@pytest.mark.parametrize("layout", ON_TWO)
def test_a_slow_rank_is_found_wherever_it_is_slow(layout, on_two_ranks):
    assert_found(on_two_ranks[0], layout, 2)


@pytest.mark.long
def test_a_rank_that_stays_slow_is_named_once_with_its_host(on_two_ranks):
    (warning,) = re.findall(r"Warning: Rank 1.*", on_two_ranks[1])
    assert "Rank 1 on node-1 is slow" in warning and "in its optimizer" in warning


@pytest.mark.exhaustive
def test_a_slow_rank_is_found_among_four(tmp_path, corpus):
    run_module(4, "tests.training.slow_ranks", tmp_path, corpus, *ON_FOUR)
    for layout in ON_FOUR:
        assert_found(tmp_path, layout, 4)


def test_a_run_says_where_its_time_goes(tmp_path, corpus, monkeypatch):
    Before("hdtrain.training.stage:Stage._save", 1, lambda: stall(seconds=0.3))(monkeypatch.setattr)
    settings = ("+stage=hd2", "train.steps=3", "checkpoint.every=1", "train.valid_every=2", "model.layers=4")
    said = hdtrain("train", *small_run(tmp_path, corpus, *settings)).err
    first, second, _ = lines = metrics(tmp_path / "hd1")
    assert first["save_time"] == 0 and second["save_time"] >= 0.3
    assert "validation_time" not in first and second["validation_time"] > 0
    for line in lines:
        assert min(line[part] for part in PARTS) > 0 and sum(line[part] for part in PARTS) <= line["step_time"]
        assert "slowest_rank" not in line
    cost = f"{first['step_time']:.2f} s/step, {first['memory_gib']:.1f} GiB, 128 of 384 tokens"
    assert re.search(rf"hd1 step 1/3: .*, {cost}, \d+ s left \(\d+ s with later stages\)\n", said)
    assert re.search(r"hd2 step 3/3: .*, 384 of 384 tokens, 0 s left\n", said)
    assert said.count("the last save took") == 2


def test_time_left_follows_the_pace_after_the_first_step(monkeypatch):
    stage = SimpleNamespace(name="hd2")
    config = SimpleNamespace(stage=stage, steps=20_000, step_tokens=10**6, train=SimpleNamespace(log_every=1))
    bar, said, clock = progress_bar.ProgressBar(), [], SimpleNamespace(monotonic=lambda: 0)
    bar.stage = SimpleNamespace(config=config, step=19_000, later_steps=9000)
    monkeypatch.setattr(progress_bar, "time", clock)
    monkeypatch.setattr(bar, "_log", said.append)
    bar.on_stage_start()
    line = dict.fromkeys(("loss", "grad_norm", "lr", "tokens_per_second", "mfu", "memory_gib", "step_time"), 1.0)
    for step, now in ((19_001, 500), (19_100, 500 + 99 * 12)):
        clock.monotonic = lambda now=now: now
        bar.on_step(line | {"step": step, "tokens": step * 10**6})
    assert said[-1].endswith("19.1B of 20.0B tokens, 3 h 0 min left (1 d 9 h with later stages)")


def test_on_a_gpu_only_events_that_the_device_has_passed_are_read(monkeypatch):
    """The device is 300 events behind the host, and takes a second from one to the next."""
    device, numbers, made = SimpleNamespace(recorded=0, passed=0), count(1), []

    class Event:
        def __init__(self, enable_timing):
            made.append(enable_timing)

        def record(self, stream):
            self.number = device.recorded = next(numbers)
            device.passed = max(device.passed, self.number - 300)

        def query(self):
            return self.number <= device.passed

        def elapsed_time(self, end):
            assert self.query() and end.query()
            return 1000 * (end.number - self.number)

    monkeypatch.setattr(timers.world, "device", lambda: torch.device("cuda"))
    monkeypatch.setattr(timers.world, "synchronize", lambda: setattr(device, "passed", device.recorded))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    own = timers.Timers()
    collective = own.as_wait(lambda options: None)
    with own.phase(Phase.FORWARD):
        for _ in range(1000):
            collective(SimpleNamespace(asyncOp=False))
        collective(SimpleNamespace(asyncOp=True))
        (saving := threading.Thread(target=collective, args=[None])).start()
        saving.join()
    lap = own.lap()
    assert (lap.waiting[Phase.FORWARD], lap.own[Phase.FORWARD], lap.whole(*Phase)) == (1000, 1001, 2003)
    assert all(made) and len(made) < 500


def step_of(passes, stages=None, flops=None, layers=None, **others):
    """All ranks wait for the last."""
    laps = [Lap.empty() for _ in passes]
    for name, seconds in {"forward": passes, **others}.items():
        for lap, own in zip(laps, seconds, strict=True):
            lap.own[Phase[name.upper()]], lap.waiting[Phase[name.upper()]] = own, max(seconds) - own
    stages, flops = stages or [0] * len(laps), flops or [1e9] * len(laps)
    return [RankStep(*each, 1e6) for each in zip(laps, stages, layers or [2] * len(laps), flops, strict=True)]


@pytest.fixture
def watch(monkeypatch):
    def run(steps):
        clock, said = SimpleNamespace(), []
        monkeypatch.setattr(stragglers, "time", clock)
        monkeypatch.setattr(stragglers.log, "warning", lambda text, *values: said.append(text % values))
        found, slowest = Stragglers([f"node-{rank // 2}" for rank in range(len(steps[0]))]), []
        for number, step in enumerate(steps):
            clock.monotonic = lambda number=number: 10 * number
            slowest.append(found.slowest(step))
        return slowest, said

    return run


@pytest.mark.parametrize(
    ("step", "slowest"),
    [
        (step_of([1, 1, 3, 3.1], stages=[0, 0, 1, 1], flops=[1e9, 1e9, 3e9, 3e9]), 3),
        (step_of([1.8, 1], stages=[0, 1]), 0),
        (step_of([3, 1], stages=[0, 1], layers=[3, 1]), 0),
        (step_of([1, 1.1], stages=[0, 1], flops=[5e9, 1e9]), 1),
        (step_of([1, 1.5], flops=[1e9, 1.5e9]), 1),
        (step_of([0.01, 0.01], between_steps=[0.02, 0]), 0),
        (step_of([5, 5], between_steps=[0.3, 0]), 0),
        (step_of([1, 1], save=[0, 2], validation=[1, 0]), 1),
    ],
    ids=["unequal stages", "misjudged", "more layers", "a light stage", "longer text", "tiny", "reports", "saves"],
)
def test_a_busier_rank_is_the_slowest_but_raises_no_alarm(step, slowest, watch):
    assert watch(20 * [step]) == (20 * [slowest], [])


def test_noise_raises_no_alarm(watch):
    rng = random.Random(0)
    steps = [step_of([rng.gauss(1, 0.05) + (rng.random() < 0.02) for _ in range(16)]) for _ in range(2000)]
    assert watch(steps)[1] == []


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (step_of([1, 1, 1.3, 1]), "Rank 2 on node-1 .* 0.30 s .* passes. A step takes 1.30 s.$"),
        (step_of([1, 2, 3, 3], stages=[0, 0, 1, 1], flops=[1e9, 1e9, 3e9, 3e9]), "Rank 1 on node-0 .* passes"),
        (step_of([1, 3], stages=[0, 1], flops=[1e9, 3e9], data=[0.5, 0]), "Rank 0 on node-0 .* reading data"),
        (step_of([1, 1, 3.1, 3], stages=[0, 0, 1, 1]), "Rank 2 on node-1 .* Also slow: rank 3 on node-1.$"),
        (step_of([1, 1], between_steps=[0.5, 0]), "Rank 0 on node-0 .* between steps"),
    ],
    ids=["among equals", "in a light stage", "its data", "a whole stage", "a callback"],
)
def test_a_rank_that_stays_slow_is_named_once_an_hour(step, named, watch):
    assert watch(7 * [step])[1] == []
    slowest, said = watch(400 * [step])
    assert len(said) == 2 and re.match(named, said[0]), said
    assert set(slowest) == {int(named.split()[1])}
