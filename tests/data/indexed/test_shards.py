"""A corpus that is prepared in shards, against the same one prepared whole."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from hdtrain.data.indexed.shards import shares
from hdtrain.data.loader import packing
from hdtrain.errors import UserError
from tests.data.support import byte_tokens, megatron_reads, stage_data, with_semicolon
from tests.support.commands import file_stamps, hdtrain, metrics, refusal, small_run, write_jsonl
from tests.support.sabotage import STEP, Before, assert_same_run

FILES = [30, 0, 0, 5, 41, 1, 17]  # documents
TEXTS = [[f"{file}:{at} " * (1 + at * 7 % 9) for at in range(count)] for file, count in enumerate(FILES)]


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    for at, texts in enumerate(TEXTS):
        write_jsonl(Path(f"text/{at}.jsonl"), [{"text": text, "title": text[:2]} for text in texts])


def command(*options, output="data/web"):
    return ["prepare", "text", "--tokenizer=bytes", f"--output={output}", *options]


def make(count, *options, only=None, output="data/web"):
    return [hdtrain(*command(f"--shard={at}/{count}", *options, output=output)).err for at in only or range(count)]


def batches(data):
    samples = [*data.blend({}).take(600), *data.validation]
    return [(sample.tokens.tolist(), sample.targets.tolist(), list(sample.lengths)) for sample in samples]


def reading(name, *overrides):
    return stage_data("run", f"data.train={name}", "data.valid_fraction=0.1", *overrides)


def test_shares_take_each_file_once_and_are_balanced():
    random = np.random.RandomState(0)
    for _ in range(300):
        sizes = (random.pareto(1, random.randint(1, 60)) * 100).astype(int).tolist()
        count = random.randint(1, len(sizes) + 1)
        parts = [sizes[share] for share in shares(sizes, count)]
        assert len(parts) == count and all(parts) and [size for part in parts for size in part] == sizes
    sizes = random.randint(1, 1000, 5000).tolist()
    assert max(sum(sizes[share]) for share in shares(sizes, 100)) < sum(sizes) / 100 + max(sizes)
    assert shares([9, 1, 1, 1, 6], 2) == [slice(0, 1), slice(1, 5)]


def test_the_batches_are_those_of_the_unsharded_corpus_for_any_number(monkeypatch):
    monkeypatch.setattr(packing, "SHARD_TOKENS", 500)
    hdtrain(*command(output="whole"))
    expected, fingerprints = batches(reading("whole")), set()
    for count in (1, 3, 7):  # two of the seven are empty
        make(count, output=f"of{count}")
        data = reading(f"of{count}")
        assert batches(data) == expected
        fingerprints |= set(data.blend({}).position()["sources"])
    assert len(fingerprints) == 1
    read = [document for at in range(3) for document in megatron_reads(f"of3.shards/{at:05}")]
    assert read == byte_tokens([text for texts in TEXTS for text in texts])
    assert json.loads(Path("whole.meta").read_text())["format"] == 1  # earlier releases read it

    Path("text/5.jsonl").write_text('{"text": "5:1 "}\n')
    make(3, output="edited")
    assert reading("edited").corpora[0].fingerprint not in fingerprints


NAMES = [
    "data/web",
    "data/web.shards/",
    "data",
    "'data/*'",
    "'data/**'",
    "'data/we?'",
    "'data/*.idx'",
    "'data/*/*.bin'",
]


def test_every_name_of_the_set_is_one_source_and_refuses_a_gap():
    make(4, only=[1])
    for name in NAMES:
        with pytest.raises(UserError, match=r"data/web lacks 3 of its 4 shards \(missing or unfinished: shards 0, 2-3"):
            reading(name)
    make(4)
    expected = batches(reading("data/web"))
    for name in NAMES[1:]:
        data = reading(name)
        assert len(data.corpora) == 1 and batches(data) == expected
    with pytest.raises(UserError, match="matches only some shards of data/web"):
        reading("'data/web.shards/0000[01].bin'")
    blended = reading("[3,data/web,1,text/0.jsonl]", "data.valid_sets.web=data/web")
    assert "75.0% of the stage" in next(blended.describe()) and list(blended.validation_sets) == ["web"]


def test_each_command_refuses_a_gap_and_the_remedy_that_it_names_works(tmp_path):
    make(3, only=[0, 2])
    run = small_run(tmp_path / "run", "data/web", "+stage=hd1", "train.steps=2")
    for name, *options in (["train"], ["preview"], ["plan"], ["submit", "--dry-run", "cluster=cpu"]):
        message = refusal(name, *run, *options)
        assert "missing or unfinished: shard 1)" in message
    hdtrain(*shlex.split(message.rpartition(": hdtrain ")[2]))
    hdtrain("train", *run)
    hdtrain("train", *small_run(tmp_path / "raw", "text", "+stage=hd1", "train.steps=2"))
    ours, raw = ([line["loss"] for line in metrics(tmp_path / name / "hd1")] for name in ("run", "raw"))
    assert ours == raw


def stopped_at_step_2(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setenv("HDTRAIN_STOP_FILE", "stop")
        Before(STEP, 2, Path("stop").touch)(patch.setattr)
        assert "Stopped" in hdtrain("train", *arguments).err


def test_a_run_keeps_its_place_when_the_set_is_made_again_with_another_number(monkeypatch):
    run, undisturbed = (small_run(name, "data/web", "+stage=hd1", "train.steps=4") for name in ("run", "undisturbed"))
    make(3)
    hdtrain("train", *undisturbed)
    stopped_at_step_2(monkeypatch, *run)
    make(5, "--overwrite")
    hdtrain("train", *run)
    assert_same_run(Path("run"), Path("undisturbed"))


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".meta"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 40)], ids=["missing", "cut"])
def test_a_repeated_command_redoes_only_what_is_unfinished(suffix, harm):
    make(3)
    expected, before = batches(reading("data/web")), file_stamps(Path("data"))
    harm(f"data/web.shards/00001{suffix}")
    left = Path(f"data/web.shards/.00001.{'0' * 32}.partial")  # as a kill leaves it
    left.mkdir()
    with pytest.raises(UserError, match="unfinished: shard 1"):
        reading("data/web")
    assert ["finished already" in said for said in make(3)] == [True, False, True]
    changed = {path.stem for path, stamp in file_stamps(Path("data")).items() if before[path] != stamp}
    assert changed == {"web", "00001"} and not left.exists() and batches(reading("data/web")) == expected


def test_shards_that_were_made_in_other_ways_are_never_mixed():
    make(3, only=[0, 2])
    with_semicolon("").save(Path("other"))
    changes = {"--text-field": ["--text-field=title"], "tokenizer": ["--tokenizer=other"]}
    for what, options in changes.items():
        assert f"a change in: {what}." in refusal(*command("--shard=1/3", *options))
    assert "number of shards (3, now 2)" in refusal(*command("--shard=1/2"))
    Path("text/5.jsonl").write_text(Path("text/5.jsonl").read_text().replace("5:0", "5:1"))  # of the same size
    assert "input files" in refusal(*command("--shard=1/3"))
    make(3, "--overwrite", only=[1])
    with pytest.raises(UserError, match="made from other inputs or options: shards 0, 2"):
        reading("data/web")
    assert ["finished already" in said for said in make(3)] == [False, True, False]
    assert batches(reading("data/web")) == batches(reading("text"))
    make(2, "--overwrite")
    assert not list(Path("data").rglob("00002*")) and batches(reading("data/web")) == batches(reading("text"))


def test_a_copy_of_the_inputs_gives_the_same_set_and_a_set_can_be_moved():
    make(2, only=[0])
    shutil.copytree("text", "elsewhere")
    hdtrain("prepare", "elsewhere", "--tokenizer=bytes", "--output=data/web", "--shard=1/2")
    os.rename("data/web.shards", "moved.shards")
    assert batches(reading("moved")) == batches(reading("text"))


@pytest.mark.parametrize("inputs", ["text", "text/*", "text/**"])
def test_shards_among_their_inputs_are_not_read_as_text(inputs):
    for at in range(2):
        hdtrain("prepare", inputs, "--tokenizer=bytes", "--output=text/web", f"--shard={at}/2")
        Path("text/web.shards/slurm").mkdir(exist_ok=True)
        Path("text/web.shards/slurm/00000.log").write_text("a long log " * 1000)
    assert batches(reading("text/web")) == batches(reading("text"))


def test_shards_of_a_bucket_are_those_of_the_same_files_on_disk(bucket):
    url = bucket.upload("text", "text")
    make(1, output="copied")
    bucket.upload("copied.shards", "text/copied.shards")
    arguments = ["--tokenizer=bytes", "--output=data/web"]
    for at, name in enumerate((url, f"{url}/*", f"{url}/**")):
        hdtrain("prepare", name, *arguments, f"--shard={at}/3")
    assert batches(reading("data/web")) == batches(reading("text"))
    bucket.write("text/5.jsonl", Path("text/5.jsonl").read_text().replace("5:0", "5:1"))
    assert "input files" in refusal("prepare", url, *arguments, "--shard=0/3")


def test_mistakes_in_the_command():
    for shard in ("3/3", "1/0", "0/0", "1", "-1/3", "a/b"):
        assert "Write I/N" in refusal(*command(f"--shard={shard}"))
    assert "the inputs have 7" in refusal(*command("--shard=0/8"))
    assert "Add --submit" in refusal("prepare", "cluster.time=1:00:00", *command("--shard=0/2")[1:])
    assert not Path("data").exists()
    assert 'no "body" field' in refusal(*command("--shard=0/2", "--text-field=body"))
    make(2)  # nothing was finished, so nothing needs --overwrite
    assert "has shards of that name" in refusal(*command("--overwrite"))
    hdtrain(*command(output="whole"))
    assert "is an unsharded corpus" in refusal(*command("--shard=0/2", output="whole"))
    shutil.copytree("data/web.shards", "whole.shards")
    with pytest.raises(UserError, match=r"Both whole\.idx and whole\.shards"):
        reading("whole")
    hdtrain("prepare", "text/1.jsonl", "--tokenizer=bytes", "--output=empty", "--shard=0/1")
    with pytest.raises(UserError, match="empty holds no text"):
        reading("empty")
    Path("data/web.shards/shards.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="needs a newer hdtrain"):
        reading("data/web")


def test_a_source_names_its_own_text_field():
    def seen(samples):
        return {bytes(token for token in sample.tokens[sample.real].tolist() if token < 256) for sample in samples}

    write_jsonl(Path("a.jsonl"), [{"text": "t" * 15, "body": "b" * 15, "code": "c" * 15}] * 30)
    data = stage_data(
        "run",
        "data.train=[a.jsonl,{path:a.jsonl,text_field:body}]",
        "data.valid={path:a.jsonl,text_field:code}",
        "data.valid_sets.own=[{path:a.jsonl,text_field:body}]",
    )
    assert seen(data.blend({}).take(10)) == {b"t" * 15, b"b" * 15}
    assert seen(data.validation) == {b"c" * 15} and seen(data.validation_sets["own"]) == {b"b" * 15}
    with pytest.raises(UserError, match=r"set the text_field of its \{path: …\} entry to text"):
        reading("[{path:a.jsonl,text_field:content}]")
    make(1)
    with pytest.raises(UserError, match="tokenised already"):
        reading("[{path:data/web,text_field:body}]")
    with pytest.raises(UserError, match="Take out the text_field"):
        reading("[{path:a.jsonl,text_field:body}]", "data.chat=true")
