"""The check at the start, against the most that real runs have on disk."""

import json
import shutil

import pytest

from tests.support.commands import hdtrain, refusal, small_run
from tests.support.sabotage import PUBLISH, STEP, Before, crash, wrap

CHAIN = ("+stage=hd2", "train.steps=4", "checkpoint.every=1", "checkpoint.milestones=[1]", "data.valid_sequences=0")
# Wide, so that tensors are nearly all of a checkpoint.
MODEL = ("model=tiny-dense", "model.layers=1", "model.mirror_layers=0", "model.hidden=256", "model.ffn_hidden=1024")


def used(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.glob("hd*/*/*.distcp")}.values())


def with_free(free, monkeypatch, total=2**40):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (total, total - free, free))


@pytest.mark.parametrize("keys", [(), pytest.param(("optim.frozen=[backbone]",), marks=pytest.mark.exhaustive)])
def test_a_run_and_its_resume_need_what_they_come_to_use(keys, tmp_path, corpus, monkeypatch):
    def command(name):
        return small_run(tmp_path / name, corpus, *CHAIN, *MODEL, *keys)

    sizes = []
    with monkeypatch.context() as patch:
        wrap(PUBLISH, lambda publish, *given: (publish(*given), sizes.append(used(tmp_path / "whole"))), patch.setattr)
        hdtrain("train", *command("whole"))
    peak = max(sizes)
    planned = json.loads(hdtrain("plan", "--json", "--gpus=1", *command("new"), "train.precision=fp32").out)["total"]
    assert planned["peak_disk_bytes"] == pytest.approx(peak, rel=0.03)
    assert planned["kept_bytes"] == pytest.approx(used(tmp_path / "whole"), rel=0.03)

    with_free(int(0.96 * peak), monkeypatch)
    assert "MiB free, but the checkpoints need" in refusal("train", *command("new"))
    assert not (tmp_path / "new/hd1").exists()
    assert "checkpoint.check_disk=false" in refusal("submit", "cluster=cpu", *command("new"))
    assert "would be refused" in hdtrain("submit", "--dry-run", "cluster=cpu", *command("new")).err

    with_free(peak, monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        Before(STEP, 8, crash)(patch.setattr)
        hdtrain("train", *command("new"))
    left = peak - used(tmp_path / "new")
    with_free(int(0.8 * left), monkeypatch)
    assert "the checkpoints need" in refusal("train", *command("new"))
    for free, total, key in [
        (left, 2**40, "keep=2"),
        (0, 2**40, "keep=1"),
        (0, 0, "keep=2"),
        (0, 1, "check_disk=false"),
    ]:
        with_free(free, monkeypatch, total)
        assert "refused" not in hdtrain("submit", "--dry-run", "cluster=cpu", *command("new"), f"checkpoint.{key}").err
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert "the checkpoints need" in hdtrain("train", *command("new")).err
