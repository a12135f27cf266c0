"""Distillation, DPO and Muon go on from a checkpoint to the bit: in one process, and on two ranks."""

import json
import shutil

import pytest

from tests.support.commands import hdtrain, metrics, small_run, write_jsonl
from tests.support.processes import run_module
from tests.support.sabotage import EXPERT_BIAS, assert_same_run

LAYOUTS = {
    "alone": [],
    "tp2-ep2": ["parallel.tp=2", "parallel.ep=2", "train.precision=bf16"],
    "pp2": ["parallel.pp=2"],
}


@pytest.fixture(scope="module")
def commands(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("resuming")
    hdtrain("train", "+stage=hd2", *small_run(folder / "base", corpus, *EXPERT_BIAS, "train.steps=2"))
    pairs = [{"prompt": f"{n}:", "chosen": "yes" * (n % 3), "rejected": "no"} for n in range(60)]
    own = {
        "distill": ["+stage=distill", f"distill.teacher={folder}/base/hd1"],
        "dpo": ["+stage=dpo", f"data.train={write_jsonl(folder / 'pairs.jsonl', pairs)}"],
        "muon": ["+stage=hd4", "optim.name=muon"],
    }
    common = f"init.checkpoint={folder}/base/hd2", "train.steps=3", "checkpoint.every=2", "optim.lr=1e-3"
    return lambda root: [["train", *small_run(root / name, corpus, *common, *keys)] for name, keys in own.items()]


@pytest.mark.parametrize(
    ("layout", "fuse"),
    [
        ("alone", "off"),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in (("tp2-ep2", "off"), ("pp2", "off"), ("alone", "on"))
        ),
    ],
)
def test_a_resumed_run_is_the_undisturbed_one(layout, fuse, commands, tmp_path):
    def train_all(root):
        all_commands = [[*command, *LAYOUTS[layout], f"train.fuse={fuse}"] for command in commands(root)]
        if layout == "alone":
            return "".join(hdtrain(*command).err for command in all_commands)
        (tmp_path / "commands.json").write_text(json.dumps(all_commands))
        return run_module(2, "tests.support.several_runs", tmp_path / "commands.json")

    train_all(tmp_path / "whole")
    for last in list(shutil.copytree(tmp_path / "whole", tmp_path / "resumed").glob("*/*/step_0000003")):
        shutil.rmtree(last)
    train_all(tmp_path / "resumed")
    for name in ("distill", "dpo", "muon"):
        assert_same_run(tmp_path / "resumed" / name, tmp_path / "whole" / name)
    assert metrics(tmp_path / "whole/dpo/dpo")[-1]["valid_objective/accuracy"] > 0
