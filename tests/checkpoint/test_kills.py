import pytest

from tests.support.commands import saved_tensors, small_run
from tests.support.kills import survive
from tests.support.processes import Ranks
from tests.support.sabotage import PUBLISH, Before, kill, names


@pytest.mark.long
def test_kills_leave_no_trace_with_expert_parallelism_and_an_expert_bias(tmp_path, corpus):
    landed = survive(4, 0, tmp_path, corpus)
    assert landed.keys() >= {"write", "growth", "step", "publish"}
    assert saved_tensors(tmp_path / "killed/hd4")["layers.0.expert_bias"].any()


def test_pruning_is_not_hindered_by_what_a_kill_left(tmp_path, corpus):
    run = small_run(tmp_path, corpus, "+stage=hd1", "train.steps=4", "checkpoint.every=1", "model.layers=4")
    assert Ranks(1, run, tmp_path / "log", [Before(PUBLISH, 3, kill)]).wait() == [-9]
    Ranks(1, [*run, "checkpoint.keep=1"], tmp_path / "log").succeed()
    assert names(tmp_path / "hd1") == ["step_0000004"]


def test_the_old_checkpoint_outlives_a_save_that_is_killed(tmp_path, corpus):
    run = small_run(tmp_path, corpus, "+stage=hd1", "train.steps=3", "checkpoint.every=1", "checkpoint.keep=1")
    assert Ranks(1, run, tmp_path / "log", [Before(PUBLISH, 2, kill)]).wait() == [-9]
    assert names(tmp_path / "hd1") == ["step_0000001"] and list(tmp_path.glob("hd1/.partial/*.distcp"))
    assert "resumes at step 1" in Ranks(1, run, tmp_path / "log").succeed()
    assert names(tmp_path / "hd1") == ["step_0000003"] and not (tmp_path / "hd1/.partial").exists()
