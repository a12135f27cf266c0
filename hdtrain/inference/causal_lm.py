"""Any stored model as the model of the modeling file, in memory: what generation and the harness run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hdtrain.backbone.tensors import tensor_shapes
from hdtrain.config.kernels import AUTO, KernelChoice
from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.doctor.inference import generation_kernels
from hdtrain.hf.export import Cast, exported_tensors
from hdtrain.hf.export_config import inference_plan, stream_config
from hdtrain.hf.names import HEAD, TABLE, HFTensor
from hdtrain.hf.tokens import SPECIAL_IDS, generation_settings
from hdtrain.stored import StoredModel


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def default_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def read_tensors(stored: StoredModel, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    stored.verify()
    weights, shapes = Cast(stored.weights, dtype), tensor_shapes(stored.model, stored.streams)
    # A copy, as a slice of a safetensors file is an unaligned view of that file.
    return {key: weights.whole(key, shape).to(device, copy=True) for key, shape in shapes.items()}


def named(tensors: Mapping[str, Tensor], expected: dict[str, HFTensor]) -> dict[str, Tensor]:
    return {name: tensor.assemble(lambda key, shape: tensors[key]) for name, tensor in expected.items()}


def assemble(model_config: ModelConfig, hd: HDConfig, streams: int, tensors: Mapping[str, Tensor]) -> Any:
    """The model of the modeling file around `tensors`, which have our names and are not copied."""
    from hdtrain.hf.modeling_hidden_decoding import HiddenDecodingConfig, HiddenDecodingForCausalLM

    config = stream_config(model_config, hd, streams)
    with torch.device("meta"):
        model = HiddenDecodingForCausalLM(HiddenDecodingConfig(**config))
    state = named(tensors, exported_tensors(config, model_config, streams))
    model.load_state_dict({HEAD: state[TABLE]} | state, assign=True)
    model.tie_weights()
    return model.eval()


def causal_lm(
    stored: StoredModel,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    kernels: KernelChoice = AUTO,
) -> Any:
    """It knows the model's special tokens, but not a base model's sampling defaults: callers choose their own."""
    inference_plan(stored.model, stored.hd, stored.streams)  # an ablation is refused before its weights are read
    device = device or default_device()
    dtype = dtype or default_dtype(device)
    checked = generation_kernels(stored.model, device, dtype, kernels)
    model = assemble(stored.served, stored.hd, stored.streams, read_tensors(stored, device, dtype))
    model.kernels = checked
    settings = generation_settings(stored.tokenizer)
    for name in SPECIAL_IDS:
        setattr(model.generation_config, name, settings[name])
    return model


@torch.no_grad()
def logprobs(model: Any, ids: list[int]) -> list[float]:
    """Of each token after the first, under any causal model of Transformers."""
    if len(ids) < 2:
        return []
    tokens = torch.tensor(ids, device=model.device)
    logits = model(tokens[None, :-1], use_cache=False).logits[0]
    parts = zip(logits.split(1024), tokens[1:, None].split(1024), strict=True)  # bounds the float32 copies
    return torch.cat([part.float().log_softmax(-1).gather(1, targets)[:, 0] for part, targets in parts]).tolist()
