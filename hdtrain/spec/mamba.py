"""Mamba-2: a short convolution, then a matrix of state for each head. B and C act as one K and one Q for all heads."""

from dataclasses import replace
from typing import ClassVar

from hdtrain.config.model import ModelConfig
from hdtrain.spec.part import FLOAT32, Mixer, Side, Specs, TensorSpec, linear
from hdtrain.spec.recompute import Recompute

CHUNK = 64  # tokens between the states that a kernel's backward pass holds
_VECTORS = ("A_log", "dt_bias", "D", *(f"{name}_conv{kind}" for name in "xbc" for kind in ("", "_bias")))


class Mamba2(Mixer):
    name = "mamba"
    title = "Mamba-2"
    softmax = False
    state_passes = 2  # written, and read
    names: ClassVar = {
        **{f"mamba.{name}": f"linear_attn.{name}_proj.weight" for name in ("x", "b", "c", "dt")},
        **{f"mamba.{name}": f"linear_attn.{name}" for name in _VECTORS},
        "mamba.output_gate": "linear_attn.gate_proj.weight",
        "mamba.norm": "linear_attn.norm.weight",
        "mamba.o": "linear_attn.o_proj.weight",
    }

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self.sizes = model.mamba
        self.width = self.last_input = self.sizes.heads * self.sizes.head_dim
        self.state_size = self.width * self.sizes.state_dim

    @classmethod
    def claims(cls, model: ModelConfig, layer: int) -> bool:
        return model.recurrent_mixer(layer) == cls.name

    @property
    def settings(self) -> object:
        return replace(self.sizes, layers=[])

    def describe(self) -> Specs:
        hidden, sizes = self.model.hidden, self.sizes
        specs = linear("mamba.output_gate", (self.width, hidden)) | linear("mamba.dt", (sizes.heads, hidden))
        for name, width, split in (("x", self.width, 0), ("b", sizes.state_dim, None), ("c", sizes.state_dim, None)):
            specs |= linear(f"mamba.{name}", (width, hidden), split=split)
            specs[f"mamba.{name}_conv"] = TensorSpec((width, sizes.conv_size), split)
            specs[f"mamba.{name}_conv_bias"] = TensorSpec((width,), split, "zeros")
        specs["mamba.A_log"] = TensorSpec((sizes.heads,), split=0, init="decay")
        specs["mamba.dt_bias"] = specs["mamba.D"] = TensorSpec((sizes.heads,), split=0, init="ones")
        specs["mamba.norm"] = TensorSpec((self.width,), split=0, init="ones")  # over all heads
        return specs | linear("mamba.o", (hidden, self.width), split=1)

    def split_sizes(self) -> dict[str, int]:
        return {"model.mamba.heads": self.sizes.heads}

    def saved_bytes(self, side: Side, tp: int, width: int) -> float:
        # x as projected and as convolved, the gate and its SiLU, and the output before the gate, after it and normed.
        by_head = (7 * self.width + self.sizes.heads) * width + 4 * self.sizes.heads * FLOAT32
        return (side == "query") * (by_head / tp + 4 * self.sizes.state_dim * width)

    def freed_bytes(self, level: Recompute, side: Side, tp: int, width: int) -> float:
        values = (level >= Recompute.ELEMENTWISE) * 2 * self.width
        values += (level >= Recompute.PROJECTIONS) * (2 * self.width + self.sizes.heads)
        return (side == "query") * values * width / tp

    def workspace_bytes(self, side: Side, tp: int, width: int) -> float:
        """The kernel takes a copy of B and of C for each head, and gives as many gradients."""
        copies = 4 * self.sizes.heads * self.sizes.state_dim
        return (side == "query") * ((copies + 4 * self.width) * width + 2 * self.state_size / CHUNK * FLOAT32) / tp

    def exchanged_bytes(self, tp: int, width: int) -> float:
        return (2 * self.width / tp + 2 * self.sizes.state_dim) * width
