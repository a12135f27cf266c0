"""The gated MLP, and vLLM's fused experts behind the trainer's router. Both take [rows, hidden]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear

from hdtrain_vllm.shared.activations import Activation, gated
from hdtrain_vllm.shared.configuration import HiddenDecodingConfig
from hdtrain_vllm.shared.routing import Routing, route


class MLP(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, width: int, prefix: str) -> None:
        super().__init__()
        hidden, plain = config.hidden_size, {"bias": False, "return_bias": False}
        self.gate_up_proj = MergedColumnParallelLinear(hidden, [width] * 2, prefix=f"{prefix}.gate_up_proj", **plain)
        self.down_proj = RowParallelLinear(width, hidden, prefix=f"{prefix}.down_proj", **plain)
        self.activation = Activation(config.hidden_act, config.swiglu_alpha, config.swiglu_limit)
        self.fused = SiluAndMul() if config.hidden_act == "silu" else None

    def forward(self, rows: Tensor) -> Tensor:
        both = self.gate_up_proj(rows)
        if self.fused is not None:
            return self.down_proj(self.fused(both))
        gate, up = both.chunk(2, -1)
        return self.down_proj(gated(gate, up, self.activation))


class MixtureOfExperts(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, streams: int, prefix: str) -> None:
        super().__init__()
        hidden, experts, shared = config.hidden_size, config.num_experts, config.shared_expert_intermediate_size
        self.scale, groups = config.routed_scaling_factor, (config.n_group, config.topk_group)
        self.routing = Routing(config.scoring_func, config.num_experts_per_tok, config.norm_topk_prob, *groups)
        # In float32, as in training: rounded, they would choose other experts.
        self.gate = nn.Linear(hidden, experts, config.moe_linear_bias, dtype=torch.float32)
        bias = nn.Parameter(torch.empty(experts, dtype=torch.float32), requires_grad=False)
        self.expert_bias = bias if config.use_expert_bias else None
        self.interleaved = config.hidden_act == "clamped_swiglu"
        self.experts = FusedMoEFactory(
            num_experts=experts,
            top_k=config.num_experts_per_tok,
            hidden_size=hidden,
            intermediate_size=config.moe_intermediate_size,
            custom_routing_function=self._route,
            router_logits_dtype=torch.float32,
            activation="swigluoai" if self.interleaved else config.hidden_act,
            has_bias=config.moe_linear_bias,
            prefix=f"{prefix}.experts",
        )
        self.experts.moe_config.max_num_tokens *= streams
        self.shared_expert = MLP(config, shared, f"{prefix}.shared_expert") if shared else None
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False) if config.shared_expert_gate else None

    def _route(self, gating_output: Tensor, **unused: object) -> tuple[Tensor, Tensor]:
        _, weights, chosen = route(gating_output, self.expert_bias, self.routing)
        return self.scale * weights, chosen

    def forward(self, rows: Tensor) -> Tensor:
        # The experts come last, as they may write over their input.
        logits = self.gate(rows.float())
        if self.shared_expert is None:
            return self.experts(rows, logits)
        shared = self.shared_expert(rows)
        if self.shared_expert_gate is not None:
            shared = F.sigmoid(self.shared_expert_gate(rows)) * shared
        return shared + self.experts(rows, logits)

    def arrange_weights(self) -> None:
        """Once, when all have been loaded."""
        routed = self.experts.routed_experts
        if hasattr(routed, "w2_bias") and self.experts.moe_config.tp_rank > 0:
            routed.w2_bias.data.zero_()  # the ranks' outputs are summed
        for name, stacked in routed.named_parameters():
            if self.interleaved and name.startswith("w13"):  # that kernel has gate and up in turns
                stacked.data.copy_(stacked.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2))
