import os
import pickle

import pytest
import torch
from megatron.core import dist_checkpointing

from hdtrain.checkpoint.reader import EXP_AVG, WEIGHTS
from tests.support.commands import hdtrain, refusal, saved_tensors, small_run, write_jsonl
from tests.support.sabotage import flip_a_byte


@pytest.fixture
def checkpoint(tmp_path, corpus):
    hdtrain("train", "+stage=hd1", *small_run(tmp_path, corpus, "train.steps=1"))
    return tmp_path / "hd1/step_0000001"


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


def test_loading_runs_no_code_of_the_checkpoint(checkpoint, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (checkpoint / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(Exception, match="mkdir, which no checkpoint needs"):
        saved_tensors(checkpoint)
    assert not (tmp_path / "ran").exists()


def test_an_index_that_python_3_13_wrote_opens(checkpoint):
    expected, index = saved_tensors(checkpoint), checkpoint / ".metadata"
    as_text = pickle.dumps(pickle.loads(index.read_bytes()), protocol=3)
    assert b"cpathlib\nPosixPath" in as_text
    index.write_bytes(as_text.replace(b"cpathlib\n", b"cpathlib._local\n"))
    torch.testing.assert_close(dict(saved_tensors(checkpoint)), dict(expected), atol=0, rtol=0)
