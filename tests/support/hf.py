"""Small random models of each family, made by Transformers, and exports of our own."""

import json
import shutil
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import transformers

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hf.export import Cast, export_config, exported_tensors, write_folder
from tests.families.cases import hf_config
from tests.support.commands import scores, write_jsonl
from tests.support.models import random_weights

DOCUMENTS = [torch.randint(261, (size,), generator=torch.Generator().manual_seed(1)).tolist() for size in (300, 2, 40)]


@torch.no_grad()
def randomize(model):
    """Norms and biases too, so that a swap among them shows."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(mean=float("norm" in name and bool(tensor.any())), std=0.15)
        if name.endswith("A_log"):
            tensor.uniform_(-4, 2)  # some heads remember across chunks
        if name.endswith("layer_scalar"):
            tensor += 1
    # Gemma 4 leaves the scale of its scores to its norms. Without one, Transformers' float32 is itself 2e-4 off.
    for module in model.modules():
        if getattr(module, "scaling", None) == 1 and hasattr(module, "k_norm"):
            module.k_norm.weight /= module.head_dim**0.5
    return model.eval()


def save_random_model(folder, family, dtype=torch.float32, save=None, **settings):
    model = randomize(transformers.AutoModelForCausalLM.from_config(hf_config(family, **settings)))
    model.to(dtype).save_pretrained(folder, **save or {})
    edit_config(folder, model_type=family)  # Kimi K2 is another family to Transformers
    return model


def edit_config(folder, **changes):
    values = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in values.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))


def write_documents(folder):
    return write_jsonl(folder / "documents.jsonl", [{"input_ids": ids} for ids in DOCUMENTS])


def assert_scores_as(model, folder, documents):
    for ids, actual in zip(DOCUMENTS, scores(folder, documents), strict=True):
        torch.testing.assert_close(torch.tensor(actual), logprobs(model, ids), atol=1e-4, rtol=0)


@torch.no_grad()
def logprobs(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def load_export(folder, **options):
    """As a user does: through the export's own copy of the modeling file."""
    with modules_in(folder.parent):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


@contextmanager
def modules_in(folder):
    """Keeps an export's code out of the user's cache."""
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules")):
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
                del sys.modules[name]


def save_stream_model(folder, model, hd, streams, weights, tokenizer=None):
    """An export of weights that no run made."""
    folder.mkdir(parents=True)
    config = export_config(model, hd, streams)
    write_folder(folder, config, exported_tensors(config, model, streams), Cast(weights, torch.float32), tokenizer, 1e9)
    return folder


def save_byte_model(folder, seed=0, streams=3, **tokenizer_settings):
    """n=3 with every layer kind and a mirror, over bytes."""
    shape = {"layers": 4, "hidden": 16, "heads": 4, "kv_heads": 2, "head_dim": 8, "ffn_hidden": 24, "vocab": 257}
    model, tokenizer = ModelConfig(**shape, mirror_layers=1), load_tokenizer("bytes")
    settings = json.loads(tokenizer.files["tokenizer_config.json"]) | tokenizer_settings
    tokenizer.files["tokenizer_config.json"] = json.dumps(settings).encode()
    hd = HDConfig(layout=["local", "intra", "full", "full"], window=4)
    return save_stream_model(folder, model, hd, streams, random_weights(model, streams, seed), tokenizer)


def save_byte_base(folder, seed=0):
    """The same at n=1, in place of whatever the folder held."""
    shutil.rmtree(folder, ignore_errors=True)
    save_byte_model(folder, seed, streams=1)


@torch.no_grad()
def greedy_without_cache(model, prompt, count):
    ids = list(map(int, prompt))
    for _ in range(count):
        ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return ids[len(prompt) :]
