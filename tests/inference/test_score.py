import json
from pathlib import Path

import numpy as np
import pytest

from hdtrain.inference import score
from tests.support.commands import hdtrain, refusal, scores, small_run, write_jsonl

GOLDEN = json.loads(Path(__file__).with_name("smollm2-135m.json").read_text())


@pytest.mark.hub
def test_a_hub_model_scores_text_as_its_ids(tmp_path):
    documents = write_jsonl(tmp_path / "docs.jsonl", [{key: GOLDEN[key]} for key in ("input_ids", "text")])
    of_ids, of_text = scores(GOLDEN["model"], documents)
    assert of_text == pytest.approx(of_ids, abs=1e-4)
    assert -np.mean(of_ids) == pytest.approx(GOLDEN["cases"][0]["loss"], abs=1e-3)


def golden_case(case):
    name = f"{case['name']}-{case['streams']}-{case['positions']}"
    telling = case["mirror_layers"] or name == "every fourth layer full-4-physical"
    return pytest.param(case, id=name, marks=pytest.mark.long if telling else pytest.mark.exhaustive)


@pytest.mark.hub
@pytest.mark.parametrize("case", [golden_case(case) for case in GOLDEN["cases"]])
def test_golden_losses_after_expansion(case, tmp_path, corpus):
    outcome = hdtrain(
        *("train", f"+stage=hd{case['streams']}", f"init.checkpoint={GOLDEN['model']}", f"run.dir={tmp_path}"),
        *("train.steps=0", "train.progressive=false", f"data.train={corpus}", "data.valid_sequences=0"),
        f"hd.layout=[{','.join(case['layout'])}]",
        f"hd.window={json.dumps(case['window'])}",
        f"hd.positions={case['positions']}",
        f"model.mirror_layers={case['mirror_layers']}",
    )
    assert ("KV-Mirror" in outcome.err) == bool(case["mirror_layers"])
    documents = write_jsonl(tmp_path / "docs.jsonl", [{"input_ids": GOLDEN["input_ids"]}])
    (logprobs,) = scores(tmp_path / f"hd{case['streams']}", documents)
    for path in tmp_path.rglob("*.distcp"):
        path.unlink()  # gigabytes, which pytest would keep
    assert -np.mean(logprobs) == pytest.approx(case["loss"], abs=1e-3)


@pytest.fixture(scope="module")
def model(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("run")
    hdtrain("train", "+stage=hd2", *small_run(folder, corpus, "train.steps=2"))
    return folder / "hd2"


def test_each_document_gets_a_line_whatever_its_neighbours(model, tmp_path, monkeypatch):
    records = [{"text": "héllo"}, {"text": ""}, {"input_ids": [7]}, {"input_ids": list("héllo".encode())}]
    documents = write_jsonl(tmp_path / "docs.jsonl", records)
    together = scores(model, documents)
    assert [len(line) for line in together] == [5, 0, 0, 5]
    monkeypatch.setattr(score, "BATCH_ROWS", 1)
    alone = scores(model / "step_0000002", documents)
    assert [pytest.approx(line, abs=1e-5) for line in alone] == together
    assert together[0] == pytest.approx(together[3], abs=1e-5)


def test_mistakes_are_named(model, tmp_path):
    documents = write_jsonl(tmp_path / "docs.jsonl", [{"text": "a"}, {"input_ids": [1, 257]}])
    assert "line 2: the id 257 is outside the vocabulary of 257" in refusal("score", model, documents)
    assert f"Name one of its stages: {model.with_name('hd1')}, {model}" in refusal("score", model.parent, documents)
    assert "There is no file" in refusal("score", model, tmp_path / "none.jsonl")
    assert "There is no folder" in refusal("score", tmp_path / "none", documents)
