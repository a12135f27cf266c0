"""Small random models of each family, made by Transformers, and exports of our own."""

import json
import sys
from unittest import mock

import torch
import transformers

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hf.export import Cast, export_config, write_folder
from hdtrain.hf.export_config import stream_config
from hdtrain.inference.causal_lm import assemble
from hdtrain.method.tensors import tensor_shapes
from tests.support.models import random_weights

SHAPE = {
    "vocab_size": 261,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def save_random_model(folder, family, dtype=torch.float32, save=None, **settings):
    """Returns the model. Norms and biases are random too, so that a swap among them shows."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=float("norm" in name), std=0.15)
    model.to(dtype).save_pretrained(folder, **save or {})
    return model


@torch.no_grad()
def logprobs(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def stream_model(model, hd, streams, weights):
    """The model of the modeling file, around weights under our names."""
    return assemble(stream_config(model, hd, streams), weights)


def load_export(folder, **options):
    """As a user does: through the export's own copy of the modeling file, kept out of the user's cache."""
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder.parent / "modules")):
        try:
            return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
        finally:
            for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
                del sys.modules[name]


def save_stream_model(folder, model, hd, streams, weights, tokenizer=None):
    """An export of weights that no run made."""
    folder.mkdir(parents=True)
    config, shapes = export_config(model, hd, streams), tensor_shapes(model, streams)
    write_folder(folder, config, shapes, Cast(weights, torch.float32), tokenizer, 1e9)
    return folder


def save_byte_model(folder, seed=0, **tokenizer_settings):
    """n=3 with every layer kind and a mirror, over bytes."""
    shape = {"layers": 4, "hidden": 16, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn_hidden": 24, "vocab": 257}
    model, tokenizer = ModelConfig(**shape, mirror_layers=1), load_tokenizer("bytes")
    settings = json.loads(tokenizer.files["tokenizer_config.json"]) | tokenizer_settings
    tokenizer.files["tokenizer_config.json"] = json.dumps(settings).encode()
    hd = HDConfig(layout=["local", "intra", "full", "full"], window=4)
    return save_stream_model(folder, model, hd, 3, random_weights(model, 3, seed), tokenizer)


@torch.no_grad()
def greedy_without_cache(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return ids[len(prompt) :]
