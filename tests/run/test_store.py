"""A run whose text and models are in a real S3 server trains as one that has them on a disk."""

import shutil
from pathlib import Path

import pytest
import torch

import hdtrain as api
from hdtrain.object_store import failures
from hdtrain.object_store import reader as store_reader
from tests.support.chats import write_chats
from tests.support.commands import SMALL, hdtrain, refusal, saved_tensors
from tests.support.hf import save_byte_base

KEYS = [*(key for key in SMALL if not key.startswith("model.")), "train.steps=2"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_weights(first, second):
    first, second = saved_tensors(first), saved_tensors(second)
    assert first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def fetches(proxy, suffix):
    return [line for line in proxy.requests if line.startswith("GET") and suffix in line]


def test_a_run_reads_all_by_url_and_goes_on_without_the_store(bucket, proxy, hasty, corpus):
    save_byte_base(Path("in/base")), save_byte_base(Path("in/teacher"), seed=1)
    for name in ("web/a.jsonl", "books/part-1.jsonl", "valid.jsonl"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text("".join(corpus.read_text().splitlines(True)[len(name) :: 5]))
    url = bucket.upload("in", "in")

    def keys(root, run):
        return [
            *("+stage=hd4", *KEYS, f"run.dir={run}", "train.objective=distill"),
            *(f"init.checkpoint={root}/base", f"distill.teacher={root}/teacher", f"data.tokenizer={root}/base"),
            f"data.train=[{{path:'{root}/web',weight:2}},{{path:'{root}/books/part-?.jsonl',weight:1}}]",
            *(f"data.valid={root}/valid.jsonl", f"data.valid_sets.more={root}/valid.jsonl"),
        ]

    hdtrain("plan", *keys(url, "remote"))
    hdtrain("submit", "--dry-run", "cluster=cpu", *keys(url, "remote"))
    assert not fetches(proxy, ".safetensors") and not Path("remote").exists()
    hdtrain("train", *keys(url, "remote"), "run.until=hd2")
    assert len(fetches(proxy, ".safetensors")) == 2
    shown = hdtrain("preview", *keys(url, "remote"), "run.until=hd2", "--step=1").out
    assert "as it was trained" in shown and f"targets, from {url}/web" in shown
    proxy.refusing = True
    said = hdtrain("train", *keys(url, "remote"))
    assert "no connection" in said.err and "Tokenising" not in said.out + said.err
    hdtrain("train", *keys("in", "local"))
    assert_same_weights("remote/hd4", "local/hd4")


def test_a_stage_in_a_store_is_its_newest_whole_checkpoint(bucket, proxy, hasty, corpus, monkeypatch):
    hdtrain("train", "+stage=hd1", *SMALL, "train.steps=1", "run.dir=first", f"data.train={corpus}")
    shutil.copytree("first/hd1/step_0000001", "first/hd1/step_0000002", ignore=shutil.ignore_patterns("hdtrain.json"))
    url = bucket.upload("first", "first")
    shutil.rmtree("first/hd1/step_0000002")
    text, template = write_chats(Path(), [(f"Say {at}.", f"{at}.") for at in range(40)])
    chats = bucket.write("chat.jsonl", Path("chat.jsonl").read_bytes())
    keys = ["+stage=sft", *KEYS, template, "run.dir=remote"]
    assert f"Name one of its stages: {url}/hd1." in refusal("train", *keys, text, f"init.checkpoint={url}")
    assert "There is no folder" in refusal("train", *keys, text, f"init.checkpoint={url}/hd2")
    keys.append(f"init.checkpoint={url}/hd1")
    hdtrain("plan", *keys, text)
    assert not fetches(proxy, ".distcp")

    with monkeypatch.context() as patch:
        patch.setattr(failures, "PATIENCE_SECONDS", 0)
        patch.setattr(store_reader, "BLOCK_BYTES", 2**30)
        proxy.cut_after, proxy.cuts_left = max(file.stat().st_size for file in Path("first").rglob("*.distcp")), 100
        assert "no connection" in refusal("train", *keys, text)
    assert not list(Path("remote").rglob("*.distcp"))
    proxy.cut_after = None
    assert api.train(keys, data=chats).finished
    hdtrain("train", "+stage=sft", *KEYS, template, text, "run.dir=local", "init.checkpoint=first/hd1")
    assert_same_weights("remote/sft", "local/sft")

    documents = bucket.write("few.jsonl", '{"text": "Say 1."}')
    Path("few.jsonl").write_text('{"text": "Say 1."}')
    assert hdtrain("score", "local/sft", documents).out == hdtrain("score", "local/sft", "few.jsonl").out
    assert documents in hdtrain("eval", "local/sft", "--data", documents).out
