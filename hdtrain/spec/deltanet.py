"""Gated DeltaNet: a short convolution, then a matrix of state for each value head in place of K and V."""

from dataclasses import replace
from typing import ClassVar

from hdtrain.config.model import ModelConfig
from hdtrain.spec.part import FLOAT32, Mixer, Side, Specs, TensorSpec, linear
from hdtrain.spec.recompute import Recompute

CHUNK = 64  # tokens between the states that a kernel's backward pass holds


class GatedDeltaNet(Mixer):
    name = "deltanet"
    title = "DeltaNet"
    softmax = False
    state_passes = 3  # read for the key, written, and read for the query
    names: ClassVar = {
        **{f"deltanet.{name}": f"linear_attn.{name}_proj.weight" for name in ("q", "k", "v", "beta", "dt")},
        **{f"deltanet.{name}": f"linear_attn.{name}" for name in ("q_conv", "k_conv", "v_conv", "A_log", "dt_bias")},
        "deltanet.output_gate": "linear_attn.gate_proj.weight",
        "deltanet.norm": "linear_attn.norm.weight",
        "deltanet.o": "linear_attn.out_proj.weight",
    }

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        sizes = model.deltanet
        keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
        self.convolved = {"q": keys, "k": keys, "v": values}
        self.projected = self.convolved | {"output_gate": values, "beta": sizes.value_heads, "dt": sizes.value_heads}
        self.last_input = values
        self.state_size = values * sizes.key_dim

    @classmethod
    def claims(cls, model: ModelConfig, layer: int) -> bool:
        return model.recurrent_mixer(layer) == "deltanet"

    @property
    def settings(self) -> object:
        return replace(self.model.deltanet, layers=[])

    def describe(self) -> Specs:
        hidden, sizes = self.model.hidden, self.model.deltanet
        specs: Specs = {}
        for name, width in self.projected.items():
            specs |= linear(f"deltanet.{name}", (width, hidden))
        for name, width in self.convolved.items():
            specs[f"deltanet.{name}_conv"] = TensorSpec((width, sizes.conv_size), split=0)
        specs["deltanet.A_log"] = TensorSpec((sizes.value_heads,), split=0, init="decay")
        specs["deltanet.dt_bias"] = TensorSpec((sizes.value_heads,), split=0, init="ones")
        specs["deltanet.norm"] = TensorSpec((sizes.value_dim,), init="ones")  # never zero-centred
        return specs | linear("deltanet.o", (hidden, self.convolved["v"]), split=1)

    def split_sizes(self) -> dict[str, int]:
        return {"model.deltanet.key_heads": self.model.deltanet.key_heads}

    def saved_bytes(self, side: Side, tp: int, width: int) -> float:
        # What was projected and convolved; the output before its norm, after it, and gated; the gate's SiLU.
        values = sum(self.projected.values()) + sum(self.convolved.values()) + 4 * self.convolved["v"]
        return (side == "query") * (values * width + 5 * self.model.deltanet.value_heads * FLOAT32) / tp

    def freed_bytes(self, level: Recompute, side: Side, tp: int, width: int) -> float:
        values = (level >= Recompute.ELEMENTWISE) * 2 * self.convolved["v"]
        values += (level >= Recompute.PROJECTIONS) * sum(self.projected.values())
        return (side == "query") * values * width / tp

    def workspace_bytes(self, side: Side, tp: int, width: int) -> float:
        return (side == "query") * (3 * sum(self.convolved.values()) + 2 * self.state_size / CHUNK) * width / tp

    def exchanged_bytes(self, tp: int, width: int) -> float:
        return (sum(self.convolved.values()) + self.convolved["v"]) * width / tp
