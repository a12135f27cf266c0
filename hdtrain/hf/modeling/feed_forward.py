"""The gated MLP, and the mixture of such MLPs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.activations import Activation, gated
from hdkernels.routing import Routing, route
from hdtrain.hf.modeling.basics import Linear
from hdtrain.hf.modeling.configuration import HiddenDecodingConfig


class MLP(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, width: int, routed: bool = False) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, routed and config.moe_linear_bias
        is_mixtrals = routed and config.base_model_type == "mixtral"
        self.names = ("w1", "w3", "w2") if is_mixtrals else ("gate_proj", "up_proj", "down_proj")
        self.activation = Activation(config.hidden_act, config.swiglu_alpha, config.swiglu_limit)
        linears = Linear(hidden, width, bias), Linear(hidden, width, bias), Linear(width, hidden, bias=False)
        for name, linear in zip(self.names, linears, strict=True):
            self.add_module(name, linear)

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self.names)
        return down(gated(gate(x), up(x), self.activation))


class MixtureOfExperts(nn.Module):
    expert_bias: Tensor | None

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        hidden, experts, shared = config.hidden_size, config.num_experts, config.shared_expert_intermediate_size
        self.scale, groups = config.routed_scaling_factor, (config.n_group, config.topk_group)
        self.routing = Routing(config.scoring_func, config.num_experts_per_tok, config.norm_topk_prob, *groups)
        self.gate = nn.Linear(hidden, experts, config.moe_linear_bias)
        self.experts = nn.ModuleList(MLP(config, config.moe_intermediate_size, routed=True) for _ in range(experts))
        self.down_biases = nn.Parameter(torch.zeros(experts, hidden)) if config.moe_linear_bias else None
        self.shared_expert = MLP(config, shared) if shared else None
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False) if config.shared_expert_gate else None
        bias = torch.zeros(experts, dtype=torch.float32) if config.use_expert_bias else None
        self.register_buffer("expert_bias", bias)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """`model.to(dtype)` leaves the bias alone: rounded, it would choose other experts."""
        exact = self.expert_bias
        super()._apply(*arguments, **keywords)
        if exact is not None and self.expert_bias is not None and self.expert_bias.dtype != exact.dtype:
            self.expert_bias = exact.to(self.expert_bias.device)
        return self

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(rows.float(), self.gate.weight.float())
        logits = logits if self.gate.bias is None else logits + self.gate.bias
        _, weights, chosen = route(logits, self.expert_bias, self.routing)

        experts, order = chosen.flatten().sort()
        used, counts = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
        inputs = rows[order // chosen.shape[1]].split(counts)
        outputs = torch.cat([self.experts[expert](part) for expert, part in zip(used, inputs, strict=True)])
        outputs = outputs[order.argsort()].view(*chosen.shape, -1)
        if self.down_biases is not None:
            outputs = outputs + self.down_biases[chosen]
        out = (outputs * (self.scale * weights)[..., None]).sum(1).to(x.dtype).view(x.shape)
        if self.shared_expert is None:
            return out
        shared = self.shared_expert(x)
        return out + (shared if self.shared_expert_gate is None else self.shared_expert_gate(x).sigmoid() * shared)
