"""From an export's tensors to vLLM's joined and sharded parameters.

A loader must call its first argument `param`: when weights come again, vLLM passes it by that name.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

# Each part's place among those that vLLM joins.
_JOINED = {
    "q_proj": ("qkv_proj", "q"),
    "k_proj": ("qkv_proj", "k"),
    "v_proj": ("qkv_proj", "v"),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
}
_JOINED_IN_DELTANET = {
    **{f"{part}_proj": ("in_proj_qkvz", place) for place, part in enumerate(("q", "k", "v", "gate"))},
    **{f"{part}_proj": ("in_proj_ba", place) for place, part in enumerate(("beta", "dt"))},
    **{f"{part}_conv": ("conv1d", place) for place, part in enumerate("qkv")},
}
_OF_DELTANET = re.compile(r"(.+\.linear_attn)\.(\w+)(\.\w+)?")
PARTS_OF_JOINED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["q_proj", "k_proj", "v_proj", "gate_proj"],
    "in_proj_ba": ["beta_proj", "dt_proj"],
}
_EXPERT_PARTS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}  # Mixtral has these names already
_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.(\w+)")  # the last is a weight, a bias or a scale
# As the export's model holds them, and so as a trainer sends them.
_STACKED_PARTS = {
    "experts.gate_up_proj": (("w1", "w3"), "weight"),
    "experts.gate_up_bias": (("w1", "w3"), "bias"),
    "experts.down_proj": (("w2",), "weight"),
    "down_biases": (("w2",), "bias"),
}
_STACKED = re.compile(rf"(.+)\.({'|'.join(_STACKED_PARTS)})")

Load = tuple[str, Tensor, tuple[Any, ...]]  # a parameter's name, the tensor, and its loader's other arguments


def load(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
    """All tensors or any of them, any number of times. Returns the names of the parameters that were written."""
    parameters, loaded = dict(model.named_parameters()), set()
    for exported, tensor in tensors:
        for name, part, arguments in _loads(exported, tensor, parameters):
            if name not in parameters:
                raise ValueError(f"The export has the tensor {exported}, for which its config.json has no place.")
            getattr(parameters[name], "weight_loader", default_weight_loader)(parameters[name], part, *arguments)
            loaded.add(name)
    return loaded


def _loads(name: str, tensor: Tensor, parameters: dict[str, Any]) -> Iterator[Load]:
    if name in parameters:
        yield name, tensor, ()
    elif expert := _EXPERT.fullmatch(name):
        mlp, index, part, kind = expert.groups()
        yield _of_expert(mlp, int(index), _EXPERT_PARTS.get(part, part), kind, tensor)
    elif stacked := _STACKED.fullmatch(name):
        parts, kind = _STACKED_PARTS[stacked[2]]
        for index, of_expert in enumerate(tensor):
            for part, values in zip(parts, of_expert.chunk(len(parts)), strict=True):
                yield _of_expert(stacked[1], index, part, kind, values)
    elif (of_mixer := _OF_DELTANET.fullmatch(name)) and of_mixer[2] in _JOINED_IN_DELTANET:
        joined, position = _JOINED_IN_DELTANET[of_mixer[2]]
        yield f"{of_mixer[1]}.{joined}{of_mixer[3] or '.weight'}", tensor, (position,)
    elif (part := name.split(".")[-2]) in _JOINED:
        joined, place = _JOINED[part]
        yield name.replace(part, joined), tensor, (place,)
    else:
        yield name, tensor, ()


def _of_expert(mlp: str, index: int, part: str, kind: str, tensor: Tensor) -> Load:
    stacked = f"{'w2' if part == 'w2' else 'w13'}_{kind}"
    return f"{mlp}.experts.routed_experts.{stacked}", tensor, (stacked, part, index)
