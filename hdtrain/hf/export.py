"""The files of a Hugging Face folder, written one shard at a time."""

import copy
import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.data.tokenizer import GENERATION_CONFIG, Tokenizer
from hdtrain.distributed.placement import SliceIndex, TensorSource, slice_of
from hdtrain.errors import UserError
from hdtrain.families import families
from hdtrain.hf.bundle import bundled
from hdtrain.hf.config import read_json
from hdtrain.hf.export_config import MODULE, inference_plan, naming_family, plain_config, stream_config
from hdtrain.hf.names import HFTensor, hf_tensors
from hdtrain.hf.tokens import SPECIAL_IDS, generation_settings, with_context
from hdtrain.spec.layer import layer_parts
from hdtrain.spec.tensors import is_trained, pattern_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Transformers has saved these arguments of `from_pretrained` among a base's settings: paths, and the hub's token.
_PRIVATE = re.compile(r"_?name_or_path|cache_dir|\w+_file|(use_auth_)?token")


@dataclass(frozen=True)
class Cast:
    """`source` in `dtype`, but for the patterns `float32`, and the expert bias: rounded, it would route otherwise."""

    source: TensorSource
    dtype: torch.dtype
    float32: frozenset[str] = frozenset()

    def dtype_of(self, key: str) -> torch.dtype:
        return self.dtype if is_trained(key) and pattern_of(key) not in self.float32 else torch.float32

    def read(self, key: str, index: SliceIndex) -> Tensor:
        return self.source.read(key, index).to(self.dtype_of(key))

    def whole(self, key: str, shape: tuple[int, ...]) -> Tensor:
        return self.read(key, slice_of(key, shape).box).contiguous()


def export_config(model: ModelConfig, hd: HDConfig, streams: int) -> dict[str, Any]:
    """config.json, without its token ids and dtype."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if plain := plain_config(inference_plan(model, hd, streams)):
        family = plain["model_type"]
        values = CONFIG_MAPPING[family].from_dict(copy.deepcopy(plain)).to_diff_dict() | plain
        older = _older_rope_keys(plain["rope_parameters"])
        return values | older | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]}
    # vLLM tells by its name whether a model keeps running states.
    is_hybrid = not all(parts.mixer.softmax for parts in layer_parts(model))
    classes = {
        "AutoConfig": "HiddenDecodingConfig",
        "AutoModel": "HiddenDecodingModel",
        "AutoModelForCausalLM": "HiddenDecodingForCausalLM",
        "AutoModelForSequenceClassification": "HiddenDecodingForSequenceClassification",
    }
    return stream_config(model, hd, streams) | {
        "architectures": ["HiddenDecodingHybridForCausalLM" if is_hybrid else classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{MODULE}.{name}" for auto, name in classes.items()},
    }


def _older_rope_keys(parameters: dict[str, Any]) -> dict[str, Any]:
    """Transformers 4 and the servers built on it would take their default RoPE without these."""
    rope = dict(parameters.get("full_attention", parameters))
    keys = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope["rope_type"] == "proportional":  # they have no such kind
        return {}
    if "sliding_attention" in parameters:
        keys["rope_local_base_freq"] = parameters["sliding_attention"]["rope_theta"]
    return keys | {"rope_scaling": rope if rope["rope_type"] != "default" else None}


def exported_tensors(config: dict[str, Any], model: ModelConfig, streams: int) -> dict[str, HFTensor]:
    return hf_tensors(model, streams, families().get(config["model_type"]) or naming_family(model))


def write_folder(
    folder: Path,
    config: dict[str, Any],
    tensors: dict[str, HFTensor],
    weights: Cast,
    tokenizer: Tokenizer | None,
    shard_bytes: float,
) -> None:
    if tokenizer is not None:
        tokenizer = with_context(tokenizer, config["max_position_embeddings"])
    generation = generation_settings(tokenizer)
    if tokenizer is not None:
        tokenizer.save(folder)
        _write_json(settings := folder / "tokenizer_config.json", read_json(settings))
    _write_json(folder / GENERATION_CONFIG, {name: value for name, value in generation.items() if value is not None})
    ids = {name: generation[name] for name in SPECIAL_IDS}
    _write_json(folder / "config.json", config | ids | {"dtype": str(weights.dtype).removeprefix("torch.")})
    if "auto_map" in config:
        (folder / f"{MODULE}.py").write_text(bundled(f"hdtrain.hf.{MODULE}"), encoding="utf-8")
    _write_weights(folder, tensors, weights, shard_bytes)


def _write_weights(folder: Path, tensors: dict[str, HFTensor], weights: Cast, shard_bytes: float) -> None:
    sizes = {name: math.prod(each.shape) * weights.dtype_of(each.keys[0][0]).itemsize for name, each in tensors.items()}
    shards = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=int(shard_bytes)
    )
    for name, keys in shards.filename_to_tensors.items():
        order = sorted(keys, key=sizes.__getitem__, reverse=True)  # the largest first, as reading makes copies
        try:
            save_file({key: tensors[key].assemble(weights.whole) for key in order}, folder / name, {"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"Cannot write {folder / name}: {error}") from error
        shutil.copymode(folder / "config.json", folder / name)  # the library leaves it readable by its owner alone
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    public = {key: value for key, value in values.items() if not _PRIVATE.fullmatch(key)}
    path.write_text(json.dumps(public, indent=2) + "\n")
