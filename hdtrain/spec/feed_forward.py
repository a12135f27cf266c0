"""The gated MLP, and the mixture of such MLPs."""

from functools import cached_property

from hdtrain.config.model import ModelConfig
from hdtrain.spec.part import FLOAT32, Part, Side, Specs, TensorSpec, linear, norm
from hdtrain.spec.recompute import Recompute


def _gated_mlp(prefix: str, hidden: int, width: int, bias: bool = False) -> Specs:
    specs = linear(prefix + "gate", (width, hidden), bias=bias) | linear(prefix + "up", (width, hidden), bias=bias)
    return specs | linear(prefix + "down", (hidden, width), split=1)


class FeedForward(Part):
    experts = top_k = 0  # routed experts, and those that a row goes through
    dense_width: int  # of the MLP that every row goes through

    @cached_property
    def expert_tensors(self) -> Specs:
        """Of one routed expert. These are split by expert tensor parallelism, and are not among `tensors`."""
        return {}

    @property
    def expert_size(self) -> int:
        return sum(spec.size for spec in self.expert_tensors.values())

    def saved_bytes(self, side: Side, tp: int, width: int) -> float:
        return 3 * self.dense_width * width / tp  # gate, up, and their product

    def freed_bytes(self, level: Recompute, side: Side, tp: int, width: int) -> float:
        return (level >= Recompute.GATE_UP) * 2 * self._active_width * width / tp

    def repeated_flops(self, level: Recompute, side: Side) -> int:
        return (level >= Recompute.GATE_UP and side == "query") * 2 * 2 * self._active_width * self.model.hidden

    @property
    def _active_width(self) -> int:
        return self.dense_width + self.top_k * self.model.moe.hidden

    def routed_bytes(self, expert_tp: int, width: int) -> float:
        """Saved for each row that this rank routes."""
        return 0

    def workspace_bytes(self, side: Side, tp: int, width: int) -> float:
        return 5 * self.dense_width * width / tp


class DenseMLP(FeedForward):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self.dense_width = self.last_input = model.ffn_hidden

    def describe(self) -> Specs:
        return _gated_mlp("mlp.", self.model.hidden, self.dense_width)

    def split_sizes(self) -> dict[str, int]:
        return {"model.ffn_hidden": self.dense_width}


class MixtureOfExperts(FeedForward):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self.experts, self.top_k, self.dense_width = model.moe.experts, model.moe.top_k, model.moe.shared_hidden
        self.last_input = self.dense_width

    def describe(self) -> Specs:
        hidden, moe = self.model.hidden, self.model.moe
        specs = linear("router", (moe.experts, hidden), split=None, bias=moe.linear_bias)
        if moe.expert_bias:
            specs["expert_bias"] = TensorSpec((moe.experts,), init="zeros", trained=False)
        if moe.linear_bias:
            # Their weighted sum needs only the router's choices, so it is taken before any row leaves its rank.
            specs["down_biases"] = TensorSpec((moe.experts, hidden), init="zeros")
        if moe.shared_hidden:
            specs |= _gated_mlp("shared.", hidden, moe.shared_hidden)
        if moe.own_norms:
            names = ("router_norm", "mlp_norm_of_experts", "mlp_post_norm_of_experts", "mlp_post_norm_of_shared")
            specs |= dict.fromkeys(names, norm(self.model, hidden))
            specs["router_scales"] = TensorSpec((moe.experts,), init="ones")
        if moe.shared_gate:
            specs |= linear("shared_gate", (1, hidden), split=None)
        return specs

    @cached_property
    def expert_tensors(self) -> Specs:
        return _gated_mlp("", self.model.hidden, self.model.moe.hidden, self.model.moe.linear_bias)

    def split_sizes(self) -> dict[str, int]:
        return {"model.moe.shared_hidden": self.dense_width}

    def flops(self, side: Side) -> int:
        routed = self.top_k * sum(spec.size for spec in self.expert_tensors.values() if spec.is_matrix)
        return super().flops(side) + (side == "query") * 2 * routed

    def routed_bytes(self, expert_tp: int, width: int) -> float:
        hidden, moe = self.model.hidden, self.model.moe
        # For each choice: a copy of the row, the expert's gate and up, and its weight and indices.
        choices = moe.top_k * ((expert_tp * hidden + 2 * moe.hidden) * width + 10 * FLOAT32)
        return moe.experts * FLOAT32 + choices + (moe.shared_gate + 3 * moe.own_norms) * hidden * width
