"""The files of a Hugging Face folder, written one shard at a time."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError
from hdtrain.hf.export_config import MODULE, inference_plan, plain_config, stream_config
from hdtrain.hf.names import hf_name
from hdtrain.hf.tokens import GENERATION_CONFIG, SPECIAL_IDS, generation_settings
from hdtrain.method.tensors import Shapes, is_trained
from hdtrain.model.placement import Box, TensorSource, block

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Cast:
    """`source` in `dtype`, but for the expert bias: rounded, it would choose other experts."""

    source: TensorSource
    dtype: torch.dtype

    def dtype_of(self, key: str) -> torch.dtype:
        return self.dtype if is_trained(key) else torch.float32

    def read(self, key: str, box: Box) -> Tensor:
        return self.source.read(key, box).to(self.dtype_of(key))

    def whole(self, key: str, shape: tuple[int, ...]) -> Tensor:
        return self.read(key, block(key, shape).box).contiguous()


def export_config(model: ModelConfig, hd: HDConfig, streams: int) -> dict[str, Any]:
    """config.json, without its token ids and dtype."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if plain := plain_config(inference_plan(model, hd, streams)):
        family = plain["model_type"]
        values = CONFIG_MAPPING[family].from_dict(dict(plain)).to_diff_dict() | plain
        # Transformers 4 and the servers built on it would take their default RoPE without these.
        rope = dict(plain["rope_parameters"])
        older = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if rope["rope_type"] != "default" else None}
        return values | older | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]}
    classes = {"AutoConfig": "HiddenDecodingConfig", "AutoModelForCausalLM": "HiddenDecodingForCausalLM"}
    return stream_config(model, hd, streams) | {
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{MODULE}.{name}" for auto, name in classes.items()},
    }


def write_folder(
    folder: Path, config: dict[str, Any], shapes: Shapes, weights: Cast, tokenizer: Tokenizer | None, shard_bytes: float
) -> None:
    generation = generation_settings(tokenizer)
    if tokenizer is not None:
        tokenizer.save(folder)
    _write_json(folder / GENERATION_CONFIG, {name: value for name, value in generation.items() if value is not None})
    ids = {name: generation[name] for name in SPECIAL_IDS}
    _write_json(folder / "config.json", config | ids | {"dtype": str(weights.dtype).removeprefix("torch.")})
    if "auto_map" in config:
        shutil.copyfile(Path(__file__).with_name(f"{MODULE}.py"), folder / f"{MODULE}.py")
    _write_weights(folder, config.get("base_model_type", config["model_type"]), shapes, weights, shard_bytes)


def _write_weights(folder: Path, family: str | None, shapes: Shapes, weights: Cast, shard_bytes: float) -> None:
    sizes = {key: math.prod(shape) * weights.dtype_of(key).itemsize for key, shape in shapes.items()}
    shards: list[list[str]] = []
    filled = math.inf
    for key, size in sizes.items():
        if filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(key)
        filled += size

    files: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        names = {key: hf_name(key, family) for key in keys}
        try:
            save_file({names[key]: weights.whole(key, shapes[key]) for key in keys}, folder / name, {"format": "pt"})
        except SafetensorError as error:
            raise UserError(f"Cannot write {folder / name}: {error}") from error
        shutil.copymode(folder / "config.json", folder / name)  # the library leaves it readable by its owner alone
        files |= dict.fromkeys(names.values(), name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
