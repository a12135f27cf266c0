"""Runs with LoRA, from a base to an export."""

import math
import shutil

import numpy as np
import pytest
import torch

import hdtrain as api
from hdtrain.checkpoint.reader import MASTER
from hdtrain.data.sample import pack
from hdtrain.model.batch import Batch
from hdtrain.model.loss import Logits
from hdtrain.spec.lora import A, B, is_adapter
from hdtrain.step.trainer import Trainer
from tests.support.commands import SMALL, hdtrain, metrics, refusal, saved_tensors, small_run, write_jsonl
from tests.support.hf import load_export, logprobs
from tests.support.processes import Ranks
from tests.support.sabotage import EXPERT_BIAS, all_that_is_saved, assert_same_run

LORA = ("lora.rank=4", "lora.alpha=8", "optim.lr=1e-2")
IDS = list(b"the value of the object")


def from_base(base, folder, corpus, *overrides):
    shared = [each for each in SMALL if not each.startswith("model.")]
    return [*shared, f"init.checkpoint={base}", f"run.dir={folder}", f"data.train={corpus}", *overrides]


class Scores(api.Callback):
    """By the model as it trains, with its adapters beside its weights."""

    @torch.no_grad()
    def on_step(self, metrics):
        self.last = self.stage.model[0](Batch([pack([np.array(IDS)], len(IDS))]), Logits.logprobs)[:-1]


@pytest.fixture(scope="module")
def base(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("base")
    hdtrain("train", *small_run(folder, corpus, "+stage=hd1", "train.steps=3", *EXPERT_BIAS))
    return folder / "hd1"


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory, corpus):
    folder, scores = tmp_path_factory.mktemp("lora"), Scores()
    run = from_base(
        base, folder, corpus, "+stage=hd4", *LORA, "train.steps=3", "checkpoint.every=1", "checkpoint.keep=9"
    )
    api.train(run, callbacks=[scores])
    return folder, run, scores.last


def test_only_adapters_tables_and_the_head_move_and_have_state(base, trained):
    before, after = all_that_is_saved(base), all_that_is_saved(trained[0] / "hd4")
    for key, value in after.items():
        trains = is_adapter(key) or "embedding." in key or key.endswith(".head")
        assert trains or (key.startswith("model.") and torch.equal(value, before[key])), key
        assert not trains or (value.any() and not torch.equal(value, before.get(key, 0 * value))), key


def test_adapters_start_as_no_change_and_go_on_through_growth(base, trained, tmp_path, corpus):
    hdtrain("train", *from_base(base, tmp_path / "new", corpus, "+stage=hd1", *LORA, "train.steps=0"))
    torch.testing.assert_close(dict(saved_tensors(tmp_path / "new/hd1")), dict(saved_tensors(base)), atol=0, rtol=0)

    hd2 = trained[0] / "hd2"
    hdtrain("train", *from_base(hd2, tmp_path / "grown", corpus, "+stage=hd4", *LORA, "train.steps=0"))
    before, after = all_that_is_saved(hd2), all_that_is_saved(tmp_path / "grown/hd4")
    assert all(torch.equal(after[key], value) for key, value in before.items())


def test_it_resumes_to_the_bit(trained, tmp_path):
    folder, run, _ = trained
    shutil.copytree(folder, tmp_path / "run")
    for gone in ("hd4", "hd2/step_0000003"):
        shutil.rmtree(tmp_path / "run" / gone)
    hdtrain("train", *run, f"run.dir={tmp_path}/run", "optim.offload=true")
    assert_same_run(tmp_path / "run", folder)


def test_the_export_is_merged_and_equals_the_trainer(trained, base, tmp_path):
    folder, _, expected = trained
    hdtrain("export", folder / "hd4", tmp_path / "export")
    model = load_export(tmp_path / "export")
    assert not any("lora" in name for name in model.state_dict())
    torch.testing.assert_close(logprobs(model, IDS), expected, atol=1e-5, rtol=0)
    moved = saved_tensors(tmp_path / "export")["layers.0.q"] - saved_tensors(base)["layers.0.q"]
    assert torch.linalg.matrix_rank(moved, atol=1e-6) == 4


@pytest.mark.parametrize("change", ["lora.rank=0", "lora.rank=2", "lora.alpha=4", "lora.targets=[q]"])
def test_other_settings_start_from_the_merged_weights(change, trained, tmp_path, corpus):
    source = trained[0] / "hd4"
    run = from_base(source, tmp_path, corpus, "+stage=hd4", *LORA, change, "train.steps=0")
    assert "merged into their weights" in hdtrain("train", *run).err
    torch.testing.assert_close(dict(saved_tensors(tmp_path / "hd4")), dict(saved_tensors(source)), atol=0, rtol=0)


def test_it_goes_on_as_a_full_run_whose_adam_starts_afresh(trained, tmp_path):
    """Adam's first step moves every weight by the learning rate. With a wrong count, it would not."""
    folder, run, _ = trained
    shutil.copytree(folder, tmp_path / "run")
    plain = "optim.weight_decay=0", "optim.final_lr_factor=1", "optim.eps=1e-12"
    hdtrain("train", *run, f"run.dir={tmp_path}/run", "lora.rank=0", "stages.hd4.train.steps=4", *plain)
    after = all_that_is_saved(tmp_path / "run/hd4")
    assert not any(map(is_adapter, after))
    moved = (after["model.layers.0.q"] - saved_tensors(folder / "hd4")["layers.0.q"]).abs()
    assert moved.median().item() == pytest.approx(metrics(tmp_path / "run/hd4")[-1]["lr"], rel=1e-3)


def test_in_bf16_the_merge_is_of_the_master_adapters(base, tmp_path, corpus):
    hdtrain("train", *from_base(base, tmp_path, corpus, "+stage=hd1", *LORA, "train.steps=2", "train.precision=bf16"))
    saved, key = all_that_is_saved(tmp_path / "hd1"), "layers.1.experts.0.up"
    assert MASTER + key not in saved and saved["model." + key].dtype == torch.bfloat16
    expected = saved["model." + key] + 2 * saved[MASTER + key + B] @ saved[MASTER + key + A]
    torch.testing.assert_close(saved_tensors(tmp_path / "hd1")[key], expected, atol=1e-7, rtol=0)


def dpo_run(source, folder, *overrides):
    words = ["the cat", "a list", "of the", "is not", "object", "value"]
    pairs = [{"prompt": one, "chosen": f" {other}", "rejected": " no"} for one in words for other in words]
    data = write_jsonl(folder.with_suffix(".jsonl"), pairs)
    return from_base(source, folder, data, "+stage=dpo", *LORA, "train.steps=3", "checkpoint.every=1", *overrides)


def test_dpo_keeps_one_copy_of_the_base_and_trains_as_with_two(trained, tmp_path, monkeypatch):
    source, shared, step = trained[0] / "hd4", [], Trainer.step

    def noting(trainer, *arguments):
        own = {parameter.data_ptr() for parameter in trainer.chunks[0].parameters()}
        reference = trainer.reference_chunks[0].named_parameters()
        shared.append({name: parameter.data_ptr() in own for name, parameter in reference})
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", noting)
    hdtrain("train", *dpo_run(source, tmp_path / "one"))
    shutil.copytree(tmp_path / "one", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/dpo/step_0000003")
    hdtrain("train", *dpo_run(source, tmp_path / "one"), f"run.dir={tmp_path}/resumed")
    assert len(shared) == 4
    trains = "embedding", "head.weight"
    assert all(is_shared != name.startswith(trains) for each in shared for name, is_shared in each.items())
    assert_same_run(tmp_path / "resumed", tmp_path / "one")

    monkeypatch.setattr("hdtrain.training.reference._identity", id)
    hdtrain("train", *dpo_run(source, tmp_path / "one"), f"run.dir={tmp_path}/two")
    assert not any(shared[-1].values())
    assert_same_run(tmp_path / "two", tmp_path / "one")
    first, *_, last = (line["loss"] for line in metrics(tmp_path / "one/dpo"))
    assert first == pytest.approx(math.log(2), abs=1e-6) and last < first - 0.01


def test_a_reference_with_other_weights_shares_only_what_is_equal(trained, base, tmp_path):
    hdtrain("train", *dpo_run(trained[0] / "hd4", tmp_path / "run", f"train.reference={base}"))
    assert abs(metrics(tmp_path / "run/dpo")[0]["loss"] - math.log(2)) > 1e-3


@pytest.mark.parametrize("layout", ["parallel.tp=2", "parallel.ep=2", "parallel.pp=2"])
def test_it_resumes_in_another_layout(layout, trained, tmp_path):
    folder, run, _ = trained
    shutil.copytree(folder, tmp_path / "run")
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"run/hd4/step_000000{step}")
    Ranks(2, [*run, f"run.dir={tmp_path}/run", layout], tmp_path / "log").succeed()
    ours, theirs = ([line["loss"] for line in metrics(each / "hd4")] for each in (tmp_path / "run", folder))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert saved_tensors(tmp_path / "run/hd4").keys() == saved_tensors(folder / "hd4").keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.rank=-1"], "cannot be negative"),
        (["lora.rank=4", "lora.alpha=0"], "must be above 0"),
        (["lora.rank=100000"], "no weight of this model has a rank above"),
        (["lora.rank=4", "lora.targets=[query]"], "choose from: attention, mlp, experts, q, k, v"),
        (["lora.rank=4", "lora.targets=[router]"], "lora.targets has 'router'"),
        (["lora.rank=4", "lora.targets=[]"], "no such projection"),
        (["lora.rank=4", "model=tiny-dense", "lora.targets=[experts]"], "no such projection"),
    ],
)
def test_mistakes_are_named(overrides, message):
    assert message in refusal("plan", "+stage=hd4", *overrides)
