import pytest

from hdtrain.data.read.listing import Listing
from hdtrain.data.read.splits import TRAIN, VALIDATION
from tests.data.support import byte_tokens, megatron_reads, stage_data, write_indexed
from tests.support.commands import hdtrain, write_jsonl

# The files for training, the one for validation, and the others.
LAYOUTS = [
    (["data/train-00000-of-00001.parquet"], "data/validation-00000-of-00001.parquet", ["data/test-00000.parquet"]),
    (["train/data-00000.arrow"], "test/data-00000.arrow", ["train/cache-1f.arrow", "dataset_dict.json"]),
    (["contest.jsonl", "train_sft.jsonl"], "dev.jsonl.gz", ["test_sft.jsonl", "en/Eval2.json"]),
    (["wiki.train.txt"], "wiki.valid.txt", ["wiki.test.txt"]),
    (["train.csv"], "val.csv", ["README.md"]),
    (["train/a.md", "train/test.md"], "test/a.md", []),
    (["a.jsonl"], None, ["test.jsonl", "index.csv"]),
    (["dev-guide.txt", "library/test.rst.txt", "test_a.py", "tests/b.py", "train.py"], None, []),
]


@pytest.mark.parametrize(("train", "valid", "others"), LAYOUTS)
def test_a_search_finds_the_wanted_split_alone(train, valid, others, tmp_path):
    folder = tmp_path / "test"  # what is above the search says nothing
    for name in filter(None, [*train, valid, *others]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert Listing([str(folder)], wanted=TRAIN).files == [folder / name for name in train]
    if valid:
        assert Listing([str(folder)], wanted=VALIDATION).files == [folder / valid]
        assert Listing([str(folder / valid)], wanted=TRAIN).files == [folder / valid]
        assert folder / valid not in Listing([f"{folder}/**"], wanted=TRAIN).files


def letters(samples):
    return {chr(token) for sample in samples for token in sample.tokens[sample.real] if token < 256}


def test_validation_text_is_left_out_of_a_search_for_training_text(tmp_path):
    for name in "abc":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name * 40}])
    keys = f"data.train={tmp_path}", f"data.valid={tmp_path}/b.jsonl", f"data.valid_sets.c={tmp_path}/c.jsonl"
    data = stage_data(tmp_path / "run", *keys)
    assert (letters(data.blend({}).take(20)), letters(data.validation)) == ({"a"}, {"b"})


def test_a_glob_of_prefixes_is_split_too(tmp_path):
    for name in ("train", "valid", "test"):
        write_indexed(tmp_path / f"web_{name}", byte_tokens([name[-1] * 40]), 257)
    data = stage_data(tmp_path / "run", f"data.train={tmp_path}/web_*", f"data.valid={tmp_path}/web_*")
    assert (letters(data.blend({}).take(20)), letters(data.validation)) == ({"n"}, {"d"})


def test_a_column_may_name_the_split_and_a_shell_may_name_every_file(tmp_path):
    rows = [{"text": split, "split": split} for split in ("train", "test", "validation")]
    paths = [write_jsonl(tmp_path / name, rows) for name in ("train.jsonl", "test.jsonl")]
    outcome = hdtrain("prepare", *paths, "--tokenizer=bytes", f"--output={tmp_path}/out")
    assert megatron_reads(tmp_path / "out") == byte_tokens(["train", "train", "test", "validation"])
    assert f"though named as a test or validation split: {paths[1]}" in outcome.err
    assert 'as their "split" is test: 1' in outcome.err
