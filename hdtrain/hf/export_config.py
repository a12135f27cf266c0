"""The config.json of an export: a plain family's where that is exact, else the modeling file's. And the way back."""

from dataclasses import asdict, replace
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from hdtrain.config.checks import check_config
from hdtrain.config.convert import from_dict
from hdtrain.config.model import HDConfig, ModelConfig, RopeConfig
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.families import families
from hdtrain.families.family import COMMON_KEYS, STACKED_EXPERTS, Family, Joined
from hdtrain.families.qwen3_moe import Qwen3Moe
from hdtrain.families.rope import rope_parameters, yarn_scale
from hdtrain.hf.config import model_config, quantization_of
from hdtrain.hf.migrations import FORMAT_VERSION, migrated
from hdtrain.hf.names import HFTensor, hf_tensors
from hdtrain.method.plan import Plan, make_plan

MODEL_TYPE = "hidden_decoding"
MODULE = "modeling_hidden_decoding"
PRESET_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral")  # a preset takes the first that fits
_NOT_OF_THE_FUNCTION = (
    *("family", "max_length", "init_std", "window", "windowed", "ffn_hidden", "attention_scale"),
    *("rope", "moe", "global_attention", *ModelConfig().recurrent_sections()),  # only in the layers that have them
)
_FREE_TO_EDIT = ("hdtrain", "use_cache", "max_position_embeddings", "router_aux_loss_coef", "output_router_logits")
_CHANGED_BY_TOOLS = ("vocab", "tied_head")  # along with the tensors, such as for new tokens


def inference_plan(model: ModelConfig, hd: HDConfig, streams: int) -> Plan:
    """The rows that the final stream depends on, whichever ones training computed."""
    require(
        streams == 1 or hd.supervise != "sum",
        "The model was trained with hd.supervise=sum, an ablation that the Hugging Face model does not implement. "
        "`hdtrain score` and `hdtrain eval --data` can run it.",
    )
    require(
        streams == 1 or hd.kv in ("separate", "shared"),
        f"The model was trained with hd.kv={hd.kv}, an ablation that the Hugging Face model does not implement. "
        "`hdtrain score` and `hdtrain eval --data` can run it.",
    )
    return make_plan(model, replace(hd, skip=True, supervise="final"), streams)


def naming_family(model: ModelConfig) -> Family:
    """Whose tensor names the modeling file has. It joins no tensors, and of all families follows only Mixtral's."""
    return families()["mixtral"] if model.family == "mixtral" else Family()


def tensors_in_memory(model: ModelConfig, streams: int) -> dict[str, HFTensor]:
    """Those of the modeling file's model, which stacks its experts."""
    mlp = "block_sparse_moe" if model.family == "mixtral" else "mlp"
    forms = [*STACKED_EXPERTS, Joined("mlp.experts.gate_up_bias", ["experts.*.gate_bias", "experts.*.up_bias"])]
    joined = [replace(form, name=form.name.replace("mlp", mlp)) for form in forms]
    return hf_tensors(model, streams, naming_family(model), joined)


def _with_planned_windows(plan: Plan) -> ModelConfig:
    """With one stream, a local layer is a windowed one."""
    windows = [layer.window for layer in plan.layers]
    return replace(plan.model, window=next(filter(None, windows), None), windowed=list(map(bool, windows)))


def _rotation(rope: RopeConfig) -> dict[str, Any]:
    """YaRN's scale on cos and sin can be stated, implied by two others, or left out."""
    amplitude = round(rope.attention_factor or yarn_scale(rope, 1), 9)
    plain = replace(rope, mscale=None, mscale_all_dim=None, attention_factor=amplitude)
    return rope_parameters(plain) | {"share": rope.share}


def _function(plan: Plan) -> list[Any]:
    """All that decides what a model of one stream computes, in one spelling."""
    model = plan.model
    moe = replace(model.moe, dense_layers=[], balance_loss=0.0, bias_rate=0.0)
    layers = []
    for layer in plan.layers:
        rope = model.rope_of(layer.index)
        rotation = None if rope is None else (model.rotary_dims, _rotation(rope))
        mlp = moe if layer.moe else model.ffn_hidden
        layers.append((layer.window, rotation, mlp, plan.parts[layer.index].mixer.settings))
    rest = {name: value for name, value in asdict(model).items() if name not in _NOT_OF_THE_FUNCTION}
    return [rest, layers, round(model.query_factor, 9)]


def plain_config(plan: Plan) -> dict[str, Any] | None:
    """The config of the model's own family, or of one for a preset, if importing it gives the same function."""
    if plan.streams > 1:
        return None
    names = [plan.model.family] if plan.model.family else PRESET_FAMILIES
    for family in (families()[name] for name in names if name in families()):
        values = family.hf_config(_with_planned_windows(plan)) | {"model_type": family.transformers_type}
        try:
            back = make_plan(model_config(values, family.name), HDConfig(layout="intra"), 1)
        except UserError:
            continue
        if _function(back) == _function(plan):
            return values
    return None


def stream_config(model: ModelConfig, hd: HDConfig, streams: int) -> dict[str, Any]:
    """The config that the modeling file reads."""
    plan = inference_plan(model, hd, streams)
    layers = plan.layers
    return {
        # Under the family's own type, Transformers would load the backbone alone wherever remote code is off.
        "model_type": MODEL_TYPE,
        "base_model_type": model.family,
        **_for_transformers(model),
        "scale_seq_times": streams - 1,
        "scale_seq_attn_per_suffix_layerwise": [not layer.cross_stream for layer in layers],
        "kv_mirror_layers": [layer.index for layer in layers if layer.mirrored],
        "kv_mirror_imitated_layers": [layer.kv_source for layer in layers if layer.mirrored],
        "hd_mixers": [parts.mixer.name for parts in plan.parts],
        "hd_ropes": [_rope_name(model, layer.index) for layer in layers],
        "hd_windows": [layer.window for layer in layers],
        "hd_positions": [layer.positions for layer in layers],
        "hd_input_streams": [layer.input_streams for layer in layers],
        "hd_key_streams": [layer.key_streams for layer in layers],
        "hd_query_streams": [layer.query_streams for layer in layers],
        "hd_heads": [_heads(parts.mixer.model) for parts in plan.parts],
        "hd_shared_kv": plan.shares_kv,
        "hdtrain": {"format": FORMAT_VERSION, "streams": streams, "model": asdict(model), "hd": asdict(hd)},
    }


def _rope_name(model: ModelConfig, layer: int) -> str | None:
    if (rope := model.rope_of(layer)) is None:
        return None
    return "main" if rope is model.rope else "windowed"


def _heads(of_layer: ModelConfig) -> list[int]:
    return [of_layer.head_dim, of_layer.kv_heads, of_layer.global_attention.values_from_keys]


def _for_transformers(model: ModelConfig) -> dict[str, Any]:
    """What tools read or change, as Qwen3-MoE spells it. The modeling file finds all else in the "hdtrain" entry."""
    values = Qwen3Moe().hf_config(model)
    for key in ("attention_bias", "sliding_window", "use_sliding_window", "decoder_sparse_step"):
        del values[key]
    if model.moe.experts:
        values["output_router_logits"] = False  # by this key, TRL knows of a balance loss
    return values | {
        "hidden_act": model.activation,
        "rotary_dim": model.rotary_dims,
        "logit_scale": model.logit_scale,  # TRL's losses read this and the cap
        "final_logit_softcapping": model.logit_cap,
    }


def read_stream_config(values: dict[str, Any], where: str) -> tuple[ModelConfig, HDConfig, int]:
    """The model, method and n that `stream_config` was given. `values` is the file that messages call `where`."""
    try:
        quantization_of(values)
        values = migrated(values)
        own = values["hdtrain"]
        require(
            own["format"] <= FORMAT_VERSION,
            f"it has export format {own['format']}, but this hdtrain reads up to {FORMAT_VERSION}. Upgrade hdtrain.",
        )
        stage = {"name": "export", "streams": own["streams"]}
        model = own["model"] | {key: values.get(COMMON_KEYS[key], own["model"][key]) for key in _CHANGED_BY_TOOLS}
        config = from_dict(Config, {"model": model, "hd": own["hd"], "stage": stage})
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
            key in _FREE_TO_EDIT or values.get(key, value) == value,
            f"{where}: {key} is {values.get(key)}, but the model was exported with {value}. "
            "Put that back, and make the change with model.* or hd.* keys when you train.",
        )
    return config.model, config.hd, config.stage.streams
