"""Small exports with a tokenizer, their bases in Transformers, and TRL's trainers at their default settings."""

import os
from dataclasses import replace

import datasets
import torch

from hdtrain.config.model import HDConfig
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hf.config import model_config
from tests.families.cases import hf_config
from tests.support.chats import BYTE_TEMPLATE
from tests.support.hf import save_stream_model
from tests.support.models import random_weights

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its trainers' use

FAMILY_OF = {"dense": "qwen3", "moe": "qwen2_moe", "hybrid": "qwen3_next", "latent": "deepseek_v3"}
FAMILY_OF |= {"mixtral": "mixtral", "biased experts": "gpt_oss"}
MAIN = ("dense", "moe", "hybrid")
IDS = list(b"the value of the object is a list")
WORDS = ["the cat", "a long list", "of", "is not", "an object", "value", "x", "and so on"]


def base_config(kind):
    return hf_config(FAMILY_OF[kind], hidden_size=64, tie_word_embeddings=kind == "dense")


def save_export(folder, kind):
    """n=4 with every layer kind, and a mirror where the family can have one."""
    model = model_config(base_config(kind).to_dict(), kind)
    model = replace(model, mirror_layers=0 if kind == "hybrid" else 2)
    hd = HDConfig(layout="local-full" if kind == "hybrid" else ["intra", "local", "intra", "full"], window=3)
    weights = random_weights(model, 4, 0)
    weights.update({key: value / 4 for key, value in weights.items() if value.dim() == 2})
    return save_stream_model(folder, model, hd, 4, weights, load_tokenizer("bytes").with_chat_template(BYTE_TEMPLATE))


def variety(completions, **unused):
    return [float(len(set(text)) + sum(map(ord, text)) % 7) for text in completions]


def make_trainer(name, export, folder, lora, model=None, **settings):
    """Only what a machine without a GPU needs, the size of the run, and a learning rate that shows."""
    import peft
    import trl

    pairs = [{"prompt": one, "chosen": f" {other}", "rejected": " no"} for one in WORDS[:4] for other in WORDS]
    records = {
        "SFT": [{"prompt": each["prompt"], "completion": each["chosen"]} for each in pairs],
        "GRPO": [{"prompt": word} for word in WORDS],
    }
    settings |= {"use_cpu": True, "trust_remote_code": True, "max_steps": 2, "learning_rate": 1e-3}
    arguments = {"train_dataset": datasets.Dataset.from_list(records.get(name, pairs))}
    if name == "GRPO":
        settings["max_completion_length"], arguments["reward_funcs"] = 4, variety
    if lora:
        arguments["peft_config"] = peft.LoraConfig(task_type="SEQ_CLS" if name == "Reward" else "CAUSAL_LM")
    config = getattr(trl, f"{name}Config")(str(folder), disable_tqdm=True, **settings)
    return getattr(trl, f"{name}Trainer")(model=model or str(export), args=config, **arguments)


def train_and_check(trainer):
    """All that should train moves, and nothing else does."""
    before = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    assert trainer.args.gradient_checkpointing
    assert torch.tensor(trainer.train().training_loss).isfinite()
    for name, weight in trainer.model.named_parameters():
        assert torch.equal(weight, before[name]) != weight.requires_grad, name
