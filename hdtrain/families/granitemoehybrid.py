"""Granite 4, with or without Mamba-2 layers, experts and RoPE."""

import math
from typing import Any

from hdtrain.config.model import MambaConfig, ModelConfig
from hdtrain.errors import require
from hdtrain.families.family import Joined
from hdtrain.families.granite import Granite

_MAMBA = {
    "heads": "mamba_n_heads",
    "head_dim": "mamba_d_head",
    "state_dim": "mamba_d_state",
    "conv_size": "mamba_d_conv",
}
_AS_PUBLISHED = {"mamba_n_groups": 1, "mamba_conv_bias": True, "mamba_proj_bias": False}


class GraniteMoeHybrid(Granite):
    name = "granitemoehybrid"
    keys = {**Granite.keys, "moe.experts": "num_local_experts", "moe.balance_loss": "router_aux_loss_coef"}
    only = {"normalization_function": ("rmsnorm",), "position_embedding_type": ("rope", "nope")}
    also_reads = (
        *(*Granite.also_reads, *_MAMBA.values(), *_AS_PUBLISHED, "mamba_expand", "mamba_chunk_size", "time_step_limit"),
        *("layer_types", "num_experts_per_tok", "shared_intermediate_size", "init_method"),
    )
    names = {
        **{f"{mlp}.down": "shared_mlp.output_linear.weight" for mlp in ("mlp", "shared")},
        **{f"mamba.{name}": f"mamba.{name}" for name in ("A_log", "dt_bias", "D")},
        "mamba.norm": "mamba.norm.weight",
        "mamba.o": "mamba.out_proj.weight",
        "router": "block_sparse_moe.router.layer.weight",
    }

    def joined(self, model: ModelConfig) -> list[Joined]:
        return [
            *(Joined("shared_mlp.input_linear.weight", [f"{mlp}.gate", f"{mlp}.up"]) for mlp in ("mlp", "shared")),
            Joined("block_sparse_moe.input_linear.weight", ["experts.*.gate", "experts.*.up"]),
            Joined("block_sparse_moe.output_linear.weight", ["experts.*.down"]),
            Joined("mamba.in_proj.weight", [f"mamba.{name}" for name in ("output_gate", "x", "b", "c", "dt")]),
            Joined("mamba.conv1d.weight", [f"mamba.{name}_conv" for name in "xbc"], convolution=True),
            Joined("mamba.conv1d.bias", [f"mamba.{name}_conv_bias" for name in "xbc"]),
        ]

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        model.rope.layers = [hf.position_embedding_type == "rope"]
        model.ffn_hidden, moe = hf.shared_intermediate_size, model.moe
        if moe.experts:
            moe.top_k, moe.hidden, moe.shared_hidden = hf.num_experts_per_tok, hf.intermediate_size, model.ffn_hidden
        if any(layers := [kind == "linear_attention" for kind in hf.layer_types]):
            for key, value in _AS_PUBLISHED.items():
                require(getattr(hf, key) == value, f"{key}={getattr(hf, key)} is not supported.")
            limit = hf.time_step_limit
            require(limit in (None, (0, math.inf)), f"time_step_limit={limit} is not supported.")
            model.mamba = MambaConfig(layers, **{ours: getattr(hf, theirs) for ours, theirs in _MAMBA.items()})

    def write(self, model: ModelConfig) -> dict[str, Any]:
        moe, mamba, layers = model.moe, model.mamba, range(model.layers)
        sizes = {theirs: getattr(mamba, ours) for ours, theirs in _MAMBA.items()}
        sizes["mamba_expand"] = mamba.heads * mamba.head_dim // model.hidden
        return super().write(model) | {
            **(sizes if any(mamba.layers) else {"mamba_n_heads": 1}),  # Transformers checks it in any case
            "layer_types": ["mamba" if model.recurrent_mixer(layer) else "attention" for layer in layers],
            "position_embedding_type": "rope" if any(model.rope.layers) else "nope",
            "num_experts_per_tok": moe.top_k if moe.experts else 0,
            "intermediate_size": moe.hidden or model.ffn_hidden,
            "shared_intermediate_size": moe.shared_hidden if moe.experts else model.ffn_hidden,
        }
