"""Checks on values that their types do not express."""

import math
import re
from pathlib import Path
from typing import Any

from hdtrain.config.convert import flatten
from hdtrain.config.fields import settings
from hdtrain.config.model import GlobalAttentionConfig, ModelConfig
from hdtrain.config.schema import Config
from hdtrain.errors import require
from hdtrain.files import is_url, require_local

# That can be frozen. The first two are one part.
PARTS = ("embeddings", "tables", "head", "backbone", "attention", "mlp", "experts", "router", "norms")


def check_config(config: Config) -> None:
    require(config.stage.name, "Say which stage to reach, such as +stage=hd4.")
    require(
        re.fullmatch(r"\w[\w-]*", config.stage.name),
        f"stage.name is {config.stage.name!r}; it names a folder, so use letters, digits, - and _.",
    )
    check_places(config)
    _check_values(config)
    require(config.data.seq_len > 1, "data.seq_len is 1, but a sequence needs at least 2 tokens.")
    check_model(config.model)
    _check_frozen(config)
    require(not (config.data.chat and config.data.pairs), "data.chat and data.pairs are both true. Choose one.")
    for name in config.data.valid_sets:
        require(re.fullmatch(r"[\w-]+", name), f"data.valid_sets has the name {name!r}. Use letters, digits, - and _.")
    require(
        all(step > 0 for step in config.checkpoint.milestones),
        f"checkpoint.milestones is {config.checkpoint.milestones}, but steps count from 1.",
    )


def check_places(config: Config) -> None:
    require(config.run.dir, "run.dir is empty. Name the folder that will hold the run.")
    check_local(config)
    for key in flatten(config.stages):
        require(not key.endswith(".checkpoint.mirror"), f"stages.{key} is set, but a run has one checkpoint.mirror.")
    if (mirror := config.checkpoint.mirror) and not is_url(path := re.sub(r"^(file|local):(//)?", "", mirror)):
        one, other = (Path(each).expanduser().resolve() for each in (path, config.run.dir))
        require(
            not (one.is_relative_to(other) or other.is_relative_to(one)),
            f"checkpoint.mirror is {mirror} and run.dir is {config.run.dir}, so one lies in the other. "
            "Choose a place that would outlive run.dir.",
        )


def check_local(config: Config) -> None:
    for key, value, rule in settings(config):
        # The keys under `stages` are checked with their stage.
        if not (rule.may_be_url or rule.is_input) and key not in ("custom", "stages"):
            require_local(key, value)


def _check_frozen(config: Config) -> None:
    frozen, model = config.optim.frozen, config.model
    for part in frozen:
        require(part in PARTS, f"optim.frozen has {part!r}. Choose from: {', '.join(PARTS)}.")
        require(
            model.moe.experts or part not in ("experts", "router"), f"optim.frozen has {part}, but the model is dense."
        )
    ends_are_frozen = {"embeddings", "tables"} & set(frozen) and (model.tied_head or "head" in frozen)
    has_new_rows = config.chain.first_new_token or not config.chain.steps  # unknown until the chain is worked out
    is_all_frozen = ends_are_frozen and "backbone" in frozen
    require(config.lora.rank or has_new_rows or not is_all_frozen, "optim.frozen leaves nothing to train.")
    require(frozen or not config.optim.frozen_steps, "optim.frozen_steps is set, but optim.frozen names no part.")
    if config.lora.rank and config.optim.frozen_steps:
        thawing = {"embeddings", "tables", *["head"] * (model.tied_head or config.lora.train_head)}
        stuck = ", ".join(part for part in frozen if part not in thawing)
        require(
            not stuck,
            f"optim.frozen_steps={config.optim.frozen_steps} would thaw {stuck}, which lora.rank={config.lora.rank} "
            "keeps frozen for good. Take that out of optim.frozen, or set lora.rank=0.",
        )


def _check_values(section: Any, prefix: str = "") -> None:
    for key, value, rule in settings(section, prefix):
        if rule.choices:
            require(value in rule.choices, f"{key} is {value!r}. Choose from: {', '.join(rule.typed_choices)}.")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            require(math.isfinite(value), f"{key} is {value}, but must be finite.")
            require(value >= 0, f"{key} is {value}, but cannot be negative.")
            require(value > 0 or rule.may_be_zero, f"{key} is {value}, but must be above 0.")
            require(value <= 1 or not rule.at_most_one, f"{key} is {value}, but is a fraction: at most 1.")
            require(value < 1 or not rule.below_one, f"{key} is {value}, but must be below 1.")


def check_model(model: ModelConfig) -> None:
    _check_values(model, "model.")
    require(
        model.heads % model.kv_heads == 0,
        f"model.heads ({model.heads}) must be a multiple of model.kv_heads ({model.kv_heads}).",
    )
    require(
        model.rotary_dims % 2 == 0 and model.rotary_dims <= model.head_dim,
        f"RoPE would rotate {model.rotary_dims} dimensions. Set model.rope.dims to an even number "
        f"up to model.head_dim ({model.head_dim}).",
    )
    require(
        model.rope.scaling not in ("llama3", "yarn") or model.rope.original_length,
        f"model.rope.scaling={model.rope.scaling} needs model.rope.original_length.",
    )
    require(
        2 * model.mirror_layers <= model.layers,
        f"model.mirror_layers is {model.mirror_layers}, but a model of {model.layers} layers "
        f"can mirror at most {model.layers // 2}.",
    )
    recurrent = {f"{name}.layers": section.layers for name, section in model.recurrent_sections().items()}
    for key, pattern in ({"windowed": model.windowed, "rope.layers": model.rope.layers} | recurrent).items():
        require(pattern, f"model.{key} is empty. Give a pattern such as [true] or [false,true].")
    used = [f"model.{key}" for key, pattern in recurrent.items() if any(pattern)]
    require(len(used) < 2, f"{' and '.join(used)} both name layers. A model has one kind of recurrent layer.")
    require(model.rope.share <= 1, f"model.rope.share is {model.rope.share}, but can be at most 1.")
    if model.global_attention != GlobalAttentionConfig():
        _check_global_attention(model)
    require(
        model.output_gate or not model.elementwise_gate, "model.elementwise_gate needs model.output_gate=true as well."
    )
    require(
        model.deltanet.value_heads % model.deltanet.key_heads == 0,
        f"model.deltanet.value_heads ({model.deltanet.value_heads}) must be a multiple of "
        f"model.deltanet.key_heads ({model.deltanet.key_heads}).",
    )
    if model.latent.kv_rank:
        _check_latent_attention(model)
    _check_feed_forward(model)


def _check_global_attention(model: ModelConfig) -> None:
    own = model.global_attention
    require(not model.latent.kv_rank, "Latent attention (model.latent.kv_rank) has no model.global_attention.")
    require(
        model.heads % (own.kv_heads or 1) == 0,
        f"model.heads ({model.heads}) must be a multiple of model.global_attention.kv_heads ({own.kv_heads}).",
    )
    has_own_rope = model.rope.dims is None and (model.rope.windowed_theta or not model.window)
    require(
        own.head_dim is None or (own.head_dim % 2 == 0 and has_own_rope and model.attention_scale),
        "model.global_attention.head_dim must be even. With heads of two sizes, also set model.attention_scale and "
        "model.rope.windowed_theta, and leave model.rope.dims unset.",
    )


def _check_latent_attention(model: ModelConfig) -> None:
    for key in ("q_norm", "k_norm", "v_norm", "output_gate", "attention_sinks", "query_growth"):
        require(not getattr(model, key), f"Latent attention (model.latent.kv_rank) has no model.{key}. Turn it off.")
    require(
        model.kv_heads == model.heads,
        f"Latent attention gives every head its own K and V. Set model.kv_heads={model.heads}.",
    )
    require(
        0 < model.latent.value_dim <= model.head_dim,
        f"model.latent.value_dim is {model.latent.value_dim}. Give 1 to model.head_dim ({model.head_dim}).",
    )
    require(
        model.rotary_dims and all(model.rope.layers),
        "Latent attention has RoPE in every layer. Set model.rope.dims above 0, and model.rope.layers=[true].",
    )


def _check_feed_forward(model: ModelConfig) -> None:
    moe = model.moe
    if moe.experts:
        require(moe.top_k <= moe.experts, f"model.moe.top_k ({moe.top_k}) exceeds model.moe.experts ({moe.experts}).")
        require(moe.hidden, "model.moe.hidden is 0. Set the width of an expert.")
        require(moe.shared_hidden or not moe.shared_gate, "model.moe.shared_gate needs model.moe.shared_hidden.")
        require(
            not moe.own_norms or (moe.shared_hidden and not moe.shared_gate and not moe.linear_bias),
            "model.moe.own_norms needs model.moe.shared_hidden, and neither shared_gate nor linear_bias.",
        )
        size, left_over = divmod(moe.experts, moe.groups)
        require(
            not left_over and (size > 1 or moe.groups == 1),
            f"model.moe.groups ({moe.groups}) must divide the {moe.experts} experts into groups of 2 or more.",
        )
        require(
            moe.top_groups <= moe.groups and moe.top_k <= moe.top_groups * size,
            f"model.moe.top_groups is {moe.top_groups}, but must be at most model.moe.groups ({moe.groups}), and "
            f"enough groups of {size} to hold model.moe.top_k ({moe.top_k}) experts.",
        )
    require(
        all(0 <= layer < model.layers for layer in moe.dense_layers),
        f"model.moe.dense_layers is {moe.dense_layers}, but the layers are 0 to {model.layers - 1}.",
    )
    require(
        model.ffn_hidden or all(map(model.is_moe, range(model.layers))),
        "model.ffn_hidden is 0, but the model has dense layers. Set their width.",
    )
