import logging
import os
import subprocess
import sys

import numpy as np
import pytest

from hdtrain.data.loader.stage import StageData
from hdtrain.data.read.sources import Source, parse_sources
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.errors import UserError
from hdtrain.run.chain import resolve_chain
from tests.data.support import byte_tokens, megatron_reads, megatron_writes, stage_data, write_indexed
from tests.support.commands import ROOT, file_stamps, write_jsonl

ASK_FOR_THE_CACHE = """
import logging, pathlib, sys
from hdtrain.data.indexed.cache import cached_prefix
from hdtrain.data.indexed.prepare import TextEncoder
from hdtrain.data.read.records import DocumentParser
from hdtrain.data.read.sources import Source
from hdtrain.data.tokenizer import load_tokenizer

logging.basicConfig(level=logging.INFO)
encoder = TextEncoder(load_tokenizer("bytes"), DocumentParser("text", 257))
print("ready", flush=True)
sys.stdin.read()
print(cached_prefix(Source(sys.argv[1]), encoder, pathlib.Path(sys.argv[2])))
"""


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hdtrain"), "handlers", [caplog.handler])
    return caplog


def pieces(samples):
    parts = (part for s in samples for part in np.split(s.tokens[s.real], np.cumsum(s.lengths)[:-1]))
    return sorted(part.tolist() for part in parts if len(part))


def test_both_spellings_of_weights(corpus):
    path = str(corpus)
    assert parse_sources("k", [3, path]) == parse_sources("k", [{"path": path, "weight": 3}]) == [Source(path, 3)]
    with pytest.raises(UserError, match="weights only some"):
        parse_sources("k", [path, {"path": path, "weight": 3}])


def test_each_stage_has_its_own_blend_and_reports_it(tmp_path):
    a, b = (write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 15}] * 40) for name in "ab")
    common = [f"run.dir={tmp_path}/run", "data.valid_fraction=0", "data.seq_len=16", "train.global_batch=8"]
    common.append("train.steps=25")
    chain = resolve_chain(["+stage=hd2", f"data.train={a}", f"stages.hd2.data.train=[1,{a},4,{b}]", *common])
    first, second = (StageData(config, load_tokenizer("bytes")) for config in chain.stages)
    assert list(first.describe()) == [f"{a}: 640 tokens in 40 documents, 100.0% of the stage, 5 epochs"]
    assert [line.partition("documents, ")[2] for line in second.describe()] == [
        "20.0% of the stage, 1 epochs",
        "80.0% of the stage, 4 epochs",
    ]
    drawn = [sample.tokens[0] for sample in second.blend({}).take(200)]
    assert drawn.count(ord("a")) == pytest.approx(40, abs=1) and set(drawn) == set(b"ab")


def test_the_cache_is_kept_until_the_file_or_the_tokenizer_changes(tmp_path):
    path, run = tmp_path / "a.txt", tmp_path / "run"

    def tokens(tokenizer=None):
        data = stage_data(run, f"data.train={tmp_path}", "data.valid_fraction=0", tokenizer=tokenizer)
        return pieces(data.blend({}).take(1))

    path.write_text("ab")
    assert tokens() == byte_tokens(["ab"])
    write_jsonl(run / "metrics.jsonl", [{"text": "the run's own"}])
    before = file_stamps(run)
    assert tokens() == byte_tokens(["ab"]) and file_stamps(run) == before

    status = path.stat()
    path.write_text("cd")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert tokens() == byte_tokens(["cd"])
    assert tokens(Tokenizer(load_tokenizer("bytes").files | {"tokenizer_config.json": b"{}"})) == [list(b"cd")]
    with pytest.raises(UserError, match=r"is also run\.dir"):
        stage_data(tmp_path, f"data.train={tmp_path}")


def test_processes_that_start_together_tokenise_once(tmp_path):
    texts = [f"document {at} " * 20 for at in range(1000)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    command = [sys.executable, "-c", ASK_FOR_THE_CACHE, source, tmp_path / "cache"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    children = [subprocess.Popen(command, cwd=ROOT, text=True, **pipes) for _ in range(3)]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3
    for child in children:
        child.stdin.close()
    (prefix,) = {child.stdout.read().strip() for child in children}
    assert sum(child.stderr.read().count("Tokenising") for child in children) == 1
    assert [child.wait() for child in children] == [0] * 3
    assert megatron_reads(prefix) == byte_tokens(texts)


def test_skipping_is_asked_for_and_reported_by_every_run(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "abcdef"}, {"content": "b"}])
    for _ in range(2):
        line = next(stage_data(tmp_path / "run", f"data.train={source}", "data.skip_bad_records=true").describe())
        assert line.endswith("bad records skipped: 1")
    with pytest.raises(UserError, match=r"line 2: .*data.text_field=content.*data.skip_bad_records=true"):
        stage_data(tmp_path / "run", f"data.train={source}")


def test_text_that_is_named_for_both_sides_is_pointed_out(tmp_path, log):
    for name in ("train.txt", "valid.txt"):
        (tmp_path / name).write_text(name)
    stage_data(tmp_path / "run", f"data.train={tmp_path}/valid.txt", f"data.valid={tmp_path}")
    assert "valid.txt is in both data.train and data.valid" in log.text


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64])
def test_megatrons_documents_stay_whole_across_their_sequences(dtype, tmp_path):
    megatron_writes(tmp_path / "a", [[[1, 2], [3], [4, 5]], [], [[6]], [[7], [8, 9]], []], dtype)
    data = stage_data(tmp_path / "run", f"data.train={tmp_path}/a.bin", "data.valid_fraction=0")
    assert pieces(data.blend({}).take(1)) == [[1, 2, 3, 4, 5], [6], [7, 8, 9]]


def test_indexed_data_that_does_not_fit_is_refused_at_the_start(tmp_path):
    def open_it(*overrides):
        return stage_data(tmp_path / "run", f"data.train={tmp_path}/a", "data.valid_fraction=0", *overrides)

    megatron_writes(tmp_path / "a", [[[1, 2, 9000]]], np.uint16)
    with pytest.raises(UserError, match="holds the id 9000, outside the vocabulary"):
        open_it()
    os.truncate(tmp_path / "a.bin", 4)
    with pytest.raises(UserError, match="holds 2 tokens, but its index describes 3"):
        open_it()
    write_indexed(tmp_path / "a", [[1, 2]], 257)
    megatron_writes(tmp_path / "a", [[[1, 2, 3]]], np.uint16)
    with pytest.raises(UserError, match="describes other data"):
        open_it()


@pytest.mark.hub
def test_byte_lengths_add_up_to_the_text():
    tokenizer, texts = load_tokenizer("HuggingFaceTB/SmolLM2-135M"), ["中文 and\u2028more", "two\nlines <|endoftext|>"]
    for text, ids in zip(texts, tokenizer.encode(texts, end=True), strict=True):
        assert tokenizer.byte_lengths[ids].sum() == len(text.encode())
