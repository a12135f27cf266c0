import pytest

from hdtrain.checkpoint.manifest import Manifest, checkpoints
from hdtrain.partition.checkpoint_size import checkpoint_size, kept_checkpoints
from tests.support.commands import hdtrain, small_run
from tests.support.sabotage import all_that_is_saved

MILESTONES = "train.steps=7", "checkpoint.every=1", "checkpoint.milestone_every=4", "checkpoint.milestones=[1,4,9]"


@pytest.mark.parametrize(
    ("keys", "width"),
    [(MILESTONES, 4), (("train.steps=1", "train.precision=bf16", "optim.name=muon", "optim.frozen=[head]"), 2)],
)
def test_the_size_and_the_count_are_those_of_real_checkpoints(keys, width, tmp_path, corpus):
    hdtrain("train", *small_run(tmp_path, corpus, "+stage=hd2", "train.progressive=false", *keys))
    kept = checkpoints(tmp_path / "hd2")
    config = Manifest.read(kept[-1]).config
    stored = sum(tensor.nbytes for tensor in all_that_is_saved(tmp_path / "hd2").values())
    assert checkpoint_size(config, width).total == pytest.approx(stored, rel=0.002)
    assert kept_checkpoints(config) == len(kept)
