"""How many parameters a model has, how many a token uses, and how many one rank holds."""

from collections.abc import Callable
from dataclasses import dataclass

from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import ParallelConfig
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.spec.part import Specs, TensorSpec
from hdtrain.spec.tensors import head_key

MUON_ELEMENTS_AT_ONCE = 2**26  # of the matrices that a rank orthogonalises together

Select = Callable[[Specs], Specs]  # the tensors to count, such as `Trainable.trained`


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


def vocab_per_rank(model: ModelConfig, tp: int) -> int:
    """Padded to a multiple of 8 for the matrix units."""
    return -(-model.vocab // (8 * tp)) * 8


def layer_specs(plan: Plan, layer: LayerPlan, select: Select = dict) -> tuple[Specs, Specs]:
    """Of the layer without its routed experts, and of one of those."""
    parts, prefix = plan.parts[layer.index], f"layers.{layer.index}."
    dense = {prefix + name: spec for name, spec in parts.tensors.items()}
    expert = {f"{prefix}experts.0.{name}": spec for name, spec in parts.feed_forward.expert_tensors.items()}
    return select(dense), select(expert)


def layer_parameters(plan: Plan, layer: LayerPlan, parallel: ParallelConfig, select: Select = dict) -> Held:
    """A mirror layer's K and V weights live with its source, where their input is."""
    (dense, expert), readers = layer_specs(plan, layer, select), len(plan.fed_by(layer.index))
    local_experts = plan.parts[layer.index].feed_forward.experts // parallel.ep
    return Held(
        sum(spec.held(parallel.tp) * (readers if spec.side == "source" else 1) for spec in dense.values()),
        local_experts * sum(spec.held(parallel.expert_tp) for spec in expert.values()),
    )


def end_parameters(plan: Plan, span: range, tp: int, select: Select = dict) -> Held:
    """The embeddings and the head of the chunk with these layers. A tied head on a later chunk is a copy of E_0."""
    model, table = plan.model, TensorSpec((vocab_per_rank(plan.model, tp), plan.model.hidden))
    specs = {f"embedding.{stream}": table for stream in range(plan.streams) if span.start == 0}
    if span.stop == len(plan.layers):
        specs |= {"final_norm": TensorSpec((model.hidden,)), head_key(model): table}
    return Held(sum(spec.size for spec in select(specs).values()))


def backbone_parameters(plan: Plan) -> int:
    """All but the embedding tables and the head."""
    return plan.model.hidden + sum(layer_parameters(plan, layer, ParallelConfig()).total for layer in plan.layers)


def active_parameters(plan: Plan) -> int:
    """Of the backbone, those that one row goes through."""
    mlps = [parts.feed_forward for parts in plan.parts]
    return backbone_parameters(plan) - sum((mlp.experts - mlp.top_k) * mlp.expert_size for mlp in mlps)


def vocabulary_parameters(plan: Plan) -> int:
    return (plan.streams + (not plan.model.tied_head)) * plan.model.vocab * plan.model.hidden


def muon_workspace(plan: Plan) -> int:
    """Bytes, at most: about eight bf16 copies of the matrices that a rank has at once."""
    specs = (spec for parts in set(plan.parts) for spec in (parts.tensors | parts.feed_forward.expert_tensors).values())
    at_once = max(MUON_ELEMENTS_AT_ONCE, *(spec.size for spec in specs))
    return 8 * 2 * min(at_once, backbone_parameters(plan))
