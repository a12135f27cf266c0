"""GLM-4.5 and its successors, whose experts are DeepSeek-V3's."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import Family


class Glm4Moe(Family):
    name = "glm4_moe"
    expert_keys = {
        "moe.experts": "n_routed_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.hidden": "moe_intermediate_size",
        "moe.renormalize": "norm_topk_prob",
        "moe.scale": "routed_scaling_factor",
        "moe.groups": "n_group",
        "moe.top_groups": "topk_group",
    }
    keys = expert_keys | {"qkv_bias": "attention_bias", "q_norm": "use_qk_norm", "k_norm": "use_qk_norm"}
    always = {"moe.router": "sigmoid", "moe.expert_bias": True}
    only = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
    also_reads: tuple[str, ...] = (
        "first_k_dense_replace",
        "n_shared_experts",
        "num_nextn_predict_layers",
        "num_mtp_layers",
    )
    names = {
        "expert_bias": "mlp.gate.e_score_correction_bias",
        **{f"shared.{name}": f"mlp.shared_experts.{name}_proj.weight" for name in ("gate", "up", "down")},
    }
    partial_rope = True

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        model.moe.dense_layers = self.dense_layers(hf)
        model.moe.shared_hidden = hf.n_shared_experts * model.moe.hidden

    def dense_layers(self, hf: Any) -> list[int]:
        return list(range(min(hf.first_k_dense_replace, hf.num_hidden_layers)))

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {
            "first_k_dense_replace": len(model.moe.dense_layers),
            "n_shared_experts": model.moe.shared_hidden // max(model.moe.hidden, 1),
            "num_nextn_predict_layers": 0,
        }
