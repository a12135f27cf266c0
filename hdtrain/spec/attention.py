"""Grouped-query attention."""

from hdtrain.config.model import ModelConfig
from hdtrain.spec.part import FLOAT32, Mixer, Shape, Side, Specs, TensorSpec, linear, norm
from hdtrain.spec.recompute import Recompute


class GroupedQueryAttention(Mixer):
    name = title = "attention"

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self.q_width, self.kv_width = model.heads * model.head_dim, model.kv_heads * model.head_dim
        self.gate_width = model.output_gate * (self.q_width if model.elementwise_gate else model.heads)
        self.last_input = model.output_gate * self.q_width
        self.pair_flops = 4 * self.q_width
        self.cached_values = 2 * self.kv_width
        self.projected = "k" if model.global_attention.values_from_keys else "kv"

    @property
    def settings(self) -> object:
        return self.model.head_dim, self.model.kv_heads, self.projected

    @property
    def cached_heads(self) -> int:
        return self.model.kv_heads

    @classmethod
    def claims(cls, model: ModelConfig, layer: int) -> bool:
        return True

    def describe(self) -> Specs:
        model = self.model
        specs = linear("q", (self.q_width, model.hidden), bias=model.qkv_bias)
        for name in self.projected:
            specs |= linear(name, (self.kv_width, model.hidden), bias=model.qkv_bias, side="source")
        if model.output_gate:
            specs |= linear("output_gate", (self.gate_width, model.hidden), bias=model.qkv_bias)
        specs |= linear("o", (model.hidden, self.q_width), split=1, bias=model.output_bias)
        if model.q_norm:
            specs["q_norm"] = self._qk_norm(self.q_width, "query")
        if model.k_norm:
            specs["k_norm"] = self._qk_norm(self.kv_width, "source")
        if model.attention_sinks:
            specs["sinks"] = TensorSpec((model.heads,), split=0, init="zeros")
        return specs

    def _qk_norm(self, width: int, side: Side) -> TensorSpec:
        if self.model.qk_norm_across_heads:
            return norm(self.model, width, split=0, side=side)
        return norm(self.model, self.model.head_dim, side=side)

    def split_sizes(self) -> dict[str, int]:
        return {"model.heads": self.model.heads, "model.kv_heads × head_dim": self.kv_width}

    def kv_shapes(self, tokens: int, streams: int, tp: int) -> tuple[Shape, ...]:
        return 2 * ((tokens, streams, self._kv_heads(tp), self.model.head_dim),)

    def _kv_heads(self, tp: int) -> int:
        """Above the number of KV heads, ranks hold copies of a head."""
        return max(1, self.model.kv_heads // tp)

    def saved_bytes(self, side: Side, tp: int, width: int) -> float:
        model = self.model
        if side != "query":
            # K and V as projected stay with their source, and the rotated K with its reader.
            return (
                (len(self.projected) + model.v_norm if side == "source" else 1)
                * self._kv_heads(tp)
                * model.head_dim
                * width
            )
        # Q as projected and as rotated; the output, also gated; the gate and its sigmoid; the log-sum-exp.
        values = (3 + model.output_gate) * self.q_width + 2 * model.elementwise_gate * self.gate_width
        return (values * width + (1 + model.q_norm) * model.heads * FLOAT32) / tp

    def freed_bytes(self, level: Recompute, side: Side, tp: int, width: int) -> float:
        elementwise, projections = level >= Recompute.ELEMENTWISE, level >= Recompute.PROJECTIONS
        if side == "query":
            return (
                (elementwise + projections)
                * (self.q_width + self.model.elementwise_gate * self.gate_width)
                * width
                / tp
            )
        copies = elementwise if side == "key" else projections * len(self.projected)
        return copies * self._kv_heads(tp) * self.model.head_dim * width

    def workspace_bytes(self, side: Side, tp: int, width: int) -> float:
        if side == "query":
            return 4 * self.q_width * width / tp
        return self.exchanged_bytes(tp, width)  # the gradients of K and V

    def exchanged_bytes(self, tp: int, width: int) -> float:
        return 2 * self._kv_heads(tp) * self.model.head_dim * width
