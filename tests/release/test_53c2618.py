"""What release 53c2618 wrote opens, resumes and scores as it did then.

That commit wrote everything in the folder of its name, the expected values included. None of it may change.
"""

import json
from pathlib import Path

import pytest

from tests.release.checks import (
    assert_export_works,
    assert_same_metrics,
    assert_same_prepared_bytes,
    assert_same_scores,
)
from tests.support.commands import hdtrain

STORED = Path(__file__).with_name("53c2618")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("run", EXPECTED["settings"])
def test_an_interrupted_run_keeps_the_settings_that_it_began_with(run, copy):
    """An import would now give the first another balance coefficient, and the second other RoPE scales."""
    assert "resumes at step 2 of 4\n" in hdtrain("train", *EXPECTED["settings"][run]).err
    assert_same_metrics(copy / run, EXPECTED["metrics"][run])


@pytest.mark.parametrize("model", EXPECTED["scores"])
def test_scores_are_the_same(model):
    assert_same_scores(STORED, model, EXPECTED)


@pytest.mark.parametrize("name", EXPECTED["generated"])
def test_an_export_generates_loads_with_its_own_code_and_exports_again(name, copy):
    assert_export_works(copy, name, EXPECTED)


def test_the_trial_is_judged_again_without_training(copy):
    assert "to run" not in hdtrain("trial", *EXPECTED["trial"]).err
    now, then = (json.loads((folder / "trial/trial.json").read_text()) for folder in (copy, STORED))
    for name in ("arms", "comparisons"):
        for mine, stored in zip(now[name], then[name], strict=True):
            assert {key: mine[key] for key in stored} == stored


def test_the_report_has_the_stored_verdict(copy):
    hdtrain("report", "trial", "--output=page.html")
    comparison = json.loads((copy / "trial/trial.json").read_text())["comparisons"][0]
    assert f"{comparison['arm']} against n1: {comparison['verdict']}" in (copy / "page.html").read_text()


def test_the_same_text_is_prepared_to_the_same_bytes(copy):
    assert_same_prepared_bytes(copy)
