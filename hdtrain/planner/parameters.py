"""How many parameters a model has, how many a token uses, and how many one rank holds."""

from dataclasses import dataclass

from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import ParallelConfig
from hdtrain.method.plan import LayerPlan, Plan

MUON_ELEMENTS_AT_ONCE = 2**26  # of the matrices that a rank orthogonalises together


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


def layer_parameters(plan: Plan, layer: LayerPlan, parallel: ParallelConfig) -> Held:
    """A mirror layer's K and V weights live with its source, where their input is."""
    parts, readers = plan.parts[layer.index], len(plan.fed_by(layer.index))
    dense = sum(spec.held(parallel.tp) * (readers if spec.side == "source" else 1) for spec in parts.tensors.values())
    expert = sum(spec.held(parallel.expert_tp) for spec in parts.feed_forward.expert_tensors.values())
    return Held(dense, parts.feed_forward.experts // parallel.ep * expert)


def end_parameters(plan: Plan, span: range, tp: int) -> Held:
    """The embeddings and the head of the chunk with these layers. A tied head on a later chunk is a copy of E_0."""
    model, first, last = plan.model, span.start == 0, span.stop == len(plan.layers)
    tables = first * plan.streams + (last and not (first and model.tied_head))
    return Held(tables * vocab_per_rank(model, tp) * model.hidden + last * model.hidden)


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
