import pytest

from hdtrain.checkpoint.manifest import Manifest, checkpoints
from hdtrain.config.compose import compose
from hdtrain.config.durability import Save
from hdtrain.partition.checkpoint_size import checkpoint_size, disk_use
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
    assert disk_use(config, width, hours=0).checkpoints == len(kept)


@pytest.mark.parametrize("hours", [0.2, 5, 170])
@pytest.mark.parametrize("keys", ["", "keep=5", "milestone_every=700", "every=0", "every=7 minutes=0"])
def test_the_strides_give_what_every_save_does(hours, keys):
    config = compose(["+stage=hd1", "train.steps=5000", *(f"checkpoint.{key}" for key in keys.split())])
    policy, held, most = config.checkpoint, [], 0
    for step in range(1, 5001):
        waited = (step - (held[-1].step if held else 0)) * hours * 60 / 5000
        is_due = 0 < policy.minutes <= waited or (policy.every and step % policy.every == 0)
        if is_due or policy.is_milestone(step) or step == 5000:
            held.append(Save(step, step * hours / 5000, policy.is_milestone(step)))
            most, held = max(most, len(held)), policy.kept(held, is_finished=step == 5000)
    use, size = disk_use(config, 4, hours), checkpoint_size(config, 4).written
    assert (use.checkpoints, use.peak // size) == (len(held), most)
