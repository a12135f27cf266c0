import json
import os
import pickle
import shutil

import pytest
import torch
from megatron.core import dist_checkpointing

from hdtrain.checkpoint.files import write_indexes
from hdtrain.checkpoint.index import Chunk, Index, packed
from hdtrain.checkpoint.migrations import MegatronIndex
from hdtrain.checkpoint.reader import EXP_AVG, WEIGHTS
from tests.support.commands import ROOT, hdtrain, refusal, saved_tensors, small_run, write_jsonl
from tests.support.sabotage import flip_a_byte


@pytest.fixture
def checkpoint(tmp_path, corpus):
    hdtrain("train", "+stage=hd1", *small_run(tmp_path, corpus, "train.steps=1"))
    return tmp_path / "hd1/step_0000001"


@pytest.fixture
def released(tmp_path):
    """It has Megatron's index alone."""
    return shutil.copytree(ROOT / "tests/parallel/format-1/hd2/step_0000002", tmp_path / "step_0000002")


def test_megatron_reads_what_we_write(checkpoint, one_rank):
    assert dist_checkpointing.core.check_is_distributed_checkpoint(str(checkpoint))
    loaded = dist_checkpointing.load_plain_tensors(str(checkpoint))
    for prefix, section in ((WEIGHTS, None), (EXP_AVG, EXP_AVG)):
        for key, value in saved_tensors(checkpoint, section).items():
            assert torch.equal(loaded[prefix + key], value)


def test_a_flipped_byte_is_detected(checkpoint, tmp_path):
    (path,) = checkpoint.glob("*.distcp")
    flip_a_byte(path)
    assert f"{path} is damaged" in refusal("score", checkpoint, write_jsonl(tmp_path / "d.jsonl", [{"text": "ab"}]))


def test_loading_runs_no_code_of_the_checkpoint(released, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (released / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(Exception, match="mkdir, which no checkpoint needs"):
        saved_tensors(released)
    assert not (tmp_path / "ran").exists()


def test_an_index_that_python_3_13_wrote_opens(released):
    expected, index = saved_tensors(released), released / ".metadata"
    as_text = pickle.dumps(pickle.loads(index.read_bytes()), protocol=3)
    assert b"cpathlib\nPosixPath" in as_text
    index.write_bytes(as_text.replace(b"cpathlib\n", b"cpathlib._local\n"))
    torch.testing.assert_close(dict(saved_tensors(released)), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize(
    "boxes",
    [
        [((0, 0), (2, 4))],
        [((0, 0), (4, 4)), ((0, 0), (4, 4))],
        [((0, 0), (3, 4)), ((2, 0), (1, 4))],
        [((0, 0), (2, 4)), ((2, 0), (2, 2)), ((2, 1), (2, 2))],
    ],
    ids=["a gap", "twice", "a gap and as much overlap in rows", "and in columns"],
)
def test_slices_that_do_not_tile_their_tensor_are_never_saved(boxes, tmp_path):
    with pytest.raises(RuntimeError, match="slices of w do not tile"):
        write_indexes(tmp_path, [packed([Chunk("w", "float32", (4, 4), *box, "file", 0, 1)]) for box in boxes])


def test_both_indexes_say_the_same_of_thousands_of_tensors(tmp_path):
    chunks = [
        Chunk(f"t{at // 2}", "float32", [4, at // 2 + 1], [at % 2 * 2, 0], [2, at // 2 + 1], f"f{at % 2}", at, 7)
        for at in range(6000)
    ]
    write_indexes(tmp_path, [packed(chunks[0::2]), packed(chunks[1::2])])
    for index in (Index(tmp_path), MegatronIndex(tmp_path)):
        found = [chunk for at in range(3000) for chunk in index.chunks(f"t{at}")]
        assert json.dumps(found) == json.dumps(chunks)
