"""What release 53c2618 wrote opens, resumes and scores as it did then.

That commit wrote everything in the folder of its name, the expected values included. None of it may change.
"""

import json
import shutil
from pathlib import Path

import pytest

import hdtrain as api
from tests.support.commands import hdtrain, metrics, scores
from tests.support.hf import load_export, logprobs

STORED = Path(__file__).with_name("53c2618")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.mark.parametrize("run", EXPECTED["settings"])
def test_an_interrupted_run_keeps_the_settings_that_it_began_with(run, copy):
    """An import would now give the first another balance coefficient, and the second other RoPE scales."""
    assert "resumes at step 2 of 4\n" in hdtrain("train", *EXPECTED["settings"][run]).err
    for stage, lines in EXPECTED["metrics"][run].items():
        for mine, stored in zip(metrics(copy / run / stage), lines, strict=True):
            assert {key: mine[key] for key in stored} == pytest.approx(stored, rel=1e-5)


@pytest.mark.parametrize("model", EXPECTED["scores"])
def test_scores_are_the_same(model):
    for mine, stored in zip(scores(STORED / model, STORED / "documents.jsonl"), EXPECTED["scores"][model], strict=True):
        assert mine == pytest.approx(stored, abs=1e-5)


@pytest.mark.parametrize("name", EXPECTED["generated"])
def test_an_export_generates_loads_with_its_own_code_and_exports_again(name, copy):
    assert api.load(name).generate(["A list"], max_new_tokens=8)[0].token_ids == EXPECTED["generated"][name]
    hdtrain("export", name, "again")
    for folder in (name, "again"):
        actual = logprobs(load_export(copy / folder), list(b"No list")).tolist()
        assert actual == pytest.approx(EXPECTED["scores"][name][1], abs=1e-4)


def test_the_trial_is_judged_again_without_training(copy):
    assert "to run" not in hdtrain("trial", *EXPECTED["trial"]).err
    now, then = (json.loads((folder / "trial/trial.json").read_text()) for folder in (copy, STORED))
    for name in ("arms", "comparisons"):
        for mine, stored in zip(now[name], then[name], strict=True):
            assert {key: mine[key] for key in stored} == stored


def test_the_same_text_is_prepared_to_the_same_bytes(copy):
    hdtrain("prepare", "corpus.jsonl", "--tokenizer=bytes", "--output=again")
    for suffix in ("bin", "idx"):
        assert (copy / f"again.{suffix}").read_bytes() == (copy / f"prepared.{suffix}").read_bytes()
