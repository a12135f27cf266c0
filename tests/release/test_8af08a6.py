"""What release 8af08a6 wrote opens, resumes and scores as it did then.

That commit wrote the runs, the export and the expected values in the folder of its name. None of it may change.
"""

import json
from pathlib import Path

import pytest

from hdtrain.errors import UserError
from hdtrain.run.chain import resolve_chain
from hdtrain.training.guard import recorded_divergence
from hdtrain.trial.matching import check_same_bases
from tests.release.checks import assert_same_metrics, assert_same_scores
from tests.support.commands import hdtrain, refusal

STORED = Path(__file__).with_name("8af08a6")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("run", EXPECTED["settings"])
def test_an_interrupted_run_keeps_its_defaults_and_a_schedule_for_each_stage(run, copy):
    command = EXPECTED["settings"][run]
    assert "optim.schedule_over stage → chain" in refusal("train", *command, "optim.schedule_over=chain")
    assert "resumes at step 2 of 4\n" in hdtrain("train", *command, "run.until=hd2").err
    hdtrain("train", *command)  # now from a checkpoint of today's format
    assert_same_metrics(copy / run, EXPECTED["metrics"][run])


@pytest.mark.parametrize("model", EXPECTED["scores"])
def test_scores_are_the_same(model):
    assert_same_scores(STORED, model, EXPECTED)


def test_a_recorded_divergence_is_read(copy):
    as_it_ran = [*EXPECTED["diverged"], "optim.schedule_over=stage", "train.valid_every=200"]
    assert "not finite" in recorded_divergence(resolve_chain(as_it_ran).stages[-1])


def test_a_new_arm_has_the_base_of_a_stored_one(copy):
    command = EXPECTED["settings"]["run"]
    runs = [resolve_chain([*command, f"run.dir={name}"]).stages[0] for name in ("run", "new")]
    check_same_bases(runs)
    config = copy / "base-moe/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    with pytest.raises(UserError, match="has changed"):
        check_same_bases(runs)
