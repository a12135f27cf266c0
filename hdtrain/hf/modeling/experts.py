"""Routed experts as grouped matmuls, and their balance loss."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from hdkernels.activations import Activation, gated
from hdkernels.routing import Routing, route
from hdtrain.hf.modeling.configuration import HiddenDecodingConfig
from hdtrain.hf.modeling.layer import MixtureOfExperts, Parts

GATHERING_COST = 3  # a copy is read, written, and read again


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`rows` are sorted by expert, and `ends` has the row after each one's last."""
    rows = rows.to(weights.dtype)
    is_aligned = not any(side * weights.itemsize % 16 for side in weights.shape[1:])
    has_kernel = rows.is_cpu or (rows.is_cuda and torch.cuda.get_device_capability(rows.device)[0] >= 8)
    if has_kernel and is_aligned and weights.dtype != torch.float64 and weights.data_ptr() % 16 == 0:
        return torch._grouped_mm(rows, weights.mT, ends)
    parts = rows.split([end - start for start, end in pairwise([0, *ends.tolist()])])
    return torch.cat([F.linear(part, weight) for part, weight in zip(parts, weights.unbind(), strict=True)])


class Experts(nn.Module):
    """Stacked, as Transformers holds every family's."""

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        count, hidden, width = config.num_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, width))
        self.gate_up_bias = nn.Parameter(torch.zeros(count, 2 * width)) if config.model.moe.linear_bias else None
        self.activation, self.count = Activation(*config.activation_settings()), count

    def forward(self, rows: Tensor, chosen: Tensor) -> Tensor:
        """[rows, hidden] and [rows, top_k] → [rows, top_k, hidden]."""
        slots, every = chosen.flatten(), torch.arange(self.count, device=rows.device)
        # torch's CUDA kernel may hang on an expert without rows, or leave its gradient unwritten. So each gets one
        # more row, unless the rows are so few that copying their experts costs less than reading all.
        is_gathered = rows.is_cuda and GATHERING_COST * len(slots) < self.count
        padded = torch.cat([slots, every]) if rows.is_cuda and not is_gathered else slots
        experts, order = padded.sort()
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)

        def linear(x: Tensor, weights: Tensor) -> Tensor:
            if is_gathered:
                return (weights[experts] @ x.to(weights.dtype)[..., None])[..., 0]
            return grouped_linear(x, weights, ends)

        inner = linear(rows.index_select(0, order // chosen.shape[1] % len(rows)), self.gate_up_proj)
        if self.gate_up_bias is not None:
            inner = inner + self.gate_up_bias[experts]
        gate, up = inner.chunk(2, -1)
        outputs = linear(gated(gate, up, self.activation), self.down_proj)
        return outputs.index_select(0, order.argsort()[: len(slots)]).view(*chosen.shape, -1)


class GroupedMixtureOfExperts(MixtureOfExperts):
    expert_bias: Tensor | None

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        config, count = parts.config, parts.config.num_experts
        self.routing = Routing(*config.routing_settings())
        self.experts = Experts(config)
        moe = config.model.moe
        self.down_biases = nn.Parameter(torch.zeros(count, config.hidden_size)) if moe.linear_bias else None
        self.register_buffer("expert_bias", torch.zeros(count, dtype=torch.float32) if moe.expert_bias else None)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """`model.to(dtype)` leaves the bias alone: rounded, it would choose other experts."""
        exact = self.expert_bias
        super()._apply(*arguments, **keywords)
        if exact is not None and self.expert_bias is not None and self.expert_bias.dtype != exact.dtype:
            self.expert_bias = exact.to(self.expert_bias.device)
        return self

    def routed(self, rows: Tensor, logits: Tensor) -> Tensor:
        _, weights, chosen = route(logits, self.expert_bias, self.routing)
        outputs = self.experts(rows, chosen)
        if self.down_biases is not None:
            outputs = outputs + self.down_biases[chosen]
        return (outputs * self.scaled(weights, chosen)[..., None]).sum(1).to(rows.dtype)


def stack_experts_on_loading(model_class: type) -> None:
    """The files have a tensor for each expert. Earlier exports have no class of this name, and are left alone."""
    stacked = {
        "mlp.experts.gate_up_proj": ["gate_proj.weight", "up_proj.weight"],
        "mlp.experts.gate_up_bias": ["gate_proj.bias", "up_proj.bias"],
        "mlp.experts.down_proj": ["down_proj.weight"],
        "block_sparse_moe.experts.gate_up_proj": ["w1.weight", "w3.weight"],
        "block_sparse_moe.experts.down_proj": ["w2.weight"],
    }
    converters = [
        WeightConverter(
            source_patterns=[f"{target.rpartition('.')[0]}.*.{part}" for part in parts],
            target_patterns=target,
            operations=[MergeModulelist(dim=0), *[Concatenate(dim=1)] * (len(parts) > 1)],
        )
        for target, parts in stacked.items()
    ]
    register_checkpoint_conversion_mapping(model_class.__name__, converters, overwrite=True)


def logits_by_stream(of_layers: Sequence[Tensor], config: HiddenDecodingConfig) -> tuple[Tensor, ...]:
    """[batch · tokens, experts] for each stream of each layer. Their softmax is the router's normalised scores."""
    if config.model.moe.router == "sigmoid":
        of_layers = [F.logsigmoid(logits) for logits in of_layers]
    return tuple(stream for logits in of_layers for stream in logits.flatten(0, 1).unbind(1))


def balance_loss(router_logits: Sequence[Tensor], top_k: int, real: Tensor | None) -> Tensor:
    """Transformers' own, over all rows: experts · Σ choices for each row · mean score. An even load gives `top_k`."""
    scores = torch.stack([logits.to(router_logits[0].device) for logits in router_logits]).softmax(-1)
    chosen = torch.zeros_like(scores).scatter_(-1, scores.topk(top_k).indices, 1)
    counted = scores.new_ones(scores.shape[1]) if real is None else real.flatten().to(scores)
    shares = counted[:, None] / (len(scores) * counted.sum().clamp(min=1))
    return scores.shape[-1] * ((chosen * shares).sum((0, 1)) * (scores * shares).sum((0, 1))).sum()
