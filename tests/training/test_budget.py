import pytest

from hdtrain.cluster.stages import plan_run
from hdtrain.training.chain import resolve_chain
from tests.support.commands import hdtrain, refusal, small_run

TOY = "keeps its default budget"


@pytest.mark.parametrize(
    ("overrides", "toys"),
    [
        ([], []),
        (["stage.tokens=5e10"], ["hd1", "hd2"]),
        (["stages.hd2.train.steps=9000"], ["hd1", "hd4"]),
        (["stage.tokens=5e10", "stages.hd1.stage.tokens=1e9"], ["hd2"]),
        (["train.tokens=5e10"], []),
        (["train.steps=9000"], []),
    ],
)
def test_a_budget_for_trying_things_out_is_named_beside_a_real_one(overrides, toys):
    chain = resolve_chain(["+stage=hd4", *overrides])
    assert [line.split()[0] for line in chain.warnings(chain.stages)] == toys


def test_train_plan_and_submit_warn(tmp_path, corpus, monkeypatch):
    run = small_run(tmp_path, corpus, "+stage=hd2", "stage.tokens=5e10")
    (tmp_path / "stop").touch()
    monkeypatch.setenv("HDTRAIN_STOP_FILE", str(tmp_path / "stop"))
    for command in (["train"], ["plan"], ["submit", "cluster=cpu", "--dry-run"]):
        assert f"Warning: hd1 {TOY}" in hdtrain(*command, *run).err


def test_one_budget_is_shared_out_over_the_chain_and_over_its_jobs(tmp_path):
    command = ["+stage=hd4", "train.tokens=3.4e9", "cluster=cpu", f"run.dir={tmp_path}"]
    assert [config.stage.tokens for config in resolve_chain(command).stages] == [2e9, 8e8, 6e8]
    assert "stages.hd2.stage.tokens=800000000" in plan_run(command, None).jobs[1].script
    assert "either train.tokens" in refusal("plan", *command, "stage.tokens=1e9")
