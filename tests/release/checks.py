"""Today's results against those that a release stored."""

import pytest

import hdtrain as api
from tests.support.commands import hdtrain, metrics, scores
from tests.support.hf import load_export, logprobs


def assert_same_metrics(run, expected):
    for stage, lines in expected.items():
        for mine, stored in zip(metrics(run / stage), lines, strict=True):
            assert {key: mine[key] for key in stored} == pytest.approx(stored, rel=1e-5), (stage, mine, stored)


def assert_same_scores(folder, model, expected):
    for mine, stored in zip(scores(folder / model, folder / "documents.jsonl"), expected["scores"][model], strict=True):
        assert mine == pytest.approx(stored, abs=1e-5), (mine, stored)


def assert_export_works(folder, name, expected):
    generated = api.load(folder / name).generate(["A list"], max_new_tokens=8)[0].token_ids
    assert generated == expected["generated"][name], generated
    hdtrain("export", folder / name, folder / "again")
    for export in (name, "again"):
        actual = logprobs(load_export(folder / export), list(b"No list")).tolist()
        assert actual == pytest.approx(expected["scores"][name][1], abs=1e-4), (export, actual)


def assert_same_prepared_bytes(folder):
    hdtrain("prepare", folder / "corpus.jsonl", "--tokenizer=bytes", f"--output={folder / 'again'}")
    for suffix in ("bin", "idx"):
        assert (folder / f"again.{suffix}").read_bytes() == (folder / f"prepared.{suffix}").read_bytes(), suffix
