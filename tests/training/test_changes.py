import shutil

import pytest
import torch

from tests.support.commands import file_stamps, hdtrain, metrics, refusal, saved_tensors, small_run
from tests.support.sabotage import assert_same_run

SETTINGS = ("+stage=hd2", "train.steps=4", "checkpoint.every=2", "model.layers=2", "model.mirror_layers=0")
INCIDENTAL = (
    *("checkpoint.minutes=5", "failures.most_in_a_row=2", "wandb.group=other", "train.peak_tflops=1"),
    *("train.attention=torch", "train.transformer_engine=off", "train.profile_step=99", "train.log_every=1"),
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("finished")
    hdtrain("train", *small_run(folder, corpus, *SETTINGS))
    return folder


@pytest.fixture
def halfway(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(folder / "hd2/step_0000004")
    return folder


def test_a_new_schedule_beats_the_saved_one(halfway, corpus):
    constant = ("optim.lr=0.002", "optim.final_lr_factor=1", "optim.warmup=0", "train.steps=5")
    said = hdtrain("train", *small_run(halfway, corpus, *SETTINGS, *constant)).err
    assert "now with train.steps 4 → 5; optim.lr None → 0.002" in said
    assert "hd1: skipped, as hd2 has begun; it stays as it was, without train.steps 4 → 5; optim.lr" in said
    assert [line["lr"] for line in metrics(halfway / "hd2")[2:]] == [0.002] * 3


def test_the_new_rate_is_the_one_applied(finished, halfway, corpus):
    hdtrain("train", *small_run(halfway, corpus, *SETTINGS, "optim.lr=0"))
    before, after = (dict(saved_tensors(path)) for path in (finished / "hd2/step_0000002", halfway / "hd2"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("model.hidden=16", "model.hidden 32 → 16"),
        ("hd.positions=physical", "hd.positions scaled → physical"),
        ("train.steps=1", "cannot be cut to 1 steps"),
    ],
)
def test_what_cannot_change_is_refused_by_key(change, expected, halfway, corpus):
    before = file_stamps(halfway)
    assert expected in refusal("train", *small_run(halfway, corpus, *SETTINGS, change))
    assert file_stamps(halfway) == before


def test_incidental_keys_change_no_result_and_reopen_nothing(finished, halfway, corpus):
    run = small_run(halfway, corpus, *SETTINGS)
    assert "now with train.attention auto → torch" in hdtrain("train", *run, *INCIDENTAL).err
    assert_same_run(halfway, finished)
    (halfway / ".lock").unlink()
    before = file_stamps(halfway)
    assert "finished at step 4; it stays as it was" in hdtrain("train", *run, "tensorboard.enabled=true").err
    assert file_stamps(halfway) == before


def test_a_finished_stage_takes_a_new_rate_only_with_a_larger_budget(finished, tmp_path, corpus):
    run = small_run(shutil.copytree(finished, tmp_path / "run"), corpus, *SETTINGS, "optim.lr=0.002")
    assert "would have no effect: optim.lr None → 0.002" in refusal("train", *run)
    assert "hd2 came after it" in refusal("train", *run, "+stage=hd1", "train.steps=5")
    assert "resumes at step 4 of 5" in hdtrain("train", *run, "train.steps=5").err
