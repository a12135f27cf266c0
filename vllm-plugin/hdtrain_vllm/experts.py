"""vLLM's fused experts behind the trainer's router."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.platforms import current_platform

from hdtrain_vllm.shared.layer import MixtureOfExperts, Parts
from hdtrain_vllm.shared.routing import Routing, route


def _pack_after_every_load(method: Any) -> None:
    """vLLM packs weights for its CPU kernel only when it first makes that kernel."""
    process = method.process_weights_after_loading

    def process_anew(layer: nn.Module) -> None:
        method.moe_kernel = None
        process(layer)

    method.process_weights_after_loading = process_anew


class FusedMixtureOfExperts(MixtureOfExperts):
    def __init__(self, parts: Parts, streams: int, quantization: Any) -> None:
        super().__init__(parts)
        config, takes_turns = parts.config, parts.config.hidden_act == "clamped_swiglu"
        self.routing = Routing(*config.routing_settings())
        self.gate.float()  # as a router may be published
        bias = nn.Parameter(torch.empty(config.num_experts, dtype=torch.float32), requires_grad=False)
        self.expert_bias = bias if config.model.moe.expert_bias else None
        self.experts = FusedMoEFactory(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            custom_routing_function=self._route,
            router_logits_dtype=torch.float32,
            activation="swigluoai" if takes_turns else config.hidden_act,
            quant_config=quantization,
            has_bias=config.model.moe.linear_bias,
            prefix=f"{parts.prefix}.experts",
        )
        self.experts.moe_config.max_num_tokens *= streams
        if current_platform.is_cpu() and quantization is None:
            _pack_after_every_load(self.experts.routed_experts.quant_method)
        for name, stacked in self.experts.routed_experts.named_parameters():
            if takes_turns and name.startswith("w13"):
                stacked.weight_loader = self._load_in_turns
            elif name == "w2_bias" and self.experts.moe_config.tp_rank > 0:
                stacked.weight_loader = self._load_zeros  # the ranks' outputs are summed

    def _load_in_turns(self, param: Tensor, loaded_weight: Tensor, name: str, part: str, expert: int) -> None:
        """That kernel has the rows of gate and up in turns. Each goes straight to its place, so it can come again."""
        settings, experts = self.experts.moe_config, self.experts.routed_experts.expert_map_manager
        if (local := experts.map_global_to_local(expert)) >= 0:
            own = loaded_weight.chunk(settings.tp_size)[settings.tp_rank]
            param.data[local, int(part == "w3") :: 2][tuple(map(slice, own.shape))].copy_(own)

    def _load_zeros(self, param: Tensor, loaded_weight: Tensor, name: str, part: str, expert: int) -> None:
        self.experts.routed_experts.weight_loader(param, torch.zeros_like(loaded_weight), name, part, expert)

    def _route(self, gating_output: Tensor, **unused: object) -> tuple[Tensor, Tensor]:
        _, weights, chosen = route(gating_output, self.expert_bias, self.routing)
        return self.scaled(weights, chosen), chosen

    def routed(self, rows: Tensor, logits: Tensor) -> Tensor:
        return self.experts(rows, logits)
