"""How many parameters a model has, how many a token uses, and how many one rank holds."""

import math
from dataclasses import dataclass, replace

from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import ParallelConfig
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.method.tensors import is_trained, layer_shapes, projection_widths

_WHOLE_ON_EVERY_RANK = ("attention_norm", "mlp_norm", "q_norm", "k_norm", "o_bias", "router")
_WITH_THE_SOURCE = ("k", "v", "k_bias", "v_bias", "k_norm")  # of a mirror layer: they live where their input is


@dataclass(frozen=True)
class Held:
    """Parameters on one rank. Routed experts are apart, as they have a data-parallel group of their own."""

    dense: int = 0
    experts: int = 0

    def __add__(self, other: "Held") -> "Held":
        return Held(self.dense + other.dense, self.experts + other.experts)

    @property
    def total(self) -> int:
        return self.dense + self.experts


def _expert_size(model: ModelConfig) -> int:
    return 3 * model.hidden * model.moe.hidden


def words_per_rank(model: ModelConfig, tp: int) -> int:
    """Padded to a multiple of 8 for the matrix units."""
    return -(-model.vocab // (8 * tp)) * 8


def layer_parameters(plan: Plan, layer: LayerPlan, parallel: ParallelConfig) -> Held:
    model, moe, dense = plan.model, plan.model.moe, 0
    # One expert stands for all: listing hundreds for each layer of each layout is slow.
    shapes = layer_shapes(replace(model, moe=replace(moe, experts=min(moe.experts, 1))), layer.index)
    if layer.moe:
        shapes["router"] = (moe.experts, model.hidden)
    readers = len(plan.fed_by(layer.index))
    for name, shape in shapes.items():
        if is_trained(name) and not name.startswith("experts."):
            copies = readers if name in _WITH_THE_SOURCE else 1
            dense += copies * math.prod(shape) // (1 if name in _WHOLE_ON_EVERY_RANK else parallel.tp)
    return Held(dense, layer.moe * moe.experts // parallel.ep * _expert_size(model) // parallel.expert_tp)


def end_parameters(plan: Plan, span: range, tp: int) -> Held:
    """The tables and the head of the chunk with these layers. A tied head on a later chunk is a copy of E_0."""
    model, first, last = plan.model, span.start == 0, span.stop == len(plan.layers)
    tables = first * plan.streams + (last and not (first and model.tied_head))
    return Held(tables * words_per_rank(model, tp) * model.hidden + last * model.hidden)


def backbone_parameters(plan: Plan) -> int:
    """All but the tables and the head."""
    return plan.model.hidden + sum(layer_parameters(plan, layer, ParallelConfig()).total for layer in plan.layers)


def active_parameters(plan: Plan) -> int:
    """Of the backbone, those that one row goes through."""
    moe = plan.model.moe
    unused = (moe.experts - moe.top_k) * _expert_size(plan.model)
    return backbone_parameters(plan) - unused * sum(layer.moe for layer in plan.layers)


def vocabulary_parameters(plan: Plan) -> int:
    return (plan.streams + (not plan.model.tied_head)) * plan.model.vocab * plan.model.hidden


def kv_width(model: ModelConfig, tp: int) -> int:
    """Of a row's K on one rank. Above the number of KV heads, ranks hold copies of a head."""
    return max(projection_widths(model)["k"] // tp, model.head_dim)
