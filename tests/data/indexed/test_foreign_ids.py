"""A model is saved only with the tokenizer that made its ids."""

import numpy as np
import pytest

import hdtrain as api
from hdtrain.stored import open_model
from hdtrain.training import data_loading as feeding
from tests.data.support import megatron_writes
from tests.support.commands import SMALL, hdtrain, metrics, refusal, write_jsonl
from tests.support.prose import prose

LINES = [line for line in prose(8000).splitlines() if len(line) > 20]


def keys(folder, *overrides):
    return ["+stage=hd1", *SMALL, f"run.dir={folder}/run", "train.steps=1", *overrides]


def documents(vocab):
    return np.random.RandomState(0).randint(0, vocab, (40, 50)).tolist()


def ids_file(folder, rows):
    return write_jsonl(folder / "ids.jsonl", [{"input_ids": ids} for ids in rows])


def indexed(folder, rows):
    megatron_writes(folder / "ids", [[ids] for ids in rows], np.uint16)
    return folder / "ids"


def saved_tokenizer(folder):
    return open_model(str(folder / "run/hd1")).tokenizer


@pytest.mark.parametrize(("write", "vocab"), [(ids_file, 1000), (indexed, 1000), (ids_file, 65)])
def test_ids_of_an_unnamed_tokenizer_give_a_model_with_none(write, vocab, tmp_path):
    run = keys(tmp_path, f"data.train={write(tmp_path, documents(vocab))}", f"model.vocab={vocab}")
    for steps in (1, 2):
        hdtrain("train", *run, f"train.steps={steps}")
        assert saved_tokenizer(tmp_path) is None
    assert not any("bits" in name or "bpb" in name for name in metrics(tmp_path / "run/hd1")[-1])
    hdtrain("export", tmp_path / "run/hd1", tmp_path / "out", "--no-check")
    assert not list((tmp_path / "out").glob("tokenizer*"))


def test_bytes_that_say_so_keep_their_tokenizer(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": line} for line in LINES])
    hdtrain("prepare", text, "--tokenizer=bytes", f"--output={tmp_path}/a")
    hdtrain("train", *keys(tmp_path, f"data.train={tmp_path}/a"))
    assert saved_tokenizer(tmp_path).encode(["ab"]) == [[97, 98]]


class Counting(api.DataSource):
    def sample(self, index, context):
        return api.pack([list(range(context.seq_len + 1))], context.seq_len)


class Reading(api.DataSource):
    def sample(self, index, context):
        return api.pack(context.encode(LINES[index : index + 4]), context.seq_len)


@pytest.mark.parametrize(("source", "has_tokenizer"), [(Counting(), False), (Reading(), True)])
def test_a_data_source_gets_bytes_only_if_it_uses_them(source, has_tokenizer, tmp_path):
    api.train(keys(tmp_path, "data.valid_fraction=0"), data=source)
    assert (saved_tokenizer(tmp_path) is not None) == has_tokenizer


@pytest.mark.parametrize("write", [ids_file, indexed])
def test_ids_that_the_named_tokenizer_lacks_are_refused(write, tmp_path):
    run = keys(tmp_path, f"data.train={write(tmp_path, documents(1000))}", "model.vocab=1000")
    assert "but the run's tokenizer has 257 tokens" in refusal("train", *run, "data.tokenizer=bytes")
    hdtrain("preview", *run, "data.tokenizer=none")


def test_text_is_not_read_as_bytes_beside_unnamed_ids(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": line} for line in LINES])
    blend = f"data.train=[{text},{ids_file(tmp_path, documents(200))}]"
    assert "a.jsonl holds text, but the run has no tokenizer" in refusal("train", *keys(tmp_path, blend))


def test_a_later_stage_does_not_give_bytes_to_a_model_of_unnamed_ids(tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": line} for line in LINES])
    run = keys(tmp_path, f"data.train={text}", f"stages.hd2.data.train={ids_file(tmp_path, documents(200))}")[1:]
    assert "ids of an unnamed tokenizer" in refusal("train", "+stage=hd4", *run)


@pytest.mark.parametrize(("end", "is_foreign"), [(2, True), (256, False), (ord("\n"), False)])
def test_another_tokenizers_end_token_is_refused(end, is_foreign, tmp_path):
    data = indexed(tmp_path, [[*line.encode(), end] for line in LINES])
    outcome = hdtrain("preview", *keys(tmp_path, f"data.train={data}", "data.tokenizer=bytes"), check=False)
    assert outcome.status == is_foreign and ("ends its documents with the id 2" in outcome.err) == is_foreign


@pytest.mark.parametrize("shift", [0, 128])
def test_ids_must_be_those_of_the_text_beside_them(shift, tmp_path):
    rows = [{"text": line, "input_ids": [(byte + shift) % 256 for byte in line.encode()]} for line in LINES]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    outcome = hdtrain("prepare", path, "--tokenizer=bytes", f"--output={tmp_path}/out", check=False)
    assert outcome.status == bool(shift) and ("are not what this tokenizer makes" in outcome.err) == bool(shift)


def test_a_run_that_began_with_foreign_ids_goes_on(tmp_path, monkeypatch):
    run = keys(tmp_path, f"data.train={ids_file(tmp_path, documents(1000))}", "model.vocab=1000")
    with monkeypatch.context() as earlier:
        earlier.setattr(feeding, "beyond_tokenizer", lambda *arguments: None)
        earlier.setattr(feeding, "_holds_unnamed_ids", lambda *arguments: False)
        hdtrain("train", *run)
    assert "the run's tokenizer has 257 tokens" in hdtrain("train", *run, "train.steps=2").err
    ids_file(tmp_path, documents(999))
    assert "the run's tokenizer has 257 tokens" in refusal("train", *run, "train.steps=3")
