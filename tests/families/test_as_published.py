"""Wrappers, quantised weights and extra heads, as their makers publish them; and what is refused."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hdtrain as api
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hf.config import model_config, read_json
from hdtrain.stored import open_model
from tests.families.cases import hf_config
from tests.families.test_families import build, packed_pass, saved_gradients, targets_of
from tests.support.chats import write_chats
from tests.support.commands import hdtrain, metrics, refusal, saved_tensors, scores, write_jsonl
from tests.support.hf import assert_scores_as, edit_config, load_export, logprobs, randomize, save_random_model
from tests.support.models import assert_same_tensors
from tests.support.prose import prose

QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48}
GEMMA_VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_VISION),
    "gemma3": ("gemma3_text", GEMMA_VISION),
    "gemma4": ("gemma4_text", GEMMA_VISION | {"num_key_value_heads": 2, "head_dim": 4}),
    "gemma4_unified": ("gemma4_unified_text", {"mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 2}),
    "mistral3": ("ministral3", GEMMA_VISION | {"model_type": "pixtral", "head_dim": 4}),
    "kimi_k25": ("kimi_k2", GEMMA_VISION),
}


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "changed", {"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


def save_wrapped(folder, wrapper, **saving):
    text, vision = hf_config(WRAPPERS[wrapper][0]), WRAPPERS[wrapper][1]
    parts = {
        "text_config": text.to_dict() | ({"pad_token_id": 0} if wrapper.startswith("gemma4") else {}),
        "vision_config": dict(vision),
        **({"audio_config": {"audio_embed_dim": 8}} if wrapper == "gemma4_unified" else {}),
    }
    config = transformers.AutoConfig.for_model(wrapper, **parts, tie_word_embeddings=text.tie_word_embeddings)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, **saving)
    return model


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_is_taken_out_of_its_wrapper(wrapper, original, tmp_path, documents):
    model = save_wrapped(tmp_path, wrapper, save_original_format=original)
    assert_scores_as(model, tmp_path, documents)
    assert "left out the vision model" in hdtrain("score", tmp_path, documents).err


def test_a_wrapper_is_of_the_family_that_it_holds(tmp_path, documents):
    """Mistral Small 3.1 and 4 have the wrapper of Ministral 3."""
    transformers.Mistral3Config().save_pretrained(tmp_path)
    assert model_config(read_json(tmp_path / "config.json"), "Small 3.1").family == "mistral"
    transformers.Mistral3Config(text_config={"model_type": "mistral4"}).save_pretrained(tmp_path)
    assert "the model type 'mistral4' is not supported" in refusal("score", tmp_path, documents)


def test_an_adapter_of_a_wrapper_is_merged_into_its_text_model(tmp_path, documents):
    save_wrapped(tmp_path / "base", "gemma4_unified")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings)
    model.save_pretrained(tmp_path / "adapter")
    assert_scores_as(model, tmp_path / "adapter", documents)


def test_gemma_4_12b_has_the_gradients_of_its_multimodal_class(one_rank, tmp_path):
    theirs, ids = save_wrapped(tmp_path / "base", "gemma4_unified"), torch.arange(1, 200, 3)
    (-targets_of(theirs(ids[None], use_cache=False).logits, ids).sum()).backward()
    stored = open_model(str(tmp_path / "base"))
    _, gradients = packed_pass(build(stored.model, stored.hd, 1, stored.weights), [ids.numpy()])
    assert_same_tensors(gradients, saved_gradients(theirs, tmp_path / "gradients"), 1e-4)


def test_gemma_4_12b_has_its_own_defaults():
    model = model_config({"model_type": "gemma4_unified", "text_config": {}}, "12B")
    assert (model.family, model.window, model.max_length) == ("gemma4_text", 1024, 262144)


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("deepseek_v3", "model.layers.4.eh_proj.weight", {"num_nextn_predict_layers": 1}),
        ("glm4_moe", "model.layers.4.shared_head.norm.weight", {"num_nextn_predict_layers": 1}),
        ("qwen3_next", "mtp.fc.weight", {}),
    ],
)
def test_a_multi_token_head_is_left_out_but_a_further_layer_is_not(family, name, settings, tmp_path, documents):
    model = save_random_model(tmp_path, family, **settings)
    change_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(2)}))
    assert_scores_as(model, tmp_path, documents)
    assert "left out the multi-token-prediction head (1 tensors)" in hdtrain("score", tmp_path, documents).err
    change_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.5.mlp.gate.weight": torch.ones(2)}))
    assert "has unknown model.layers.5.mlp.gate.weight" in refusal("score", tmp_path, documents)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "qwen3_5_moe_text"])
def test_block_fp8_is_read_with_the_scale_of_each_tile(family, tmp_path, documents):
    """Tiles of 8 × 16 do not divide all sides."""
    exact, quantised = tmp_path / "exact", tmp_path / "quantised"
    for folder in (exact, quantised):
        save_random_model(folder, family)
    stored = load_file(exact / "model.safetensors")
    packed, floats = {}, {}
    for name, weight in stored.items():
        if "proj" in name and weight.dim() > 1:
            scales = (1 + torch.rand(*weight.shape[:-2], -(-weight.shape[-2] // 8), -(-weight.shape[-1] // 16))) / 100
            spread = torch.kron(scales, torch.ones(8, 16))[..., : weight.shape[-2], : weight.shape[-1]]
            packed |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            floats[name] = packed[name].float() * spread
    change_tensors(exact, lambda tensors: tensors.update(floats))
    change_tensors(quantised, lambda tensors: tensors.update(packed))
    assert "has unknown" in refusal("score", quantised, documents)
    edit_config(quantised, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 16]})
    assert f"converted {len(floats)} tensors from block-FP8" in hdtrain("score", quantised, documents).err
    assert_same_in_blocks(quantised, exact)

    change_tensors(quantised, lambda tensors: tensors.pop(f"{min(floats)}_scale_inv"))
    assert f"lacks {min(floats)}_scale_inv" in refusal("score", quantised, documents)


def requantised(tmp_path, family, pack, quantization):
    """`pack` gives the tensors that stand for a weight, by their suffixes, and the floats that those mean."""
    exact, quantised = tmp_path / "exact", tmp_path / "quantised"
    for folder in (exact, quantised):
        save_random_model(folder, family)
    weights = {name: each for name, each in load_file(exact / "model.safetensors").items() if "_proj." in name}
    packed = {name.removesuffix("weight"): pack(*each.shape) for name, each in weights.items()}
    stored = {start + suffix: each for start, (parts, _) in packed.items() for suffix, each in parts.items()}
    change_tensors(exact, lambda tensors: tensors.update({f"{start}weight": packed[start][1] for start in packed}))
    change_tensors(quantised, lambda tensors: (*map(tensors.pop, weights), tensors.update(stored)))
    edit_config(quantised, quantization_config=quantization)
    return quantised, exact


def test_fp8_with_one_scale_for_a_tensor(tmp_path):
    def pack(*shape):
        values, scale = (100 * torch.randn(shape)).clamp(-400, 400).to(torch.float8_e4m3fn), torch.rand(()) / 100
        return {"weight": values, "weight_scale_inv": scale, "activation_scale": scale + 1}, values.float() * scale

    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    assert_same_in_blocks(*requantised(tmp_path, "ministral3", pack, settings))


def test_int4_in_groups(tmp_path):
    """Not every row fills its last word."""

    def pack(rows, columns):
        values, scales = torch.randint(-8, 8, (rows, columns)), torch.rand(rows, columns // 2).bfloat16()
        nibbles = torch.nn.functional.pad(values + 8, (0, -columns % 8)).byte()
        words = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).view(torch.int32)
        parts = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([rows, columns])}
        return parts, values * scales.float().repeat_interleave(2, 1)

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 2}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    assert_same_in_blocks(
        *requantised(tmp_path, "kimi_k2", pack, settings | {"config_groups": {"a": {"weights": weights}}})
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoehybrid", {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}),
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False}),
    ],
)
def test_the_dense_models_of_a_family_with_experts(family, settings, tmp_path, documents):
    model = save_random_model(tmp_path / "base", family, **settings)
    assert_scores_as(model, tmp_path / "base", documents)
    assert f"a plain {family}" in hdtrain("export", tmp_path / "base", tmp_path / "out").err


def test_only_layers_with_the_same_heads_mirror_each_other(tmp_path):
    hf_config("gemma4_text", layer_types=["sliding_attention", "full_attention"] * 2).save_pretrained(tmp_path)
    plan = ("plan", "+stage=hd4", f"init.checkpoint={tmp_path}", "model.mirror_layers=1")
    assert "only one of them has model.global_attention's heads" in refusal(*plan)


def assert_same_in_blocks(folder, exact):
    """As a rank reads them: from an odd corner to short of the end."""
    source = open_model(str(folder)).weights
    for key, whole in saved_tensors(exact).items():
        box = tuple(slice(size // 3, size - size // 5) for size in whole.shape)
        assert torch.equal(source.read(key, box), whole[box]), key


def test_mxfp4_is_read_as_transformers_dequantises_it(tmp_path, documents):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    exact, quantised, generator = tmp_path / "exact", tmp_path / "quantised", torch.Generator().manual_seed(0)
    for folder in (exact, quantised):
        save_random_model(folder, "gpt_oss", hidden_size=64, intermediate_size=96)
    packed, floats = {}, {}
    for name, weight in load_file(exact / "model.safetensors").items():
        if weight.dim() == 3:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(119, 124, shape, dtype=torch.uint8, generator=generator)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    change_tensors(exact, lambda tensors: tensors.update(floats))
    change_tensors(quantised, lambda tensors: (tensors.update(packed), *map(tensors.pop, floats)))
    edit_config(quantised, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    assert "converted 8 tensors from MXFP4" in hdtrain("score", quantised, documents).err
    assert_same_in_blocks(quantised, exact)
    assert_scores_as(transformers.AutoModelForCausalLM.from_pretrained(exact), quantised, documents)


OLDER_SPELLINGS = {
    "gemma3_text": {
        **{"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2, "cache_implementation": "hybrid"},
        **{"rope_theta": 9e3, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    },
    "deepseek_v3": {
        **{"rope_parameters": None, "rope_theta": 700, "head_dim": None, "rope_interleave": None, "ep_size": 1},
        **{
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
            "auto_map": {"AutoConfig": "x.Y"},
        },
        "rope_scaling": {"type": "yarn", "factor": 6, "original_max_position_embeddings": 48}
        | {"mscale": 1.2, "mscale_all_dim": 0.7},
    },
    "qwen3_next": {"rope_parameters": None, "rope_theta": 10000, "layer_types": None, "full_attention_interval": 2},
    "qwen3_5_text": {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []},
    "minimax_m2": {
        **{"rope_parameters": None, "rope_theta": 5e6, "attn_type_list": [1] * 4, "use_qk_norm": True, "use_mtp": True},
        **{"qk_norm_type": "per_layer", "use_routing_bias": True, "scoring_func": "sigmoid", "num_mtp_modules": 3},
        **{"layernorm_mlp_beta": 1.0, "mlp_intermediate_size": 8192, "shared_intermediate_size": 0},
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "attention", "mamba"], "init_method": "mup"},
    "gemma4_text": {"use_bidirectional_attention": "vision"},
    "gemma4_unified_text": {
        **{"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        **{"enable_moe_block": False, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 261},
    },
    "gpt_oss": {"experts_per_token": 3, "initial_context_length": 48},
}


@pytest.mark.parametrize("family", OLDER_SPELLINGS)
def test_the_spellings_of_published_configs_are_read(family, tmp_path, documents):
    model = save_random_model(tmp_path, family)
    edit_config(tmp_path, **OLDER_SPELLINGS[family])
    assert_scores_as(model, tmp_path, documents)


def test_latent_attention_without_a_latent_for_q_or_interleaving(tmp_path, documents):
    model = save_random_model(tmp_path / "base", "deepseek_v3", q_lora_rank=None, rope_interleave=False)
    assert_scores_as(model, tmp_path / "base", documents)
    assert "a plain deepseek_v3" in hdtrain("export", tmp_path / "base", tmp_path / "out").err
    (found,) = api.load(tmp_path / "base").score([[5, 9, 200, 4]])
    assert found == pytest.approx(logprobs(model, [5, 9, 200, 4]).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv=8.0"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping=30.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method='greedy'"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
        ("kimi_k2", {"quantization_config": {"quant_method": "compressed-tensors"}}, "pack-quantized form"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "E2B and E4B, is refused: such embeddings"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers=2"),
        ("gemma4_unified_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers=2"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block=True"),
        ("gemma4_unified_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("granitemoehybrid", {"mamba_n_groups": 2}, "mamba_n_groups=2"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit=(0.0, 0.1)"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1, 1]}, "lightning attention"),
        ("glm4_moe", {"n_group": 5}, "model.moe.groups (5) must divide"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate=False"),
        ("qwen3_next", {"scale_depth": 1.4, "transformers_version": "99.0.0"}, "scale_depth=1.4 is not a setting"),
        ("kimi_k2", {"model_type": "kimi_k2", "scale_depth": 1.4}, "scale_depth=1.4 is not a setting"),
        ("llama", {"attention_chunk_size": 4}, "attention_chunk_size=4 is not a setting"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop=0.1"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(family, changes, named, tmp_path, documents):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(family).to_dict() | changes))
    assert named in refusal("score", tmp_path, documents)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_stray_key_is_named_and_is_refused_only_if_code_may_read_it(family, tmp_path, documents):
    save_random_model(tmp_path, family)
    edit_config(tmp_path, trained_by="someone")
    assert "does not read trained_by" in hdtrain("score", tmp_path, documents).err
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})  # which may read it
    assert "trained_by='someone' is not a setting" in refusal("score", tmp_path, documents)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("model.mirror_layers=1", "layer 3 mirror layer 0, but layer 0 is a DeltaNet layer"),
        ("hd.layout=[full,full,intra,full]", "makes layer 0 full, but that is a DeltaNet layer"),
        ("parallel.tp=8", "does not divide model.deltanet.key_heads (4)"),
    ],
)
def test_what_has_no_meaning_for_deltanet_is_refused_from_the_config_alone(override, reason, tmp_path):
    hf_config("qwen3_next").save_pretrained(tmp_path)
    assert reason in refusal("plan", "+stage=hd4", f"init.checkpoint={tmp_path}", override, "--gpus=8")


@pytest.mark.exhaustive
@pytest.mark.hub
def test_a_real_granite_4_scores_as_in_transformers_and_goes_through_hd4_to_an_export(tmp_path):
    name, text = "ibm-granite/granite-4.0-350m", prose(1200)
    documents = write_jsonl(tmp_path / "text.jsonl", [{"text": text}])
    ids = transformers.AutoTokenizer.from_pretrained(name).encode(text)
    expected = logprobs(transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), ids)
    difference = (torch.tensor(scores(name, documents)[0]) - expected).abs().max()
    print(f"{difference:.1e} on {len(ids)} tokens")
    assert difference < 1e-3

    run = (f"init.checkpoint={name}", f"data.train={documents}", f"run.dir={tmp_path}", "train.progressive=false")
    run += ("train.steps=2", "train.global_batch=1", "data.seq_len=32", "data.valid_sequences=0", "optim.lr=1e-5")
    hdtrain("train", "+stage=hd4", *run, "lora.rank=4", "optim.frozen=[embeddings]")  # to spare memory
    hdtrain("export", tmp_path / "hd4", tmp_path / "out")
    assert "Paris" in hdtrain("generate", tmp_path / "out", "The capital of France is", "--max-new-tokens=4").out


def test_qwen3_5_goes_from_import_through_hd4_and_fine_tuning_to_an_export(tmp_path, corpus, documents):
    save_wrapped(tmp_path / "base", "qwen3_5_moe")
    load_tokenizer("bytes").save(tmp_path / "base")
    run = ("data.seq_len=32", "train.global_batch=2", "data.valid_fraction=0.2", "data.valid_sequences=2")
    run += (f"run.dir={tmp_path}", "optim.lr=0.01", "train.steps=4")
    log = hdtrain("train", "+stage=hd4", f"init.checkpoint={tmp_path / 'base'}", f"data.train={corpus}", *run).err
    assert "torch for 2 DeltaNet, torch for 1 full, torch for 1 full staircase" in log
    assert metrics(tmp_path / "hd4")[-1]["loss"] < metrics(tmp_path / "hd2")[0]["loss"] - 0.5
    hdtrain("probe", tmp_path / "hd4", documents, f"--output={tmp_path / 'probe'}")
    assert json.loads((tmp_path / "probe/probes.json").read_text())["layers"][0]["attention"] == [0, 0, 0, 1]

    chats = write_chats(tmp_path, [("q" * (at % 5), "answer") for at in range(30)])
    hdtrain("train", "+stage=sft", f"init.checkpoint={tmp_path / 'hd4'}", *chats, *run, f"run.dir={tmp_path / 'tuned'}")
    hdtrain("export", tmp_path / "tuned/sft", tmp_path / "out")
    exported, ids = load_export(tmp_path / "out"), json.loads(documents.read_text().splitlines()[0])["input_ids"]
    assert logprobs(exported, ids).tolist() == pytest.approx(scores(tmp_path / "tuned/sft", documents)[0], abs=1e-4)
    assert len(api.load(tmp_path / "out").generate(["The"], max_new_tokens=3)[0].token_ids) == 3
