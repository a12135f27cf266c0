import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import hdtrain as api
from hdtrain.inference.evaluate import windows
from tests.support.commands import hdtrain, refusal, scores, write_jsonl
from tests.support.hf import greedy_without_cache, load_export, logprobs, save_byte_model
from tests.support.tasks import use_only_local_tasks, write_choice_task, write_task

GOLDEN = json.loads(Path(__file__).with_name("smollm2-135m.json").read_text())


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    return [save_byte_model(folder / name, seed) for seed, name in enumerate(["first", "second"])]


@pytest.fixture(autouse=True)
def local_tasks_only(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    use_only_local_tasks(monkeypatch.setattr)


def evaluated(folder, *arguments):
    out = hdtrain("eval", *arguments, "--json", folder / "results.json").out
    return out, list(json.loads((folder / "results.json").read_text())["models"].values())


def test_windows_count_every_token_once_with_the_context_they_promise():
    for length in range(25):
        for context in range(2, 9):
            for stride in range(1, context):
                spans = list(windows(length, context, stride))
                assert [at for _, first, stop in spans for at in range(first, stop)] == list(range(1, length))
                assert all(stop - start <= context for start, _, stop in spans)
                assert all(first - start >= context - stride for start, first, _ in spans[1:])


def test_files_give_loss_perplexity_and_bits_per_byte_for_each_model(models, tmp_path):
    texts = ["A short one: é", "x", "Twenty-six bytes of text.."]
    data = write_jsonl(tmp_path / "a|b.jsonl", [{"text": text} for text in texts])
    out, results = evaluated(tmp_path, *models, "--data", data, "--context=16")
    for model, result in zip(models, results, strict=True):
        exported, long = load_export(model), list(texts[2].encode())
        parts = [(list(texts[0].encode()), 14), (long[:16], 15), (long[8:24], 8), (long[10:], 2)]
        loss = -np.concatenate([logprobs(exported, ids)[-count:].numpy() for ids, count in parts]).mean()
        expected = {"tokens": 39, "loss": loss, "perplexity": math.exp(loss), "bits per byte": loss / math.log(2)}
        assert result == {str(data): pytest.approx(expected, rel=1e-5)}
    header, _, _, loss_row, *_ = out.splitlines()
    assert [cell.strip() for cell in header.split("|")[3:-1]] == [str(model) for model in models]
    assert "a\\|b.jsonl" in loss_row and all(f"{result[str(data)]['loss']:.4f}" in loss_row for result in results)


def test_the_harness_gets_the_answers_that_the_model_gives(models, tmp_path):
    """Of each task's items, three in four have the first model's own answer as their target."""
    questions, choices = ["Q", "A longer question", "Why?", "And this one"], ["ab", "cd", "ef"]
    documents = [{"text": f"{question} {choice}"} for question in questions for choice in choices]
    totals = [sum(line[-3:]) for line in scores(models[0], write_jsonl(tmp_path / "d.jsonl", documents))]
    best = (np.reshape(totals, (4, 3)).argmax(1) + np.array([0, 0, 0, 1])) % 3
    items = [{"q": question, "choices": choices, "a": int(at)} for question, at in zip(questions, best, strict=True)]
    tasks = write_choice_task(tmp_path / "tasks", items)

    exported = load_export(models[0])
    replies = [bytes(greedy_without_cache(exported, text.encode(), 8)).decode(errors="replace") for text in questions]
    items = [{"q": question, "a": reply} for question, reply in zip(questions, [*replies[:3], "no"], strict=True)]
    settings = {
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
    }
    write_task(tasks, "own_reply", items, output_type="generate_until", **settings)

    out, (first, second) = evaluated(tmp_path, *models, "--tasks=own_choice,own_reply", "--include-path", tasks)
    assert (first["own_choice"]["acc"], first["own_reply"]["exact_match"]) == (0.75, 0.75)
    assert second["own_reply"]["exact_match"] == 0
    assert len(out.splitlines()) == 4 and out.count("0.7500 ± 0.2500") >= 2


def test_a_group_is_one_result(models, tmp_path):
    """Both tasks ask one question, and each wants the other answer."""
    for name, answer in (("one", 0), ("other", 1)):
        write_choice_task(tmp_path / "tasks", [{"q": "Q", "choices": ["ab", "cd"], "a": answer}] * 2, name)
    group = {"group": "both", "task": ["one", "other"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "tasks/both.yaml").write_text(yaml.safe_dump(group))
    _, (result,) = evaluated(tmp_path, models[0], "--tasks=both", "--include-path", tmp_path / "tasks")
    assert list(result) == ["both"] and result["both"]["acc"] == 0.5


def test_mistakes_are_named(models, tmp_path, monkeypatch):
    model, data = models[0], write_jsonl(tmp_path / "d.jsonl", [{"text": "x"}])
    assert "--data PATH, --tasks" in refusal("eval", model)
    assert "no file or folder" in refusal("eval", model, "--data", tmp_path / "none")
    assert "no document of two tokens" in refusal("eval", model, "--data", data)
    assert "below the context" in refusal("eval", model, "--data", data, "--context=8", "--stride=8")
    assert "exists. Name a new file" in refusal("eval", model, "--data", data, "--json", data)
    assert "no chat template" in refusal("eval", model, "--tasks=mmlu", "--chat")
    tasks = write_choice_task(tmp_path / "tasks", [])
    assert "Did you mean own_choice" in refusal("eval", model, "--tasks=own_choise", "--include-path", tasks)
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert "pip install 'lm-eval[hf]'" in refusal("eval", model, "--tasks=mmlu")


@pytest.mark.hub
@pytest.mark.long
def test_a_real_model_goes_through_training_export_and_the_harness(tmp_path, corpus):
    run = [f"init.checkpoint={GOLDEN['model']}", f"run.dir={tmp_path / 'run'}", f"data.train={corpus}"]
    small = ["train.steps=1", "train.global_batch=1", "data.seq_len=16", "data.valid_sequences=0"]
    try:
        hdtrain("train", "+stage=hd4", *run, *small)
        hdtrain("export", tmp_path / "run/hd4", tmp_path / "out")
        items = [
            {"q": "The capital of Italy is", "choices": ["Berlin", "Rome"], "a": 1},
            {"q": "One, two, three,", "choices": ["four", "blue"], "a": 0},
        ]
        tasks = write_choice_task(tmp_path / "tasks", items)
        _, (result,) = evaluated(tmp_path, tmp_path / "out", "--tasks=own_choice", "--include-path", tasks)
        (completion,) = api.load(tmp_path / "out").generate(["Monday, Tuesday, Wednesday,"], max_new_tokens=3)
    finally:
        for name in ("run", "out"):
            shutil.rmtree(tmp_path / name, ignore_errors=True)  # gigabytes, which pytest would keep
    assert result["own_choice"]["acc"] == 1
    assert completion.text == " Thursday, Friday"
