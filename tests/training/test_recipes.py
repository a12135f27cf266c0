"""A run neither changes its recipe without a word nor loses its past; and the keys of continued pretraining."""

import json
import shutil

import pytest
import torch

from hdtrain.checkpoint.manifest import newest_manifest
from hdtrain.data.loader.stage import apportion
from hdtrain.run.chain import resolve_chain
from hdtrain.training.monitoring.metrics import keep_lines_to
from tests.data.support import stage_data
from tests.support import sabotage
from tests.support.commands import hdtrain, metrics, refusal, saved_tensors, small_run, write_jsonl
from tests.support.hf import save_random_model

SHALLOW = ("model.layers=2", "model.mirror_layers=1", "train.peak_tflops=1")


def train(folder, corpus, *overrides):
    return hdtrain("train", *small_run(folder, corpus, *SHALLOW, *overrides)).err


def continued(base, folder, corpus, *overrides):
    common = [item for item in small_run(folder, corpus, "train.peak_tflops=1") if not item.startswith("model.")]
    return ["train", *common, f"init.checkpoint={base}", *overrides]


def test_a_branch_names_what_it_does_not_inherit(tmp_path, corpus):
    train(tmp_path / "parent", corpus, "+stage=hd1", "train.steps=2", "optim.lr=7e-4", "train.global_batch=3")
    branch = continued(tmp_path / "parent/hd1", tmp_path / "child", corpus, "+stage=hd2", "train.steps=2")
    (line,) = (line for line in hdtrain(*branch).err.splitlines() if "does not inherit" in line)
    assert "the peak learning rate 0.0007 → " in line and "train.global_batch 3 → 4" in line and "seq_len" not in line
    assert "does not inherit" not in hdtrain(*branch).err


def test_a_sweep_over_stages_and_its_report_name_the_rates(tmp_path, corpus):
    run = small_run(tmp_path, corpus, *SHALLOW, "train.steps=1", "train.progressive=false", "optim.schedule_over=stage")
    assert "also differ in the peak learning rate" in hdtrain("train", "--multirun", "+stage=hd1,hd2", *run).err
    assert (
        "recipes differ in the peak learning rate" in hdtrain("report", tmp_path, f"--output={tmp_path}/page.html").err
    )
    assert "recipes differ in the peak learning rate" in (tmp_path / "page.html").read_text()


def test_milestones_and_the_end_of_an_extended_stage_outlive_pruning(tmp_path, corpus):
    run = ("+stage=hd1", "checkpoint.keep=1", "checkpoint.every=1")
    train(tmp_path, corpus, *run, "train.steps=5", "checkpoint.milestones=[1]", "checkpoint.milestone_every=3")
    assert sabotage.names(tmp_path / "hd1") == ["step_0000001", "step_0000003", "step_0000005"]
    log = train(tmp_path, corpus, *run, "train.steps=9")
    assert sabotage.names(tmp_path / "hd1") == [f"step_000000{step}" for step in (1, 3, 5, 9)]
    lines = metrics(tmp_path / "hd1")
    assert f"the learning rate jumps back up from {lines[4]['lr']:.3g} to {lines[5]['lr']:.3g}" in log


def test_a_milestone_decays_to_the_end_of_the_run_that_it_came_from(tmp_path, corpus):
    recipe = ("+stage=hd1", "optim.schedule=wsd", "optim.lr=1e-3")
    whole = ("train.steps=6", "optim.warmup_steps=2", "optim.decay=0.5", "checkpoint.milestones=[3]")
    train(tmp_path / "whole", corpus, *recipe, *whole)
    assert [line["lr"] for line in metrics(tmp_path / "whole/hd1")[:3]] == [5e-4, 1e-3, 1e-3]
    decay = ("train.steps=3", "optim.warmup_steps=0", "optim.decay=1")
    hdtrain(*continued(tmp_path / "whole/hd1/step_0000003", tmp_path / "branch", corpus, *recipe, *decay))
    ends = (dict(saved_tensors(tmp_path / name / "hd1")) for name in ("branch", "whole"))
    torch.testing.assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize("recorded", [True, False], ids=["today", "begun by an earlier release"])
def test_a_run_goes_on_after_its_base_has_gone(tmp_path, corpus, recorded):
    save_random_model(tmp_path / "base", "llama", num_hidden_layers=2)
    own = ["stages.hd2.hd.positions=physical"] * recorded
    settings = ("+stage=hd4", "train.steps=2", "checkpoint.every=1", "data.tokenizer=bytes", *own)
    hdtrain(*continued(tmp_path / "base", tmp_path / "whole", corpus, *settings))
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    for gone in ("base", "run/hd4", "run/hd2/step_0000002"):
        shutil.rmtree(tmp_path / gone)
    if not recorded:
        (tmp_path / "run/.origin.json").unlink()
    hdtrain(*continued(tmp_path / "base", tmp_path / "run", corpus, *settings))
    sabotage.assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert "init.checkpoint: " in refusal(*continued(tmp_path / "base", tmp_path / "new", corpus, *settings))


def test_each_model_that_stages_of_one_folder_began_from_stays_recorded(tmp_path, corpus):
    base, run = tmp_path / "base", tmp_path / "run"
    save_random_model(base, "llama", num_hidden_layers=2)
    common = "train.steps=1", "data.tokenizer=bytes", f"checkpoint.mirror={tmp_path / 'mirror'}"
    commands = [
        continued(start, run, corpus, f"+stage={stage}", *common)
        for start, stage in ((base, "hd2"), (run / "hd2", "long"), (run / "long", "hd8"))
    ]
    for command in commands:
        hdtrain(*command)
    shutil.rmtree(run)
    hdtrain(*commands[0])  # restores every stage
    save_random_model(base, "qwen3", num_hidden_layers=3)
    origins = [resolve_chain(command[1:]).origin for command in commands]
    assert [(origin.model.layers, origin.streams) for origin in origins] == [(2, 1), (2, 2), (2, 2)]
    stages = "hd2", "long", "hd8"
    assert [origin.fingerprint for origin in origins] == [newest_manifest(run / each).progress.base for each in stages]

    shutil.rmtree(run / "hd2")  # so nothing that is left began from `base`
    shutil.rmtree(run / "hd8")
    assert resolve_chain(commands[0][1:]).origin.model.layers == 3


@pytest.mark.parametrize("damage", [b'{"step": 3, "lo', b"\x00\x00\xff", b"", b"[3]", b'{"step": null}'])
def test_a_damaged_line_of_metrics_costs_no_other(tmp_path, damage):
    lines = [json.dumps({"step": step}).encode() for step in range(1, 9)]
    lines[2] = lines[6] = damage
    (path := tmp_path / "metrics.jsonl").write_bytes(b"\n".join(lines))
    keep_lines_to(path, 6)
    assert path.read_bytes() == b"\n".join(lines[:6]) + b"\n"


@pytest.fixture
def sources(tmp_path):
    texts = {"a": ("barge", 300), "b": ("spoon", 200), "c": ("kiln", 20)}
    return [
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"The {word} has {at} marks."} for at in range(count)])
        for name, (word, count) in texts.items()
    ]


def test_the_held_out_text_has_the_size_asked_for_whatever_the_weights(tmp_path, sources):
    def held_out(*weights):
        blend = ",".join(f"{weight},{path}" for weight, path in zip(weights, sources, strict=True))
        data = stage_data(tmp_path, f"data.train=[{blend}]", "data.valid_fraction=0.1", "data.valid_sequences=7")
        return [sample.tokens.tolist() for sample in data.validation]

    assert held_out(9, 1, 1) == held_out(1, 9, 5) and len(held_out(1, 1, 1)) == 7
    assert apportion(10, [0.7, 0.2, 0.1], [3, 99, 99]) == [3, 5, 2] and apportion(9, [1, 1], [2, 3]) == [2, 3]


def test_each_named_set_has_its_own_curve(tmp_path, sources):
    run = ("+stage=hd2", "train.steps=2", "train.valid_every=1", f"data.valid={sources[2]}")
    named = (f"data.valid_sets.spoons={sources[1]}", f"data.valid_sets.kilns={sources[2]}")
    assert "spoons" in train(tmp_path / "named", sources[0], *run, *named)
    train(tmp_path / "alone", sources[0], *run, f"data.valid={sources[1]}")
    for mine, alone in zip(metrics(tmp_path / "named/hd2"), metrics(tmp_path / "alone/hd2"), strict=True):
        assert alone["valid_loss"] == mine["valid_loss/spoons"] != mine["valid_loss/kilns"] == mine["valid_loss"]
    hdtrain("report", tmp_path / "named", tmp_path / "alone", f"--output={tmp_path}/page.html")
    assert "kilns, bits per byte" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("tied", "noisy"), [(False, [0, 1, 2]), (True, [1, 2])])
def test_noise_spares_the_final_stream_and_a_tied_head(tmp_path, corpus, tied, noisy):
    train(tmp_path / "base", corpus, "+stage=hd1", "train.steps=1", f"model.tied_head={tied}")
    grow = ("+stage=hd4", "train.progressive=false", "train.steps=0", "train.table_noise=0.5")
    hdtrain(*continued(tmp_path / "base/hd1", tmp_path / "run", corpus, *grow))
    table, grown = saved_tensors(tmp_path / "base/hd1")["embedding.0"], saved_tensors(tmp_path / "run/hd4")
    noise = torch.stack([(grown[f"embedding.{at}"] - table).flatten() for at in range(4)]) / table.std()
    assert noise.std(1).tolist() == pytest.approx([0.5 * (at in noisy) for at in range(4)], rel=0.03)
    assert torch.corrcoef(noise[1:3])[0, 1].abs() < 0.05


def test_frozen_parts_thaw_and_all_of_it_resumes_bitwise(tmp_path, corpus):
    run = ("+stage=hd2", "train.steps=4", "checkpoint.every=1", "checkpoint.keep=4", *sabotage.EXPERT_BIAS)
    run += ("stages.hd2.optim.frozen=[backbone,head]", "stages.hd2.optim.frozen_steps=2", "train.table_noise=0.3")
    run += ("optim.table_lr_factor=3", "optim.table_weight_decay=0", "optim.z_loss=1e-3")
    train(tmp_path / "whole", corpus, *run)
    before, frozen, thawed = (
        saved_tensors(tmp_path / "whole" / name) for name in ("hd1", "hd2/step_0000002", "hd2/step_0000003")
    )
    assert [key for key in before if not torch.equal(before[key], frozen[key])] == ["embedding.0"]
    assert not any(torch.equal(before[key], thawed[key]) for key in ("head", "layers.0.q", "layers.1.expert_bias"))
    for step in (1, 3):
        shutil.copytree(tmp_path / "whole", tmp_path / f"from{step}")
        for later in range(step + 1, 5):
            shutil.rmtree(tmp_path / f"from{step}/hd2/step_000000{later}")
        train(tmp_path / f"from{step}", corpus, *run)
        sabotage.assert_same_run(tmp_path / f"from{step}", tmp_path / "whole")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("optim.frozen=[vocabulary]", "Choose from: embeddings"),
        ("optim.frozen=[backbone,embeddings,head]", "nothing to train"),
        ("optim.frozen=[backbone,tables,head]", "nothing to train"),
        ("optim.frozen_steps=5", "names no part"),
        ("data.valid_sets={a.b:x}", "has the name 'a.b'"),
        ("checkpoint.milestones=[0]", "count from 1"),
    ],
)
def test_mistakes_are_named(override, named):
    assert named in refusal("train", "+stage=hd1", override)
