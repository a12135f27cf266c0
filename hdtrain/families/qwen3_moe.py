"""Qwen3-MoE."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import ATTENTION_BIAS, Family
from hdtrain.families.windows import read_one_window

EXPERT_KEYS = {
    "moe.experts": "num_experts",
    "moe.top_k": "num_experts_per_tok",
    "moe.hidden": "moe_intermediate_size",
    "moe.balance_loss": "router_aux_loss_coef",
    "moe.renormalize": "norm_topk_prob",
}
DENSE_LAYER_KEYS = ("mlp_only_layers", "decoder_sparse_step")


def read_dense_layers(hf: Any, model: ModelConfig) -> None:
    layers = range(model.layers)
    model.moe.dense_layers = [at for at in layers if at in hf.mlp_only_layers or (at + 1) % hf.decoder_sparse_step]


def dense_layers(model: ModelConfig) -> dict[str, Any]:
    return {"mlp_only_layers": list(model.moe.dense_layers), "decoder_sparse_step": 1}


class Qwen3Moe(Family):
    name = "qwen3_moe"
    keys = ATTENTION_BIAS | EXPERT_KEYS
    always = {"q_norm": True, "k_norm": True, "moe.balance_over": "batch"}
    also_reads = (*DENSE_LAYER_KEYS, "sliding_window", "use_sliding_window", "max_window_layers", "layer_types")

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_one_window(hf, model)
        read_dense_layers(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        window = {"sliding_window": model.window, "use_sliding_window": model.window is not None}
        return super().write(model) | window | dense_layers(model)
