"""MiniMax-M2 and its successors."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import require
from hdtrain.families.family import Family
from hdtrain.families.mixtral import Mixtral


class MiniMaxM2(Family):
    name = "minimax_m2"
    keys = Mixtral.keys
    always = {
        **dict.fromkeys(("q_norm", "k_norm", "qk_norm_across_heads", "moe.expert_bias"), True),
        "moe.router": "sigmoid",
    }
    # The makers' own code reads these, and Transformers takes these values for granted.
    only = {
        **{"scoring_func": ("sigmoid",), "qk_norm_type": ("per_layer",), "shared_intermediate_size": (0,)},
        **dict.fromkeys(("use_qk_norm", "use_routing_bias"), (True,)),
        **{f"layernorm_{part}_beta": (1,) for part in ("full_attention", "linear_attention", "mlp")},
        "sliding_window": (),
    }
    also_reads = (
        *("rotary_dim", "attn_type_list", "mlp_intermediate_size", "shared_moe_mode"),
        *("use_mtp", "num_mtp_modules", "mtp_transformer_layers"),
    )
    names = {**Mixtral.names, "expert_bias": "block_sparse_moe.e_score_correction_bias"}
    names_when_stacked = {"expert_bias": "mlp.e_score_correction_bias"}
    partial_rope = True

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        kinds = set(getattr(hf, "attn_type_list", None) or [1])
        require(kinds == {1}, "attn_type_list has layers of lightning attention, which is not supported.")

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"rotary_dim": model.rotary_dims}  # vLLM reads that one
