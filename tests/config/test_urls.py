"""A URL is never taken for a local path."""

import os

import pytest

import hdtrain as api
from hdtrain.config.checks import check_config
from hdtrain.config.compose import compose
from tests.support.commands import refusal

URL = "s3://bucket/a"
KEYS = ["run.dir", "data.cache_dir", "data.chat_template"]


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not os.listdir()


@pytest.mark.parametrize(
    "override",
    [
        *(f"{key}={URL}" for key in KEYS),
        *(f"run.dir={url}" for url in ("file:///runs", "dbfs:/runs", "simplecache::gs://b/a", "me@host:/runs")),
        f"train.callbacks=[{URL}.py:Mine]",
    ],
)
def test_a_key_refuses_it_by_name(override):
    said = refusal("train", "+stage=hd1", override)
    assert said.startswith(override.partition("=")[0]) and "is a URL" in said


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("run.dir", f"train -m +stage=hd1 train.seed=1,2 run.dir={URL}"),
        ("run.dir", f"trial run.dir={URL}"),
        ("run.dir", f"submit +stage=hd1 cluster=cpu run.dir={URL}"),
        ("cluster.container.mounts", f"submit +stage=hd1 cluster=cpu cluster.container.mounts=['{URL}']"),
        ("--config-dir", f"train --config-dir {URL}"),
        ("--output", f"prepare a.txt --tokenizer bytes --output {URL}"),
        ("OUT", f"export model {URL}"),
        ("MODEL", f"score {URL} a.jsonl"),
        ("--json", f"eval model --data a.txt --json {URL}"),
        ("--output", f"report run --output {URL}.html"),
        ("--output", f"probe model a.jsonl --output {URL}"),
        ("--plot", f"bench --plot {URL}"),
    ],
)
def test_a_command_refuses_it_by_name(name, command):
    said = refusal(*command.split())
    assert name in said and "a URL" in said


def test_the_python_api_refuses_it():
    with pytest.raises(api.UserError, match=r"run\.dir.* is a URL"):
        api.train(["+stage=hd1", f"run.dir={URL}"], data=["Some text."])
    with pytest.raises(api.UserError, match="is a URL"):
        api.load(URL)


def test_it_stays_where_it_means_something():
    keys = ["cluster.container.image=docker://a/b", "cluster.container.mounts=['data:/data']", f"custom.store={URL}"]
    check_config(compose(["+stage=hd1", "run.dir=runs/12:30/a", *keys]))
    assert "URL" not in refusal("generate", "no-model", "https://example.invalid/ is")
