import os
import subprocess
import sys
import time

import numpy as np
import pytest
import tokenizers
import transformers

from hdtrain.data.indexed import prepare
from hdtrain.data.indexed import writer as indexed
from hdtrain.data.read.sources import Source
from hdtrain.errors import UserError
from tests.data.support import byte_tokens, megatron_reads, megatron_writes, stage_data
from tests.support.commands import ROOT, hdtrain, metrics, refusal, small_run, write_jsonl


def command(source, output, *options, tokenizer="bytes"):
    return ["prepare", source, "--tokenizer", tokenizer, "--output", output, *options]


def write_texts(path, texts):
    return write_jsonl(path, [{"text": text} for text in texts])


@pytest.mark.parametrize(("vocab", "dtype"), [(2**16, np.uint16), (2**16 + 1, np.int32)])
def test_our_files_are_those_that_megatron_writes(vocab, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "_BLOCK_BYTES", 24)
    rng = np.random.RandomState(0)
    documents = [[[vocab - 1, *rng.randint(vocab, size=rng.randint(5))] for _ in range(1 + at % 3)] for at in range(40)]
    megatron_writes(tmp_path / "theirs", documents, dtype)
    with indexed.writing(str(tmp_path / "ours"), vocab) as writer:
        writer.write(indexed.Tokens(np.concatenate(parts), [len(part) for part in parts]) for parts in documents)
        writer.publish()
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


@pytest.mark.parametrize("workers", [1, 3])
def test_the_order_is_that_of_the_input(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "BATCH_CHARACTERS", 200)
    texts = [f"{at} <|endoftext|> 中" * (1 + at * 7 % 50) for at in range(200)]
    source = write_jsonl(tmp_path / "a.json", [*({"text": text} for text in ["", *texts]), {"input_ids": [5, 6]}])
    outcome = hdtrain(*command(source, tmp_path / "a", "--workers", workers, "--keep-doubtful"))
    assert megatron_reads(tmp_path / "a") == [*byte_tokens(texts), [5, 6]]
    assert "201 documents; empty documents left out: 1" in outcome.err
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx", "a.json", "a.meta"]


def test_a_record_without_the_field_is_named_or_skipped(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, *[{"content": "b"}] * 12, {"text": "c"}])
    assert refusal(*command(source, tmp_path / "out/a")) == (
        f'{source}, line 2: no "text" field (found "content"); set --text-field content. '
        "To skip bad records, add --skip-bad-records."
    )
    assert not os.listdir(tmp_path / "out")
    outcome = hdtrain(*command(source, tmp_path / "out/a", "--skip-bad-records"))
    assert megatron_reads(tmp_path / "out/a") == byte_tokens("ac")
    assert "bad records skipped: 12" in outcome.err and outcome.err.count("Warning: Skipped") == 10
    none = command(source, tmp_path / "b", "--skip-bad-records", "--text-field=body")
    assert "holds no text; bad records skipped: 14" in refusal(*none)


def test_an_added_token_above_16_bits_survives(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(2**16 - 1)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1")
    tokenizer.add_tokens(["first", "second"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    source = write_texts(tmp_path / "a.jsonl", ["w7 first second"])
    hdtrain(*command(source, tmp_path / "a", tokenizer=tmp_path / "tokenizer"))
    assert megatron_reads(tmp_path / "a") == [[7, 65_535, 65_536, 1]]

    with pytest.raises(UserError, match=f"was prepared with the tokenizer {tmp_path}/tokenizer, but this run's"):
        stage_data(tmp_path / "run", f"data.train={tmp_path}/a", "model.vocab=70000")


def test_a_folder_says_what_it_leaves_out_and_never_reads_an_output(tmp_path):
    names = ["a.txt", "b/c.md", "README.md", "dataset_info.json", ".git/e.txt", "f.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name + "\n", encoding="utf-8-sig", newline="\r\n")
    write_texts(tmp_path / "d.jsonl", ["d"])
    (tmp_path / "b/loop").symlink_to(tmp_path)
    for _ in range(2):
        outcome = hdtrain(*command(tmp_path, tmp_path / "out", "--overwrite"))
        assert megatron_reads(tmp_path / "out") == byte_tokens(["a.txt", "b/c.md", "d"])
    assert all(name in outcome.err for name in ("README.md", "dataset_info.json", ".git", "f.png", "out.bin", "loop"))
    hdtrain(*command(tmp_path / "[afo]*", tmp_path / "out", "--overwrite"), tmp_path / "a.txt")
    assert megatron_reads(tmp_path / "out") == byte_tokens(["a.txt", "f.png"])
    (tmp_path / "g.jsonl").symlink_to(tmp_path / "gone")
    assert "g.jsonl is a link to a file that is missing" in refusal(*command(tmp_path, tmp_path / "other"))


def test_mistakes_in_the_command(tmp_path, corpus):
    assert "There is no file or folder" in refusal(*command(tmp_path / "*.jsonl", tmp_path / "a"))
    assert "holds no file that ends in" in refusal(*command(tmp_path, tmp_path / "a"))
    assert "Give a prefix" in refusal(*command(corpus, f"{tmp_path}/"))
    assert "holds no tokenizer" in refusal(*command(corpus, tmp_path / "a", tokenizer=tmp_path))
    (tmp_path / "a.bin").write_text("mine")
    assert "a.bin exists. Add --overwrite" in refusal(*command(corpus, tmp_path / "a"))
    assert os.listdir(tmp_path) == ["a.bin"] and (tmp_path / "a.bin").read_text() == "mine"


def test_a_killed_prepare_leaves_the_earlier_output_whole(tmp_path):
    output, pipe = tmp_path / "out/a", tmp_path / "pipe.jsonl"
    hdtrain(*command(write_texts(tmp_path / "old.jsonl", ["old"]), output))
    os.mkfifo(pipe)
    arguments = map(str, command(pipe, output, "--overwrite", "--workers=1"))
    child = subprocess.Popen([sys.executable, "-m", "hdtrain", *arguments], cwd=ROOT)
    try:
        with open(pipe, "w") as feed:
            while not any(path.stat().st_size for path in output.parent.glob(".*/bin")):
                feed.write(f'{{"text": "{"new " * 1000}"}}\n')
                time.sleep(0.001)
            assert "Another process is writing" in refusal(*command(tmp_path / "old.jsonl", output, "--overwrite"))
            feed.flush()
            child.kill()
    finally:
        child.kill()
        child.wait()
    assert megatron_reads(output) == byte_tokens(["old"])
    hdtrain(*command(write_texts(tmp_path / "new.jsonl", ["new"]), output, "--overwrite"))
    assert megatron_reads(output) == byte_tokens(["new"])
    assert sorted(os.listdir(output.parent)) == ["a.bin", "a.idx", "a.meta"]


@pytest.mark.parametrize("last", [".bin", ".meta", ".idx"])
def test_new_and_old_files_never_pass_for_one_dataset(last, tmp_path, monkeypatch):
    hdtrain(*command(write_texts(tmp_path / "old.jsonl", ["old"]), tmp_path / "a"))
    replace = os.replace

    def interrupted(source, target):
        if target.endswith(last):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    again = command(write_texts(tmp_path / "new.jsonl", ["new"]), tmp_path / "a", "--overwrite")
    assert hdtrain(*again, check=False).status == 130
    with pytest.raises(UserError, match="not a finished dataset"):
        _ = Source(str(tmp_path / "a")).indexed_prefix


def test_prepared_data_trains_as_the_raw_file_does(tmp_path, corpus):
    settings = ("+stage=hd1", "train.steps=2")
    hdtrain("train", *small_run(tmp_path / "raw", corpus, *settings))
    hdtrain(*command(corpus, tmp_path / "a", tokenizer=tmp_path / "raw/hd1"))
    hdtrain("train", *small_run(tmp_path / "prepared", tmp_path / "a", *settings))
    raw, prepared = ([line["loss"] for line in metrics(tmp_path / run / "hd1")] for run in ("raw", "prepared"))
    assert raw == prepared
