"""gpt-oss. Its softmax over the chosen experts equals one over all, renormalised."""

from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.families.family import ATTENTION_BIAS, Family, Joined
from hdtrain.families.windows import layer_types, read_layer_types


class GptOss(Family):
    name = "gpt_oss"
    keys = ATTENTION_BIAS | {
        "moe.experts": "num_local_experts",
        "moe.top_k": "num_experts_per_tok",
        "moe.hidden": "intermediate_size",
        "moe.balance_loss": "router_aux_loss_coef",
        "swiglu_alpha": "swiglu_alpha",
        "swiglu_limit": "swiglu_limit",
    }
    always = {"attention_sinks": True, "activation": "clamped_swiglu", "moe.linear_bias": True}
    # The last two repeat num_experts_per_tok and RoPE's original length.
    also_reads = ("sliding_window", "layer_types", "experts_per_token", "initial_context_length")
    names = {
        "router": "mlp.router.weight",
        "router_bias": "mlp.router.bias",
        "down_biases": "mlp.experts.down_proj_bias",
    }

    def read(self, hf: Any, model: ModelConfig) -> None:
        super().read(hf, model)
        read_layer_types(hf, model)

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | layer_types(model)

    def joined(self, model: ModelConfig) -> list[Joined]:
        row_by_row = model.moe.hidden
        return [
            Joined("mlp.experts.gate_up_proj", ["experts.*.gate", "experts.*.up"], row_by_row, transposed=True),
            Joined("mlp.experts.gate_up_proj_bias", ["experts.*.gate_bias", "experts.*.up_bias"], row_by_row),
            Joined("mlp.experts.down_proj", ["experts.*.down"], transposed=True),
        ]
