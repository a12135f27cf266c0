"""A Hugging Face config.json as a model of ours. What cannot be represented exactly is refused by name."""

import copy
import json
import logging
import re
from functools import cache
from pathlib import Path
from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import UserError, prefixed, require
from hdtrain.families import families
from hdtrain.families.family import COMMON_KEYS, Family

log = logging.getLogger(__name__)

# Settings that we support at these values only, or unset. A family may say otherwise.
_ONLY = {
    "hidden_act": ("silu", "swish"),
    **dict.fromkeys(("attention_dropout", "router_jitter_noise"), (0,)),
    **dict.fromkeys(("mlp_bias", "use_bidirectional_attention", "is_encoder_decoder", "add_cross_attention"), (False,)),
    **dict.fromkeys(("clip_qkv", "attn_logit_softcapping", "final_logit_softcapping"), ()),
    "is_causal": (True,),
}
_OF_ALL = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "quantization_config")
_READ_FOR_ANY_MODEL = ("per_layer_config", "attention_chunk_size")  # by Transformers
# These leave a model's outputs alone: they are about its files, its first training, or how to run it.
_WITHOUT_EFFECT = (
    *("model_type", "architectures", "auto_map", "transformers_version", "transformers.js_config", "name_or_path"),
    *("dtype", "torch_dtype", "use_cache", "cache_implementation", "attn_implementation", "tokenizer_class"),
    *("initializer_range", "pretraining_tp", "ep_size", "aux_loss_alpha", "seq_aux", "gradient_checkpointing"),
    *("output_router_logits", "output_attentions", "output_hidden_states", "return_dict", "chunk_size_feed_forward"),
    *("id2label", "label2id", "problem_type", "is_decoder", "unsloth_fixed", "unsloth_version"),
)


def _with_floats(entry: dict[str, Any]) -> Any:
    """Transformers writes infinity as an object."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes(), object_hook=_with_floats)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    require(isinstance(values, dict), f"{path} does not hold a JSON object.")
    return values


def text_config(values: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal wrapper; any other config as it is."""
    for family in families().values():
        if family.wrapper and family.wrapper == values.get("model_type"):
            text = values.get("text_config") or {}
            require(isinstance(text, dict), "text_config does not hold a JSON object.")
            of_the_head = {name: values[name] for name in ("tie_word_embeddings",) if values.get(name) is not None}
            inner = text.get("model_type")  # a wrapper may hold another family too, which we may not know
            return text | of_the_head | {"model_type": family.name if inner in (None, family.wrapper) else inner}
    return values


def quantization_of(values: dict[str, Any]) -> dict[str, Any]:
    found = values.get("quantization_config") or text_config(values).get("quantization_config") or {}
    method = found.get("quant_method") if isinstance(found, dict) else None
    is_fp8 = method == "fp8" and len(found.get("weight_block_size") or (0, 0)) == 2
    require(
        method != "bitsandbytes",
        "bitsandbytes' weights are not read. Name the unquantised model or an adapter of it, or save what "
        "dequantize() gives.",
    )
    require(
        not found or method == "mxfp4" or is_fp8 or (method == "compressed-tensors" and _is_plain_int4(found)),
        f"this quantization_config (quant_method={method!r}) is not supported. These are: mxfp4, fp8, and "
        "compressed-tensors' pack-quantized form with symmetric 4-bit integers in groups.",
    )
    return found


def _is_plain_int4(quantization: dict[str, Any]) -> bool:
    plain = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    schemes = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    is_turned = quantization.get("transform_config")  # its weights then hold rotations that the model lacks
    return (
        quantization.get("format") == "pack-quantized"
        and not is_turned
        and all(each | plain == each for each in schemes)
    )


def model_config(values: dict[str, Any], where: str) -> ModelConfig:
    """`values` is the content of the config.json that messages call `where`."""
    with prefixed(where):
        quantization_of(values)
        text = text_config(values)
        name, known = text.get("model_type"), families()
        require(
            isinstance(name, str) and name in known,
            f"the model type {name!r} is not supported. These are: {', '.join(known)}.",
        )
        family = known[text["model_type"]]
        for key, allowed in {**_ONLY, **family.only}.items():
            is_supported = key in family.keys.values() or text.get(key) in (None, *allowed)
            require(is_supported, f"{key}={text.get(key)!r} is not supported.")
        hf = _as_transformers_reads(text | {"model_type": family.transformers_type})
        _check_understood(family, text, hf, where, may_read_any=_needs_other_code(family, values))
        return family.model_config(hf)


def _as_transformers_reads(values: dict[str, Any]) -> Any:
    """The family's own class fills in its defaults and reads the older spellings."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))
    except Exception as error:  # its validators raise types of their own
        raise UserError(" ".join(str(error).split())) from error


def _keys_of(family: Family) -> set[str]:
    return {*COMMON_KEYS.values(), *family.keys.values(), *_ONLY, *family.only, *family.also_reads, *_OF_ALL}


def _release(version: object) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", str(version))[:2]]


def _needs_other_code(family: Family, values: dict[str, Any]) -> bool:
    """Whether the model is defined by code that we have not seen: its own, or a later Transformers'."""
    from transformers import __version__

    has_own_code = bool(family.known_as) or "auto_map" in values or "auto_map" in text_config(values)
    return has_own_code or _release(values.get("transformers_version")) > _release(__version__)


def _check_understood(family: Family, values: dict[str, Any], hf: Any, where: str, may_read_any: bool) -> None:
    """A key that we do not read is refused if the model's code may read it."""
    understood = _keys_of(family) | {*hf.attribute_map, *hf.attribute_map.values(), *_WITHOUT_EFFECT}
    others = {
        key: value
        for key, value in values.items()
        if value is not None and key not in understood and not key.startswith("_") and not key.endswith("_token_id")
    }
    # Configs are often copied from family to family. We know what such a key would mean, and that it is not read.
    of_any_family = {key for other in families().values() for key in _keys_of(other)}
    for key, value in others.items():
        is_read = key in type(hf).__annotations__ or key in _READ_FOR_ANY_MODEL
        require(
            not is_read and (key in of_any_family or not may_read_any),
            f"{key}={value!r} is not a setting that hdtrain knows for {family.name}. If it leaves the model's outputs "
            "alone, remove it from a local copy of the file.",
        )
    if others:
        _warn_once(f"{where}: Transformers' {family.name} does not read {', '.join(others)}, and neither does hdtrain.")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
