import pytest
import torch
from safetensors.torch import load_file, save_file

from hdtrain.stored import open_model
from tests.support.commands import hdtrain, refusal, saved_tensors, small_run
from tests.support.hf import assert_scores_as, edit_config, save_random_model, write_documents

LONG = {"original_max_position_embeddings": 48, "rope_theta": 700.0}
VARIANTS = [
    ("llama", {"attention_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "attention_bias": True}),
    ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 70}),
    ("mixtral", {"sliding_window": 11}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 700.0}}),
    (
        "llama",
        {
            "rope_parameters": {"rope_type": "llama3", "factor": 5.0, "low_freq_factor": 0.7, "high_freq_factor": 3.0}
            | LONG
        },
    ),
    ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 6.0} | LONG}),
    (
        "qwen3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 6.0,
                "beta_fast": 5.0,
                "beta_slow": 0.5,
                "truncate": False,
            }
            | LONG
        },
    ),
    ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 6.0, "attention_factor": 0.8} | LONG}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 6.0, "mscale": 1.3, "mscale_all_dim": 0.6} | LONG}),
]


@pytest.fixture
def documents(tmp_path):
    return write_documents(tmp_path)


@pytest.mark.parametrize(("family", "settings"), VARIANTS)
def test_log_probabilities_match_transformers(family, settings, tmp_path, documents):
    """Excludes a wrong order of Q, K and V under GQA, and a RoPE setting that is ignored."""
    model = save_random_model(tmp_path / "model", family, save={"max_shard_size": "100KB"}, **settings)
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1
    assert_scores_as(model, tmp_path / "model", documents)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_fused_experts_are_read(family, tmp_path, documents):
    model = save_random_model(tmp_path, family, save={"save_original_format": False})
    fused = load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.experts.gate_up_proj"]
    assert_scores_as(model, tmp_path, documents)
    block = open_model(str(tmp_path)).weights.read("layers.0.experts.3.up", (slice(4, 9), slice(8, 16)))
    assert torch.equal(block, fused[3].chunk(2)[1][4:9, 8:16])


def test_the_older_spelling_of_rope_settings_is_read(tmp_path, documents):
    model = save_random_model(tmp_path, "qwen2", rope_parameters={"rope_type": "yarn", "factor": 6.0} | LONG)
    scaling = {"type": "yarn", "factor": 6.0, "original_max_position_embeddings": 48}
    edit_config(tmp_path, rope_parameters=None, rope_scaling=scaling, rope_theta=700)
    assert_scores_as(model, tmp_path, documents)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_expansion_to_intra_streams_keeps_the_model(family, tmp_path, documents):
    model = save_random_model(tmp_path / "model", family)
    overrides = [f"init.checkpoint={tmp_path / 'model'}", f"run.dir={tmp_path / 'run'}", "hd.layout=intra"]
    hdtrain("train", "+stage=hd4", "train.steps=0", *overrides)
    assert_scores_as(model, tmp_path / "run/hd4", documents)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "alpha": 3}}, "alpha=3"),
        ({"intermediate_size": 44}, "mlp.gate_proj.weight has the shape (40, 48)"),
    ],
)
def test_unsupported_settings_are_refused_by_name(changes, named, tmp_path, documents):
    save_random_model(tmp_path, "llama")
    edit_config(tmp_path, **changes)
    assert named in refusal("score", tmp_path, documents)


def test_every_tensor_must_be_used_and_every_parameter_filled(tmp_path, documents):
    save_random_model(tmp_path, "qwen3_moe")
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.2.mlp.experts.3.up_proj.weight"
    save_file(tensors | {"model.extra": torch.ones(2)}, tmp_path / "changed")
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    assert f"lacks {name}" in refusal("score", tmp_path, documents)
    (tmp_path / "changed").replace(tmp_path / "model.safetensors")
    assert "has unknown model.extra" in refusal("score", tmp_path, documents)


def test_a_tied_head_that_differs_from_its_table_is_refused(tmp_path, documents):
    save_random_model(tmp_path, "llama")
    edit_config(tmp_path, tie_word_embeddings=True)
    assert "lm_head.weight differs" in refusal("score", tmp_path, documents)


def test_a_bf16_step_at_rate_zero_changes_nothing(tmp_path, corpus):
    """Master weights that predate the load would overwrite the model, at import and again at growth."""
    save_random_model(tmp_path / "model", "qwen3_moe", torch.bfloat16)
    overrides = [item for item in small_run(tmp_path / "run", corpus) if not item.startswith("model.")]
    overrides += [f"init.checkpoint={tmp_path / 'model'}", "data.tokenizer=bytes", "train.precision=bf16"]
    hdtrain("train", "+stage=hd4", "train.steps=1", "optim.lr=0", *overrides)
    before, after = saved_tensors(tmp_path / "model"), saved_tensors(tmp_path / "run/hd4")
    before |= {f"embedding.{stream}": before["embedding.0"] for stream in range(4)}
    torch.testing.assert_close(dict(after), dict(before), atol=0, rtol=0)
