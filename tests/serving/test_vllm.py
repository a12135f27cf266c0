"""The plug-in in the real vLLM, against the trainer. One launch runs all the cases that are selected."""

import json
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.hf.config import model_config
from hdtrain.inference.score import loaded, score
from hdtrain.stored import open_model
from tests.families.cases import CASES as FAMILIES
from tests.families.cases import NEW_PARTS, hf_config
from tests.serving.support import beside_vllm, require_vllm
from tests.support.commands import ROOT
from tests.support.hf import edit_config, load_export, save_stream_model
from tests.support.models import random_weights
from tests.support.selection import exhaustive_among, selected_parameters

pytestmark = pytest.mark.long

NEW_TOKENS = 20
# At n=8, a block of a layer with one stream has 256 tokens, and the prefix cache holds whole blocks.
PROMPTS = [np.random.RandomState(size).randint(40, size=size).tolist() for size in (259, 1, 31, 70)]
PROMPTS.append(PROMPTS[0][:100] + PROMPTS[2])
EVERY_KIND = HDConfig(layout=["intra", "local", "intra", "full"], window=3)


@dataclass
class Case:
    model: ModelConfig | Path
    streams: int = 4
    hd: HDConfig = field(default_factory=lambda: EVERY_KIND)
    options: dict = field(default_factory=dict)  # vLLM's
    edits: dict = field(default_factory=dict)  # of config.json
    refusal: str | None = None
    reloaded: bool = False  # into an engine that started on other weights
    stored_in_fp8: bool = False
    vllm_version: str | None = None  # that it claims to be


def family(name, mirror_layers=2, **changes):
    """As the family's own tests have it, in sizes that vLLM's CPU kernels take."""
    sizes = {"hidden_size": 64} | ({"head_dim": 16} if name == "olmoe" else {})
    if name.startswith("gemma4"):
        sizes |= {"head_dim": 32, "global_head_dim": 64, "moe_intermediate_size": 32}
    if name == "gpt_oss":
        sizes |= {"intermediate_size": 64, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    return replace(model_config(hf_config(name, **sizes | changes).to_dict(), name), mirror_layers=mirror_layers)


def hybrid(name, **changes):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    # Wide heads make a block, which must hold a state, shorter than the first prompt.
    return family(name, 0, head_dim=256, **sizes | changes)


def mamba():
    return family("granitemoehybrid", 0, head_dim=64, mamba_d_state=16, mamba_d_conv=4, intermediate_size=32)


TWO_RANKS, BF16 = {"tensor_parallel_size": 2}, {"dtype": "bfloat16"}
FP8 = BF16 | {"quantization": "fp8_per_channel"}
NO_WINDOW = HDConfig(layout=["intra", "full", "intra", "intra"])
HYBRID = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
WITH_LATENTS = ("deepseek_v3", "kimi_k2", "glm4_moe_lite")
SOFTMAX = [name for name in FAMILIES if name not in (*HYBRID, *WITH_LATENTS, "granitemoehybrid")]
PHYSICAL = replace(EVERY_KIND, positions="physical")
LOCAL_FULL = HDConfig(layout="local-full", window=3)
SHARED, SHARED_NO_WINDOW, SHARED_LOCAL = (replace(hd, kv="shared") for hd in (EVERY_KIND, NO_WINDOW, LOCAL_FULL))
FEW_BLOCKS = {"num_gpu_blocks_override": 12, "max_model_len": 320}

CASES = {
    **{
        name: Case(family(name, at % 3), (8, 2, 4)[at // 2 % 3], (EVERY_KIND, PHYSICAL)[at % 2])
        for at, name in enumerate(SOFTMAX)
    },
    "one stream": Case(family("qwen3_moe"), 1),
    "no window": Case(family("llama", 1, head_dim=32), hd=NO_WINDOW),
    "cc1f096": Case(ROOT / "tests/release/cc1f096/export-wide"),
    "preempted": Case(family("qwen3"), hd=NO_WINDOW, options=FEW_BLOCKS),
    # The whole forward pass is one graph, so nothing in it reads a tensor's value on the host.
    "traced": Case(family("gpt_oss"), options={"enforce_eager": False}),
    "two ranks, sinks and experts": Case(family("gpt_oss"), options=TWO_RANKS),
    "two ranks, one KV head": Case(family("olmo2"), 2, options=TWO_RANKS),
    # Dense, since in bf16 a router now and then chooses another expert.
    "deltanet": Case(hybrid("qwen3_next", mlp_only_layers=[0, 1, 2, 3]), 4, LOCAL_FULL, BF16),
    "deltanet last, two ranks": Case(hybrid("qwen3_5_text"), 2, LOCAL_FULL, BF16 | TWO_RANKS),
    "reloaded, tied": Case(family("olmo2", tie_word_embeddings=True), reloaded=True),
    "reloaded, two ranks": Case(family("gpt_oss"), options=TWO_RANKS, reloaded=True),
    "reloaded, deltanet": Case(hybrid("qwen3_5_text"), 2, LOCAL_FULL, BF16, reloaded=True),
    "shared": Case(family("llama", 0, head_dim=32), hd=SHARED_NO_WINDOW),
    "shared, preempted": Case(family("qwen3"), 8, replace(SHARED_NO_WINDOW, positions="physical"), FEW_BLOCKS),
    "shared, traced": Case(family("gpt_oss"), hd=SHARED, options={"enforce_eager": False}),
    "shared, two ranks": Case(family("gpt_oss", 1), 2, replace(SHARED, window=1), TWO_RANKS),
    "shared, deltanet": Case(hybrid("qwen3_5_text", linear_num_value_heads=2), 2, SHARED_LOCAL, BF16),
    "shared, latent": Case(family("deepseek_v3", 1), hd=SHARED_NO_WINDOW, options={"enforce_eager": False}),
    "latent": Case(family("deepseek_v3", 0), hd=NO_WINDOW, reloaded=True),
    "latent, two ranks": Case(family("deepseek_v3", q_lora_rank=None), 2, HDConfig(layout="full"), TWO_RANKS),
    "kimi_k2": Case(family("kimi_k2", 1), hd=NO_WINDOW),
    "glm4_moe_lite": Case(family("glm4_moe_lite", 1), hd=NO_WINDOW),
    "mamba": Case(mamba(), 4, LOCAL_FULL, reloaded=True),
    "mamba, two ranks": Case(mamba(), 2, SHARED_LOCAL, TWO_RANKS),
    "gemma 4, two ranks": Case(family("gemma4_text"), 2, SHARED, TWO_RANKS),
    "latent, window": Case(family("deepseek_v3"), refusal="latent attention with a sliding window, which layer 1"),
    "fp8": Case(family("qwen3"), hd=SHARED, options=FP8),
    "fp8, latent": Case(family("deepseek_v3", 0, first_k_dense_replace=4), hd=NO_WINDOW, options=FP8),
    "fp8, stored": Case(hybrid("qwen3_5_text"), 2, LOCAL_FULL, BF16, stored_in_fp8=True),
    "other quantization": Case(family("llama"), options={"quantization": "mxfp8"}, refusal="--quantization mxfp8"),
    "later vLLM": Case(
        family("llama"), vllm_version="0.36.0", refusal=r"not work with vLLM 0\.36\.0. Install 'vllm==0\.32"
    ),
    "routes": Case(family("qwen3_moe"), options={"enable_return_routed_experts": True}, refusal="-routed-experts"),
    "other swiglu": Case(family("gpt_oss", swiglu_limit=5.0), refusal=r"swiglu_limit.*5\.0"),
    "later format": Case(family("llama"), edits={"hdtrain": {"format": 99}}, refusal="format 99"),
    "option": Case(family("llama"), options={"enable_prompt_embeds": True}, refusal="--enable-prompt-embeds"),
}


def export_of(case, folder, seed=0):
    if isinstance(case.model, Path):
        return case.model
    weights = random_weights(case.model, case.streams, seed)
    # Else log-probabilities would be near −30, where float32 is not good to 1e-4.
    weights["embedding.0"] /= case.model.hidden**0.5 if case.model.tied_head else 1
    edit = save_stream_model(folder, case.model, case.hd, case.streams, weights)
    if case.edits:
        edit_config(edit, **case.edits)
    return folder


def in_fp8(folder):
    """A copy in the form of compressed-tensors, with a scale for each row."""
    copy = shutil.copytree(folder, Path(f"{folder}-fp8"))
    tensors = load_file(copy / "model.safetensors")
    for name in [name for name in tensors if re.search(r"(?<!beta)(?<!dt)_proj\.weight$", name)]:
        scale = tensors[f"{name}_scale"] = tensors[name].abs().amax(1, keepdim=True) / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, copy / "model.safetensors")
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    scheme = {"targets": ["Linear"], "weights": fp8 | {"strategy": "channel"}}
    scheme["input_activations"] = fp8 | {"strategy": "token", "dynamic": True}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    edit_config(copy, quantization_config=settings | {"config_groups": {"all": scheme}})
    return {"first_model": str(copy)}


def to_reload(case, folder):
    """Other weights to start on, and the case's own as a trainer has them in memory."""
    tensors = {name: value.clone() for name, value in load_export(folder).state_dict().items()}
    save_file(tensors, in_memory := f"{folder}.safetensors")
    return {"first_model": str(export_of(case, Path(f"{folder}-first"), seed=1)), "in_memory": in_memory}


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Each selected case's export, and what vLLM made of it."""
    require_vllm()
    root, launch = tmp_path_factory.mktemp("vllm"), {}
    for name in dict.fromkeys(each["name"] for each in selected_parameters(request)):
        folder = root / str(len(launch))
        paths = {"model": str(export_of(CASES[name], folder)), "result": f"{folder}.json"}
        paths |= to_reload(CASES[name], folder) if CASES[name].reloaded else {}
        paths |= in_fp8(folder) if CASES[name].stored_in_fp8 else {}
        paths |= {"version": CASES[name].vllm_version}
        launch[name] = paths | {"options": CASES[name].options, "prompts": PROMPTS, "new_tokens": NEW_TOKENS}
    (root / "cases.json").write_text(json.dumps(list(launch.values())))
    beside_vllm(
        *("python", Path(__file__).with_name("in_vllm.py"), root / "cases.json"),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_CI_ENV="1",  # traces, but compiles no C++
        VLLM_DISABLE_COMPILE_CACHE="1",
        VLLM_ALLOW_INSECURE_SERIALIZATION="1",  # to send the test's own function to the second rank
    )
    return {name: (each["model"], json.loads(Path(each["result"]).read_text())) for name, each in launch.items()}


def result_of(served, name):
    folder, result = served[name]
    if "error" in result:
        pytest.fail(result["traceback"][-2000:], pytrace=False)
    return folder, result


def errors_against_the_trainer(folder, requests):
    with loaded(open_model(folder)) as trainer:
        expected = list(score(trainer, [request["ids"] for request in requests]))
    pairs = zip(requests, expected, strict=True)
    return torch.cat([torch.tensor(a["logprobs"]) - torch.tensor(b[-len(a["logprobs"]) :]) for a, b in pairs]).abs()


REPEATS = set(SOFTMAX) - {*NEW_PARTS, "llama", "glm4_moe", "ministral3"} | {"kimi_k2", "glm4_moe_lite"}
# "preempted" has no window either, "shared, latent" is traced, and "mamba, two ranks" shares K and V beside a state.
REPEATS |= {"no window", "shared, traced", "shared, deltanet", "fp8, latent"}
SERVED = [name for name, case in CASES.items() if not case.refusal]


@pytest.mark.parametrize("name", exhaustive_among(SERVED, REPEATS))
def test_it_scores_and_decodes_as_the_trainer_does(served, name):
    folder, result = result_of(served, name)
    errors = errors_against_the_trainer(folder, [*result["together"], *result["again"], *result["alone"]])
    print(f"{name}: {errors.mean():.1e} on average, {errors.max():.1e} at most")
    assert len(errors) == sum(len(ids) - 1 for ids in PROMPTS) + NEW_TOKENS * (2 * len(PROMPTS) + 1)
    if name.endswith("preempted"):
        assert result["preemptions"] > 0
    else:
        assert result["again"][0]["cached"] > 0 == result["alone"][0]["cached"]
    if name.startswith("fp8"):  # three bits of mantissa, where bf16 has seven
        assert result["fp8_weights"] >= 4 * 4 and errors.mean() < 0.3
    elif "dtype" in CASES[name].options:
        assert errors.mean() < 0.1 and errors.max() < 0.5  # the first is the export's own bound for bf16
    else:
        together, again, alone = ([each["ids"] for each in result[way]] for way in ("together", "again", "alone"))
        assert errors.max() < 1e-4 and together == again and alone[0] == together[0]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.reloaded])
def test_weights_that_are_loaded_again_replace_the_first(served, name):
    """The test above holds the last of these ways to the trainer."""
    _, result = result_of(served, name)
    assert result["whole"] == result["by tensor"] == result["together"] != result["away"]


# Layer 1 reads all four streams, so layers 0 and 1 have them. The others have the final stream alone.
@pytest.mark.parametrize(("name", "rows"), [("no window", 4 + 4 + 1 + 1), ("latent", 4 + 4 + 1 + 1), ("shared", 4)])
def test_the_cache_holds_only_the_streams_that_are_read(served, name, rows):
    folder, result = result_of(served, name)
    model = open_model(folder).model
    width = model.latent.kv_rank + model.rotary_dims if name == "latent" else 2 * model.kv_heads * model.head_dim
    assert result["bytes_per_token"] == rows * width * 4


@pytest.mark.parametrize("name", ["shared"])
def test_with_shared_k_and_v_a_prompt_has_one_stream_unless_it_is_scored(served, name):
    chunks = -(-len(PROMPTS[0]) // 50)
    assert result_of(served, name)[1]["rows_alone"] == len(PROMPTS[0]) + 4 * chunks + 4 * (NEW_TOKENS - 1)


@pytest.mark.parametrize("name", ["deltanet"])
def test_a_recurrent_state_is_kept_in_float32(served, name):
    assert result_of(served, name)[1]["state_dtypes"] == ["torch.float32"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.refusal])
def test_what_it_cannot_serve_is_refused_by_name(served, name):
    assert re.search(CASES[name].refusal, served[name][1].get("error", "")), served[name][1].get("traceback")
