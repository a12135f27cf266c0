"""What release cc1f096 wrote opens, resumes and scores as it did then.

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

STORED = Path(__file__).with_name("cc1f096")
EXPECTED, NAMES = (json.loads((STORED / f"{name}.json").read_text()) for name in ("expected", "names"))
EXPORTS = ("export", "export-mixtral")


def test_the_interrupted_run_resumes_on_the_prepared_data_and_grows(copy):
    assert "hd2: resumes at step 2 of 4" in hdtrain("train", *EXPECTED["settings"]).err
    assert_same_metrics(copy / "run", EXPECTED["metrics"])


@pytest.mark.parametrize("model", ["run/hd2", *EXPORTS])
def test_scores_are_the_same(model):
    assert_same_scores(STORED, model, EXPECTED)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_generates_loads_with_its_own_code_and_exports_again(name, copy):
    assert_export_works(copy, name, EXPECTED)


def test_the_same_text_is_prepared_to_the_same_bytes(copy):
    assert_same_prepared_bytes(copy)


def paths_in(value, path=""):
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in paths_in(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in paths_in(item, path)}
    return {path[1:]}


def test_the_planner_keeps_its_fields_and_its_counts():
    plan = json.loads(
        hdtrain("plan", "+stage=hd4", "model=qwen3-30b-a3b", "data.seq_len=256", "--gpus=16", "--json").out
    )
    assert plan["version"] == 1 and paths_in(plan) >= set(NAMES["plan_json"])
    assert {key: plan[key] for key in EXPECTED["plan"]} == EXPECTED["plan"]
