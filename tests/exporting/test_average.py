import shutil
from dataclasses import replace

import pytest
import torch

import hdtrain as api
from hdtrain.checkpoint.manifest import Manifest, checkpoints, checksum
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.exporting import average, command
from tests.hf.test_small_update import assert_keeps, layer_matrices, learnt, train
from tests.support.commands import hdtrain, refusal, saved_tensors
from tests.support.hf import save_random_model

KEPT = ["train.steps=4", "checkpoint.every=1", "checkpoint.keep=4"]
KINDS = {
    "bf16": ["train.precision=bf16", "optim.lr=0.02", "optim.frozen=[embeddings]"],
    "lora": ["lora.rank=4", "lora.alpha=12", "optim.lr=0.02", "optim.frozen=[embeddings]"],
    "small": ["train.precision=bf16", "optim.lr=3e-5"],
}


@pytest.fixture(scope="module")
def stages(tmp_path_factory, corpus):
    base = tmp_path_factory.mktemp("average") / "base"
    save_random_model(base, "llama", torch.bfloat16, hidden_size=64, intermediate_size=128, num_hidden_layers=2)
    load_tokenizer("bytes").save(base)
    return {"base": base} | {
        kind: train("hd2", base, base.parent / kind, corpus, *KEPT, *keys) for kind, keys in KINDS.items()
    }


@pytest.fixture
def stage(stages, tmp_path):
    return shutil.copytree(stages["bf16"], tmp_path / "run/hd2")


def mean_of(stage, *steps):
    members = [learnt(stage / f"step_{step:07d}") for step in steps]
    return {key: torch.stack([each[key] for each in members]).mean(0) for key in members[0]}


def assert_is(out, expected):
    found = {key: values.double() for key, values in saved_tensors(out).items()}
    torch.testing.assert_close(found, expected, atol=2e-7, rtol=2e-7)


@pytest.mark.parametrize("kind", ["bf16", "lora"])
def test_it_is_the_mean_of_the_merged_master_weights(kind, stages, tmp_path):
    said = hdtrain("export", stages[kind], tmp_path / "out", "--average=3", "--dtype=fp32").err
    assert "Averaging steps 2, 3, 4 " in said and "differ from the trainer's by" in said
    assert_is(tmp_path / "out", mean_of(stages[kind], 2, 3, 4))
    found, base = saved_tensors(tmp_path / "out"), saved_tensors(stages["base"])
    assert torch.equal(found["embedding.1"], base["embedding.0"].float())
    assert "the mean of steps 2, 3, 4.** That mean was not evaluated" in (tmp_path / "out/README.md").read_text()


def test_a_frozen_tensor_in_float32_keeps_its_bits():
    values = torch.cat([torch.randn(1000, generator=torch.Generator().manual_seed(0)), torch.tensor([0.0, -0.0])])

    class Frozen:
        def section(self, prefix):
            return self

        def read(self, key, index):
            return values.clone()

    assert torch.equal(average.Mean([Frozen()] * 7).read("head", ()).view(torch.int32), values.view(torch.int32))


def test_it_is_rounded_once_and_keeps_a_small_update(stages, tmp_path):
    for name, options in {"wide": {"dtype": "fp32"}, "narrow": {}}.items():
        api.export(stages["bf16"], tmp_path / name, average=3, check=False, **options)
    rounded = {key: values.bfloat16() for key, values in saved_tensors(tmp_path / "wide").items()}
    torch.testing.assert_close(dict(saved_tensors(tmp_path / "narrow")), rounded, atol=0, rtol=0)
    api.export(stages["small"], tmp_path / "small", average=4)
    models = saved_tensors(stages["base"]), mean_of(stages["small"], 1, 2, 3, 4), saved_tensors(tmp_path / "small")
    assert_keeps(*map(layer_matrices, models))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_check_sees_a_wrong_mean(dtype, stages, tmp_path, monkeypatch):
    read = average.Mean.read
    monkeypatch.setattr(average.Mean, "read", lambda mean, *part: read(average.Mean(mean.members[1:]), *part))
    assert "log-probabilities differ" in refusal(
        "export", stages["bf16"], tmp_path / "out", "--average=3", f"--dtype={dtype}"
    )


def test_what_is_set_aside_does_not_count_and_an_unfinished_stage_is_named_by_its_step(stage, tmp_path):
    (stage / "step_0000002").rename(stage / "step_0000002.damaged")
    (stage / "rolled-back-1").mkdir()
    (stage / "step_0000004").rename(stage / "rolled-back-1/step_0000004")
    out = tmp_path / "out"
    assert "is unfinished" in refusal("export", stage, out, "--average=2")
    assert "takes a stage's folder" in refusal("export", stage / "rolled-back-1/step_0000004", out, "--average=1")
    said = hdtrain("export", stage / "step_0000003", out, "--average=2", "--dtype=fp32", "--no-check").err
    assert "Averaging steps 1, 3 " in said
    assert_is(out, mean_of(stage, 1, 3))


def test_too_few_unlike_or_damaged_checkpoints_are_refused(stages, stage, tmp_path):
    def refused(count=2, model=stage):
        message = refusal("export", model, tmp_path / "out", f"--average={count}")
        assert not (tmp_path / "out").exists()
        return message

    assert "checkpoint.keep=5; checkpoint.every" in refused(5)
    assert "from 1 up" in refused(0) and "from 1 up" in refused(-1)
    assert all("takes a stage's folder" in refused(2, each) for each in (stages["base"], stage / "step_0000004"))
    saved = Manifest.read(stray := stage / "step_0000003")
    config = saved.config
    unlike = {
        "stage.streams 4 → 2": {"config": replace(config, stage=replace(config.stage, streams=4))},
        "hd.layout full → auto": {"config": replace(config, hd=replace(config.hd, layout="full"))},
        "model.vocab 999 →": {"config": replace(config, model=replace(config.model, vocab=999))},
        "from different weights": {"progress": replace(saved.progress, base="0" * 16)},
    }
    for named, changes in unlike.items():
        replace(saved, **changes).write(stray)
        assert named in refused()
    file = stray / "tokenizer/tokenizer.json"
    file.write_text(file.read_text().replace("<|endoftext|>", "<|end|>"))
    saved.write(stray)
    assert f"{file} is damaged" in refused()
    replace(saved, files=saved.files | {"tokenizer/tokenizer.json": checksum(file)}).write(stray)
    assert "their vocabularies differ" in refused()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_checkpoint_that_goes_during_the_export_leaves_nothing(is_replaced, stage, tmp_path, monkeypatch):
    write, (first, second, *_) = command.write_folder, checkpoints(stage)

    def after_pruning(*arguments):
        shutil.rmtree(second)
        if is_replaced:
            first.rename(second)
        write(*arguments)

    monkeypatch.setattr(command, "write_folder", after_pruning)
    assert f"{second} was pruned or replaced" in refusal("export", stage, tmp_path / "out", "--average=3", "--no-check")
    assert not (tmp_path / "out").exists()
