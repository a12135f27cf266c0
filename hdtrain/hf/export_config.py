"""The config.json of an export: a plain family's where that is exact, else the modeling file's. And the way back."""

from dataclasses import asdict, replace
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from hdtrain.config.checks import check_config
from hdtrain.config.convert import from_dict
from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.hf.config import FAMILIES, model_config
from hdtrain.method.plan import Plan, make_plan

FORMAT_VERSION = 1
MODEL_TYPE = "hidden_decoding"
MODULE = "modeling_hidden_decoding"
DEFAULT_CONTEXT = 2048  # Transformers needs a number where a model states none


def inference_plan(model: ModelConfig, hd: HDConfig, streams: int) -> Plan:
    """The rows that the final stream depends on, whichever ones training computed."""
    for key, value in (("hd.supervise", hd.supervise), ("hd.kv", hd.kv)):
        require(
            streams == 1 or value not in ("sum", "shared"),
            f"The model was trained with {key}={value}, an ablation that the Hugging Face model does not implement. "
            "`hdtrain score` and `hdtrain eval --data` can run it.",
        )
    return make_plan(model, replace(hd, skip=True, supervise="final", kv="separate"), streams)


def _backbone_settings(model: ModelConfig) -> dict[str, Any]:
    """What all families spell alike."""
    return {
        "vocab_size": model.vocab,
        "hidden_size": model.hidden,
        "intermediate_size": model.ffn_hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": model.max_length or DEFAULT_CONTEXT,
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.tied_head,
        "rope_parameters": _rope_parameters(model),
        "use_cache": True,
    }


def _rope_parameters(model: ModelConfig) -> dict[str, Any]:
    rope = model.rope
    if rope.scaling == "none":
        return {"rope_type": "default", "rope_theta": rope.theta}
    values = {"rope_type": rope.scaling, "rope_theta": rope.theta, "factor": rope.factor}
    if rope.scaling != "linear":
        own = ("low_freq_factor", "high_freq_factor")
        names = own if rope.scaling == "llama3" else ("beta_fast", "beta_slow", "truncate", "attention_factor")
        values["original_max_position_embeddings"] = rope.original_length
        values |= {name: getattr(rope, name) for name in names if getattr(rope, name) is not None}
    return values


def _moe_settings(model: ModelConfig) -> dict[str, Any]:
    """As Qwen3-MoE spells them."""
    moe = model.moe
    return {
        "num_experts": moe.experts,
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": moe.hidden,
        "norm_topk_prob": moe.renormalize,
        "mlp_only_layers": list(moe.dense_layers),
        "router_aux_loss_coef": moe.balance_loss,
    }


def _family_settings(plan: Plan, family: str) -> dict[str, Any]:
    """The nearest that `family` comes to the model."""
    model, moe = plan.model, plan.model.moe
    window = next((layer.window for layer in plan.layers if layer.window), None)
    values = _backbone_settings(model) | {"model_type": family}
    if family in ("llama", "qwen3", "qwen3_moe"):
        values["attention_bias"] = model.qkv_bias
    if family != "llama":
        values["sliding_window"] = window
    if family.startswith("qwen"):
        values["use_sliding_window"] = window is not None
    if family in ("qwen2", "qwen3"):
        values["layer_types"] = ["sliding_attention" if layer.window else "full_attention" for layer in plan.layers]
        values["max_window_layers"] = next((layer.index for layer in plan.layers if layer.window), model.layers)
    if family == "qwen3_moe":
        values |= _moe_settings(model) | {"decoder_sparse_step": 1}
    if family == "mixtral":
        values |= {"num_local_experts": moe.experts, "num_experts_per_tok": moe.top_k}
        values |= {"intermediate_size": moe.hidden, "router_aux_loss_coef": moe.balance_loss}
    return values


def _function(model: ModelConfig, windows: list[int | None]) -> list[Any]:
    """All that decides what a model of one stream computes, in one spelling."""
    sparse = [model.is_moe(layer) for layer in range(model.layers)]
    moe = replace(model.moe, dense_layers=[], balance_loss=0.0, bias_rate=0.0) if any(sparse) else None
    apart = ("family", "max_length", "init_std", "window", "windowed", "rope", "moe", "ffn_hidden")
    rest = {name: value for name, value in asdict(model).items() if name not in apart}
    return [rest, windows, sparse, moe, all(sparse) or model.ffn_hidden, model.rotary_dims, _rope_parameters(model)]


def plain_config(plan: Plan) -> dict[str, Any] | None:
    """The config of the model's own family, or of any for a preset, if importing it gives the same function."""
    model = plan.model
    if plan.streams > 1:
        return None
    for family in [model.family] if model.family else FAMILIES:
        values = _family_settings(plan, family)
        try:
            back = model_config(values, family)
        except UserError:
            continue
        windows = [back.window_of(layer) for layer in range(back.layers)]
        if _function(back, windows) == _function(model, [layer.window for layer in plan.layers]):
            return values
    return None


def stream_config(model: ModelConfig, hd: HDConfig, streams: int) -> dict[str, Any]:
    """The config that the modeling file reads."""
    layers, moe = inference_plan(model, hd, streams).layers, model.moe
    return {
        # Under the family's own type, Transformers would load the backbone alone wherever remote code is off.
        "model_type": MODEL_TYPE,
        "base_model_type": model.family,
        **_backbone_settings(model),
        **{name: getattr(model, name) for name in ("q_norm", "k_norm", "qkv_bias", "output_bias", "output_gate")},
        "rotary_dim": model.rotary_dims,
        **_moe_settings(model),
        "shared_expert_intermediate_size": moe.shared_hidden,
        "scoring_func": moe.router,
        "routed_scaling_factor": moe.scale,
        "use_expert_bias": moe.expert_bias,
        "scale_seq_times": streams - 1,
        "scale_seq_attn_per_suffix_layerwise": [not layer.cross_stream for layer in layers],
        "kv_mirror_layers": [layer.index for layer in layers if layer.mirrored],
        "kv_mirror_imitated_layers": [layer.kv_source for layer in layers if layer.mirrored],
        "hd_windows": [layer.window for layer in layers],
        "hd_positions": [layer.positions for layer in layers],
        "hd_input_streams": [layer.input_streams for layer in layers],
        "hd_key_streams": [layer.key_streams for layer in layers],
        "hd_query_streams": [layer.query_streams for layer in layers],
        "hdtrain": {"format": FORMAT_VERSION, "streams": streams, "model": asdict(model), "hd": asdict(hd)},
    }


def read_stream_config(values: dict[str, Any], where: str) -> tuple[ModelConfig, HDConfig, int]:
    """The model, method and n that `stream_config` was given. `values` is the file that messages call `where`."""
    try:
        own = values["hdtrain"]
        require(
            own["format"] <= FORMAT_VERSION,
            f"it has export format {own['format']}, but this hdtrain reads up to {FORMAT_VERSION}. Upgrade hdtrain.",
        )
        stage = {"name": "export", "streams": own["streams"]}
        config = from_dict(Config, {"model": own["model"], "hd": own["hd"], "stage": stage})
        check_config(config)
        expected = stream_config(config.model, config.hd, config.stage.streams)
    except (KeyError, TypeError, OmegaConfBaseException) as error:
        reason = f"it lacks {error}" if type(error) is KeyError else str(error).splitlines()[0]
        raise UserError(f'{where}: its "hdtrain" entry is damaged, or from a later release ({reason}).') from error
    except UserError as error:
        raise UserError(f"{where}: {error}") from error
    # Else Transformers and hdtrain would read two different models out of one folder.
    for key, value in expected.items():
        require(
            key in ("hdtrain", "use_cache", "max_position_embeddings") or values.get(key, value) == value,
            f"{where}: {key} is {values.get(key)}, but the model was exported with {value}. "
            "Put that back, and make the change with model.* or hd.* keys when you train.",
        )
    return config.model, config.hd, config.stage.streams
