import errno
from dataclasses import replace

import pytest

from hdtrain.checkpoint.manifest import Manifest, Progress, checkpoint_step, checkpoints
from hdtrain.checkpoint.retention import kept_steps
from hdtrain.config.durability import CheckpointConfig
from hdtrain.config.schema import Config, TrainConfig
from tests.support.commands import hdtrain, small_run


def pruned_run(steps, minutes_per_step=30, **keys):
    """What is kept after each step, of a stage that saves at all of them."""
    config, saved = Config(train=TrainConfig(steps=steps), checkpoint=CheckpointConfig(**keys)), {}
    for step in range(1, steps + 1):
        saved[step] = Manifest(config, "fp32", Progress(step, seconds=60.0 * minutes_per_step * step))
        saved = {step: saved[step] for step in sorted(kept_steps(saved, config.checkpoint))}
        yield step, list(saved)


@pytest.mark.parametrize("minutes", [7, 30, 310])
@pytest.mark.parametrize("keys", [{}, {"milestone_every": 37}, {"keep": 1, "keep_hours": 12}])
def test_one_is_always_a_night_old_and_few_are_kept(minutes, keys):
    for step, kept in pruned_run(400, minutes, **keys):
        ages = [(step - each) * minutes / 60 for each in kept]
        if step * minutes > 13 * 60 + 2 * minutes:
            assert any(12 <= age <= 24 + minutes / 30 for age in ages), (step, kept)
        assert step in kept and len([each for each in kept if each % 37]) <= keys.get("keep", 2) + 2 - (step == 400)


@pytest.mark.parametrize(
    ("minutes", "keys", "newest"),
    [(0.5, {}, 2), (30, {"keep": 3}, 3), (30, {"keep": 2}, 2), (30, {"keep_hours": 0}, 2)],
)
def test_a_short_run_or_a_stated_count_keeps_only_the_newest(minutes, keys, newest):
    for step, kept in pruned_run(100, minutes, **keys):
        assert kept == list(range(1, step + 1))[-newest:]


def test_a_damaged_one_is_not_the_old_one():
    saved = Manifest(Config(train=TrainConfig(steps=99)), "fp32", Progress())
    saved = {step: replace(saved, progress=Progress(step, seconds=3600.0 * step)) for step in (2, 3, 15, 16, 17)}
    assert kept_steps(saved, CheckpointConfig()) == {3, 15, 16, 17}
    assert kept_steps(saved | {3: None}, CheckpointConfig()) == {2, 15, 16, 17}


def test_pruning_spares_one_that_the_file_system_fails_to_read(tmp_path, corpus, monkeypatch):
    def read(folder, real=Manifest.read):
        if folder.name == "step_0000001":
            raise OSError(errno.EIO, "Input/output error")
        return real(folder)

    monkeypatch.setattr(Manifest, "read", read)
    hdtrain("train", *small_run(tmp_path, corpus, "+stage=hd1", "train.steps=5", "checkpoint.every=1"))
    assert list(map(checkpoint_step, checkpoints(tmp_path / "hd1"))) == [1, 4, 5]
