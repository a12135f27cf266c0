import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import hdtrain as api
from hdtrain.config.model import HDConfig, ModelConfig, MoEConfig, RopeConfig
from hdtrain.data.sample import pack
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hf import export as writing
from hdtrain.hf.export_config import PRESET_FAMILIES, inference_plan, plain_config
from hdtrain.method.layout import layer_kinds
from hdtrain.stored import open_model
from tests.support import reference
from tests.support.commands import (
    file_stamps,
    hdtrain,
    refusal,
    saved_tensors,
    scores,
    small_run,
    write_jsonl,
)
from tests.support.hf import load_export, logprobs, save_byte_model, save_random_model, save_stream_model
from tests.support.models import random_weights
from tests.support.processes import run_module

DOCUMENTS = [torch.randint(256, (size,), generator=torch.Generator().manual_seed(2)).tolist() for size in (70, 2)]
# tiny-moe has a softmax router, all three layer kinds, a mirror, scaled positions and 257 tokens.
TRAINING = ["train.steps=3", "optim.lr=0.02", "train.progressive=false", "data.valid_sequences=0"]
WELM = [
    *("model.moe.router=sigmoid", "model.moe.renormalize=false", "model.moe.expert_bias=true", "model.moe.scale=1.5"),
    *("model.moe.shared_hidden=8", "model.moe.dense_layers=[0]", "model.output_gate=true", "model.q_norm=false"),
    *("model.rope.dims=4", "model.moe.bias_rate=0.0123"),
]
RUNS = {
    "softmax": [],
    "sigmoid-physical": [*WELM, "hd.positions=physical", "model.mirror_layers=0"],
    "dense-tied": ["model.moe.experts=0", "model.tied_head=true", "model.qkv_bias=true", "hd.positions=physical"],
    "dense-no-mirror-no-skip": ["model.moe.experts=0", "model.mirror_layers=0", "hd.skip=false"],
}
SHAPE = ModelConfig(layers=4, hidden=16, heads=4, kv_heads=2, head_dim=8, ffn_hidden=24, vocab=257)
SCALINGS = [
    RopeConfig(700.0, scaling="linear", factor=3.0),
    RopeConfig(700.0, scaling="llama3", factor=5.0, original_length=48, low_freq_factor=0.7, high_freq_factor=3.0),
    RopeConfig(700.0, dims=6, scaling="yarn", factor=6.0, original_length=48, beta_fast=5.0, truncate=False),
    RopeConfig(700.0, scaling="yarn", factor=6.0, original_length=48, attention_factor=0.8),
    RopeConfig(dims=0),
]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("documents") / "d.jsonl", [{"input_ids": ids} for ids in DOCUMENTS])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus):
    """A stage trained in bf16 with an expert bias, and its export."""
    folder = tmp_path_factory.mktemp("trained")
    hdtrain("train", "+stage=hd2", *small_run(folder, corpus, *TRAINING, *WELM, "train.precision=bf16"))
    hdtrain("export", folder / "hd2", folder / "out", "--shard-gb=0.00005")
    return folder / "hd2", folder / "out"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_scores_as(exported, model, documents):
    for ids, expected in zip(DOCUMENTS, scores(model, documents), strict=True):
        torch.testing.assert_close(logprobs(exported, ids), torch.tensor(expected), atol=1e-4, rtol=0)


def assert_exports_exactly(stage, out, documents):
    weights = saved_tensors(stage)
    assert (weights["embedding.0"] - weights["embedding.3"]).abs().max() > 0.01
    assert "differ from the trainer's by" in hdtrain("export", stage, out).err
    assert_scores_as(load_export(out), stage, documents)
    assert load_file(out / "model.safetensors")["model.scale_seq_embed_tokens_list.2.weight"].shape == (257, 32)


@pytest.mark.parametrize("name", RUNS)
def test_a_trained_model_exports_with_its_log_probabilities(name, tmp_path, corpus, documents):
    hdtrain("train", "+stage=hd4", *small_run(tmp_path, corpus, *TRAINING, *RUNS[name]))
    assert_exports_exactly(tmp_path / "hd4", tmp_path / "out", documents)


@pytest.mark.long
def test_a_checkpoint_of_four_ranks_exports_in_one_process(tmp_path, corpus, documents):
    layout = ["parallel.tp=2", "parallel.pp=2", "parallel.ep=2"]
    run_module(4, "hdtrain", "train", "+stage=hd4", *small_run(tmp_path, corpus, *TRAINING, *WELM, *layout))
    assert_exports_exactly(tmp_path / "hd4", tmp_path / "out", documents)


ALONE = """
import json, sys
for name in ("hdtrain", "hdkernels", "megatron", "omegaconf", "hydra", "accelerate"):
    sys.modules[name] = None  # importing it now fails
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, ids = sys.argv[1], torch.tensor([json.loads(sys.argv[2])])
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)
prompt = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(["The loop"], return_tensors="pt")
cached, uncached = (model.generate(**prompt, max_new_tokens=12, use_cache=cache).tolist() for cache in (True, False))
model.save_pretrained(sys.argv[3])
print(json.dumps([model(ids, labels=ids).loss.item(), cached, uncached]))
"""


def test_an_export_runs_where_hdtrain_cannot_be_imported(trained, tmp_path, documents):
    stage, out = trained
    command = [sys.executable, "-c", ALONE, out, json.dumps(DOCUMENTS[0]), tmp_path / "saved"]
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    loss, cached, uncached = json.loads(done.stdout)
    expected = scores(stage, documents)
    assert loss == pytest.approx(-sum(expected[0]) / 69, abs=1e-4)
    assert cached == uncached and cached[0][:8] == list(b"The loop")
    assert scores(tmp_path / "saved", documents) == expected


def test_the_format_has_the_serving_names_and_bounded_shards(trained):
    config, out = config_of(trained[1]), trained[1]
    assert (config["scale_seq_times"], config["dtype"], config["eos_token_id"]) == (1, "bfloat16", 256)
    assert config["scale_seq_attn_per_suffix_layerwise"] == [True, False, True, True, False, False]
    assert (config["kv_mirror_layers"], config["kv_mirror_imitated_layers"]) == ([4, 5], [1, 0])
    assert config["hd_windows"] == [None, 8, None, None, 8, None]
    shards = [load_file(path) for path in out.glob("*.safetensors")]
    assert len(shards) > 2 and all(sum(tensor.nbytes for tensor in shard.values()) <= 50_000 for shard in shards)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_the_expert_bias_keeps_its_bits_in_bf16(trained):
    stage, out = trained
    bias = saved_tensors(stage)["layers.2.expert_bias"]
    assert not torch.equal(bias, bias.bfloat16().float())
    for model in (load_export(out), load_export(out, dtype=torch.float32).bfloat16()):
        layer = model.model.layers[2].mlp
        assert layer.gate.weight.dtype == torch.bfloat16
        torch.testing.assert_close(layer.expert_bias, bias, atol=0, rtol=0)
        assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_an_export_trains_on_without_running_its_code(trained, tmp_path, corpus):
    stage, out = trained[0], tmp_path / "out"
    hdtrain("export", stage, out, "--no-check")
    (out / "modeling_hidden_decoding.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    run = [item for item in small_run(tmp_path / "run", corpus) if not item.startswith("model.")]
    hdtrain("train", "+stage=hd4", f"init.checkpoint={out}", *run, "train.steps=0", "train.precision=bf16")
    hdtrain("generate", out, "The", "--max-new-tokens=2")
    assert not (tmp_path / "ran").exists()
    before, after = open_model(str(stage)), open_model(str(tmp_path / "run/hd4"))
    assert (after.model, after.hd) == (before.served, before.hd)
    expected = saved_tensors(stage)
    expected |= {"embedding.2": expected["embedding.0"], "embedding.3": expected["embedding.1"]}
    torch.testing.assert_close(dict(saved_tensors(tmp_path / "run/hd4")), dict(expected), atol=0, rtol=0)


@pytest.mark.parametrize("family", PRESET_FAMILIES)
def test_more_streams_keep_the_tensor_names_of_the_first_families(family, tmp_path, documents):
    save_random_model(tmp_path / "base", family)
    base = open_model(str(tmp_path / "base"))
    streams = save_stream_model(tmp_path / "hd2", base.model, base.hd, 2, random_weights(base.model, 2, 0))
    names = set(load_file(tmp_path / "base/model.safetensors")) | {"model.scale_seq_embed_tokens_list.0.weight"}
    assert set(load_file(streams / "model.safetensors")) == names
    assert_scores_as(load_export(streams), streams, documents)


def test_changed_settings_and_the_base_models_ids_reach_a_plain_export(tmp_path, documents):
    save_random_model(tmp_path / "base", "qwen2", bos_token_id=7, eos_token_id=[8, 9], max_position_embeddings=24)
    load_tokenizer("bytes").save(tmp_path / "base")
    changes = ["model.rope.theta=300", "model.rope.scaling=linear", "model.rope.factor=2", "model.window=4"]
    run = [f"init.checkpoint={tmp_path / 'base'}", f"run.dir={tmp_path}", "train.steps=1", "data.valid_sequences=0"]
    hdtrain("train", "+stage=hd1", *run, f"data.train={documents}", "train.global_batch=1", "data.seq_len=48", *changes)
    (tmp_path / "base").rename(tmp_path / "gone")
    hdtrain("export", tmp_path / "hd1", tmp_path / "out")
    config = config_of(tmp_path / "out")
    assert (config["model_type"], config["sliding_window"], config["rope_theta"]) == ("qwen2", 4, 300)
    assert (config["bos_token_id"], config["eos_token_id"], config["max_position_embeddings"]) == (7, [8, 9, 256], 48)
    assert_scores_as(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tmp_path / "hd1", documents)


@pytest.mark.parametrize(
    ("changes", "layout", "family"),
    [
        ({}, "auto", "llama"),
        ({"window": 5}, "auto", "mistral"),
        ({"qkv_bias": True}, "auto", "qwen2"),
        ({"window": 5, "family": "mistral"}, "local-full", None),
        ({"window": 5, "family": "llama"}, "auto", None),
        ({"q_norm": True, "k_norm": True, "window": 5}, "local-full", "qwen3"),
        ({"q_norm": True, "k_norm": True, "moe": MoEConfig(4, hidden=8, renormalize=False)}, "auto", "qwen3_moe"),
        ({"moe": MoEConfig(4, hidden=8)}, "auto", "mixtral"),
        ({"moe": MoEConfig(4, hidden=8, router="sigmoid")}, "auto", None),
        ({"moe": MoEConfig(4, hidden=8, shared_hidden=8)}, "auto", None),
        ({"moe": MoEConfig(4, hidden=8, expert_bias=True)}, "auto", None),
        ({"k_norm": True}, "auto", None),
        ({"output_gate": True}, "auto", None),
        ({"mirror_layers": 1}, "auto", None),
        ({"rope": RopeConfig(dims=4)}, "auto", None),
    ],
)
def test_one_stream_is_plain_only_where_that_is_exact(changes, layout, family, tmp_path, documents):
    model, hd = replace(SHAPE, **changes), HDConfig(layout=layout)
    assert (plain_config(inference_plan(model, hd, 1)) or {}).get("model_type") == family
    weights = random_weights(model, 1, 0)
    out = save_stream_model(tmp_path / "out", model, hd, 1, weights, load_tokenizer("bytes"))
    exported, tokenizer = load_export(out), transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=False)
    assert tokenizer.encode("Naïve  12\n") == list("Naïve  12\n".encode())
    expected, _, _ = reference_logprobs(model, hd, weights)
    torch.testing.assert_close(logprobs(exported, DOCUMENTS[0]), expected[:-1, -1].detach().float(), atol=1e-4, rtol=0)


def reference_logprobs(model, hd, weights):
    listed = replace(hd, layout=layer_kinds(hd.layout, model))
    return reference.forward(model, listed, 1, weights.differentiable(), pack([np.array(DOCUMENTS[0])], 70))


@pytest.mark.parametrize("rope", SCALINGS, ids=lambda rope: f"{rope.scaling}-{rope.dims}")
def test_rope_settings_reach_the_modeling_file(rope, tmp_path, documents):
    model = replace(SHAPE, rope=rope)
    out = save_stream_model(tmp_path / "out", model, HDConfig(layout="full-intra"), 2, random_weights(model, 2, 0))
    assert_scores_as(load_export(out), out, documents)


def test_ablations_export_like_the_method_or_are_refused_by_name(tmp_path, corpus, documents):
    hdtrain("train", "+stage=hd4", *small_run(tmp_path, corpus, *TRAINING, "hd.supervise=all"))
    assert_exports_exactly(tmp_path / "hd4", tmp_path / "out", documents)
    assert config_of(tmp_path / "out")["hd_query_streams"][-1] == 1
    summed = small_run(tmp_path / "sum", corpus, *TRAINING, "train.steps=0", "hd.supervise=sum")
    hdtrain("train", "+stage=hd2", *summed)
    assert "hd.supervise=sum" in refusal("export", tmp_path / "sum/hd2", tmp_path / "refused")
    assert "hd.supervise=sum" in refusal("generate", tmp_path / "sum/hd2", "The")
    assert not (tmp_path / "refused").exists()


def claimed_context(stage, out):
    hdtrain("export", stage, out, "--no-check")
    limit = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=False).model_max_length
    return config_of(out)["max_position_embeddings"], limit


@pytest.mark.parametrize("stated", ["null", 4096])
def test_a_model_from_scratch_claims_the_context_that_it_was_trained_at(stated, tmp_path, corpus):
    hdtrain("train", "+stage=hd2", *small_run(tmp_path, corpus, *TRAINING, f"model.max_length={stated}"))
    assert claimed_context(tmp_path / "hd2", tmp_path / "out")[0] == 32
    if stated:
        hdtrain("train", "+stage=hd4", f"init.checkpoint={tmp_path}/hd2", f"run.dir={tmp_path}/child", "train.steps=0")
        assert claimed_context(tmp_path / "child/hd4", tmp_path / "child/out")[0] == 32


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        (["data.seq_len=16"], 64),
        (["data.seq_len=96"], 96),
        (["data.seq_len=96", "train.steps=0"], 64),
        (["data.seq_len=16", "hd.layout=full", "hd.positions=physical"], 32),
    ],
)
def test_an_export_claims_the_context_of_its_base_or_of_its_training(keys, context, tmp_path, corpus):
    save_random_model(base := tmp_path / "base", "llama", max_position_embeddings=64)
    load_tokenizer("bytes").save(base)
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 64}))
    run = [item for item in small_run(tmp_path, corpus, *TRAINING, *keys) if not item.startswith("model.")]
    hdtrain("train", "+stage=hd2", f"init.checkpoint={base}", *run)
    assert claimed_context(tmp_path / "hd2", tmp_path / "out") == (context, context)


def test_k_and_v_that_the_modeling_file_lacks_are_refused_before_weights_are_read(tmp_path, corpus):
    hdtrain("train", "+stage=hd2", *small_run(tmp_path, corpus, *TRAINING, "train.steps=0", "hd.kv=shared_intra"))
    for file in (stage := tmp_path / "hd2").rglob("*.distcp"):
        file.unlink()
    for command, argument in (("export", tmp_path / "out"), ("generate", "The"), ("serve", "--port=0")):
        assert "hd.kv=shared_intra" in refusal(command, stage, argument)


def test_an_unfinished_stage_is_built_on_only_when_its_step_is_named(tmp_path, corpus, documents):
    run, stage, out = tmp_path / "run", tmp_path / "run/hd2", tmp_path / "out"
    hdtrain("train", "+stage=hd2", *small_run(run, corpus, *TRAINING, "checkpoint.every=2"))
    assert "unfinished" not in hdtrain("score", stage, documents).err
    shutil.rmtree(stage / "step_0000003")
    student = small_run(tmp_path / "new", corpus, "+stage=hd1", "train.objective=distill", f"distill.teacher={stage}")
    for command in (["export", stage, out], ["serve", stage, "--port=0"], ["train", *student]):
        assert f"step 2 of 3. Train it to its end, or name that step: {stage}/step_0000002" in refusal(*command)
    with pytest.raises(api.UserError, match="is unfinished"):
        api.export(stage, out)
    assert "is a run" in refusal("export", run, out) and not out.exists()
    assert "at step 2 of 3" in hdtrain("score", stage, documents).err
    hdtrain("export", stage / "step_0000002", out, "--no-check")
    assert_scores_as(load_export(out), stage, documents)


def test_shared_k_and_v_export_in_a_format_that_earlier_readers_refuse(trained, tmp_path, corpus, documents):
    hdtrain("train", "+stage=hd4", "recipe=shared-kv", *small_run(tmp_path, corpus, *TRAINING))
    assert_exports_exactly(tmp_path / "hd4", tmp_path / "shared", documents)
    hdtrain("export", trained[0], tmp_path / "separate", "--no-check")
    assert [config_of(tmp_path / name)["hdtrain"]["format"] for name in ("separate", "shared")] == [4, 4]


def test_a_folder_is_replaced_only_when_asked_and_keeps_its_other_files(trained, tmp_path):
    stage, out = trained[0], tmp_path / "out"
    hdtrain("export", stage, out, "--shard-gb=0.00005", "--no-check")
    (out / "README.md").write_text("mine")
    before = file_stamps(out)
    assert "--overwrite" in refusal("export", stage, out)
    assert "is the model itself" in refusal("export", out, out, "--overwrite")
    assert "is a file" in refusal("export", stage, out / "README.md", "--overwrite")
    assert "is a checkpoint or a stage" in refusal("export", out, stage, "--overwrite")
    assert file_stamps(out) == before
    hdtrain("export", stage, out, "--overwrite", "--dtype=fp32")
    assert [path.name for path in out.glob("*safetensors*")] == ["model.safetensors"]
    assert (out / "README.md").read_text() == "mine" and load_export(out).dtype == torch.float32


def test_an_export_that_fails_its_check_changes_nothing(tmp_path, monkeypatch):
    model, old = save_byte_model(tmp_path / "model"), save_byte_model(tmp_path / "old", seed=1)
    before, whole = {path: path.read_bytes() for path in old.iterdir()}, writing.Cast.whole
    swapped = {"embedding.0": "embedding.1", "embedding.1": "embedding.0"}
    monkeypatch.setattr(writing.Cast, "whole", lambda cast, key, shape: whole(cast, swapped.get(key, key), shape))
    assert "differ from the trainer's" in refusal("export", model, tmp_path / "new")
    assert "differ from the trainer's" in refusal("export", model, old, "--overwrite")
    assert not (tmp_path / "new").exists() and {path: path.read_bytes() for path in old.iterdir()} == before


def test_a_model_too_large_to_check_says_so(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1000))
    assert "are not checked" in hdtrain("export", save_byte_model(tmp_path / "model"), tmp_path / "out").err
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda config: config["rope_parameters"].update(rope_theta=5.0), "rope_parameters is"),
        (lambda config: config.update(hd_windows=[9, None, None, None]), "hd_windows is [9,"),
        (lambda config: config["hdtrain"].update(format=99), "Upgrade hdtrain"),
        (lambda config: config["hdtrain"]["hd"].update(positions="odd"), "hd.positions is 'odd'"),
        (lambda config: config.pop("hdtrain"), '"hdtrain" entry is damaged'),
    ],
)
def test_an_edited_export_is_refused_by_name(edit, named, tmp_path, documents):
    out = save_byte_model(tmp_path / "out")
    config = config_of(out)
    edit(config)
    (out / "config.json").write_text(json.dumps(config))
    assert named in refusal("score", out, documents)
