"""The mathematics of a layer, for the export and for vLLM alike. Each gives it its linears, experts and attention.

Activations are […, tokens, streams, hidden]. A count of streams in config.json means the last so many.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration import HiddenDecodingConfig
from .rotation import Rotations


class Projections(NamedTuple):
    """Linears of one input, by the names under which a module holds them: tools replace them by name."""

    names: Sequence[str]
    widths: Sequence[int] | None = None  # of the outputs, where one linear makes several


def by_rows(module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Quantised linears take no more dimensions than a plain model has."""
    return module(x.flatten(0, -2)).view(*x.shape[:-1], -1)


def project(owner: nn.Module, projections: Projections, x: Tensor) -> Sequence[Tensor]:
    outputs = [by_rows(getattr(owner, name), x) for name in projections.names]
    return outputs if projections.widths is None else outputs[0].split(list(projections.widths), -1)


def last(x: Tensor, streams: int, tokens: int | None = None) -> Tensor:
    x = x if tokens is None else x[..., -tokens:, :, :]
    return x if x.shape[-2] <= streams else x[..., -streams:, :].contiguous()


@dataclass(frozen=True)
class Parts(ABC):
    """Makes the modules of an engine. Under tensor parallelism, a width is that of all ranks together."""

    config: HiddenDecodingConfig
    prefix: str = "model"  # the name of the module that will hold them

    def within(self, name: str) -> "Parts":
        return replace(self, prefix=f"{self.prefix}.{name}")

    def optional_norm(self, width: int, present: bool) -> nn.Module:
        return self.norm(width) if present else nn.Identity()

    def joins_queries(self, layer: int) -> bool:
        """Whether Q comes from the rows of K and V, and so from the same matmul."""
        return False

    @abstractmethod
    def embedding(self) -> nn.Module: ...

    @abstractmethod
    def norm(self, width: int, eps: float | None = None) -> nn.Module: ...

    @abstractmethod
    def norm_across_heads(self, heads: int, size: int, zero_centered: bool) -> nn.Module: ...

    @abstractmethod
    def parameter(self, *shape: int, by_heads: bool = False) -> nn.Parameter:
        """Ranks share out its first dimension if it is `by_heads`."""

    @abstractmethod
    def constant(self, owner: nn.Module, name: str) -> None:
        """Adds a number to `owner` that is stored, and never trained."""

    @abstractmethod
    def projections(self, owner: nn.Module, widths: dict[str, int], bias: bool, head_dim: int = 0) -> Projections:
        """Adds linears of the hidden state to `owner`. K and V come with their `head_dim`."""

    @abstractmethod
    def linear(self, name: str, inputs: int, width: int, bias: bool, by_heads: bool) -> nn.Module:
        """Ranks share out its outputs if they are `by_heads`. Else each makes all."""

    @abstractmethod
    def output_projection(self, name: str, width: int, bias: bool) -> nn.Module: ...

    @abstractmethod
    def activation(self) -> Callable[..., Tensor]:
        """Of what `projections` makes of gate_proj and up_proj."""

    @abstractmethod
    def sinks(self, layer: int) -> nn.Parameter: ...

    @abstractmethod
    def softmax_attention(self, layer: int, sinks: Tensor | None) -> nn.Module:
        """It takes q, k and v as […, tokens, streams, heads, head_dim], the sinks, and the step."""

    @abstractmethod
    def latent_attention(self, layer: int, expand: Callable[[Tensor], Sequence[Tensor]]) -> nn.Module:
        """It takes Q's plain and rotated dimensions, the latent, K's rotated dimensions and the step."""

    @abstractmethod
    def state_space(self, layer: int, weights: Callable[[], Any]) -> nn.Module:
        """Mamba-2's convolution and recurrence. It takes x, B, C, the step size before its softplus, and the step."""

    @abstractmethod
    def mixture_of_experts(self, layer: int) -> nn.Module: ...

    @abstractmethod
    def other_mixer(self, layer: int) -> nn.Module:
        """Called like `Attention`, in a layer that has another mixer."""


class Attention(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config, model = parts.config, parts.config.model
        heads, bias = config.num_attention_heads, model.qkv_bias
        size, kv_heads, values_from_keys = config.heads_of(layer)
        self.head_dim, self.across_heads = size, model.qk_norm_across_heads
        self.v_norm_eps = config.rms_norm_eps if model.v_norm else None
        self.growth = (model.query_growth, model.query_growth_length) if model.query_growth else None
        self.rotation = config.rope_of(layer), config.hd_positions[layer]

        widths = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        if values_from_keys:
            del widths["v_proj"]
        self.of_queries = None
        if not parts.joins_queries(layer):
            self.of_queries = parts.projections(self, {"q_proj": widths.pop("q_proj")}, bias)
        self.of_source = parts.projections(self, widths, bias, size)
        self.o_proj = parts.output_projection("o_proj", heads * size, model.output_bias)
        gate = {"gate_proj": heads * size if model.elementwise_gate else heads}
        self.of_gate = parts.projections(self, gate, bias) if model.output_gate else None

        def head_norm(count: int) -> nn.Module:
            if self.across_heads:
                return parts.norm_across_heads(count, size, model.zero_centered_norms)
            return parts.norm(size)

        self.q_norm = head_norm(heads) if model.q_norm else nn.Identity()
        self.k_norm = head_norm(kv_heads) if model.k_norm else nn.Identity()
        self.sinks = parts.sinks(layer) if model.attention_sinks else None
        self.core = parts.softmax_attention(layer, self.sinks)

    def forward(self, x: Tensor, source: Tensor, step: Rotations) -> Tensor:
        """Queries come from x, and keys and values from `source`."""
        own = () if self.of_queries is None else project(self, self.of_queries, x)
        q, k, *values = *own, *project(self, self.of_source, source)
        v = (values[0] if values else k).unflatten(-1, (-1, self.head_dim))
        if self.v_norm_eps is not None:
            v = F.rms_norm(v, (self.head_dim,), eps=self.v_norm_eps)
        q = step.rotate(self._heads(q, self.q_norm), *self.rotation)
        k = step.rotate(self._heads(k, self.k_norm), *self.rotation)
        if self.growth is not None:
            steps = step.row_positions(q, self.rotation[1]) // self.growth[1]
            q = q * (1 + self.growth[0] * steps.log1p()).to(q.dtype)[..., None, None]
        out = self.core(q, k, v, self.sinks, step)
        if self.of_gate is not None:
            (gate,) = project(self, self.of_gate, x)
            out = out * gate.sigmoid().unflatten(-1, (out.shape[-2], -1))
        return by_rows(self.o_proj, out.flatten(-2))

    def _heads(self, x: Tensor, norm: nn.Module) -> Tensor:
        sizes = -1, self.head_dim
        return norm(x).unflatten(-1, sizes) if self.across_heads else norm(x.unflatten(-1, sizes))


class MLP(nn.Module):
    def __init__(self, parts: Parts, width: int) -> None:
        super().__init__()
        self.gate_and_up = parts.projections(self, {"gate_proj": width, "up_proj": width}, bias=False)
        self.down_proj, self.activation = parts.output_projection("down_proj", width, bias=False), parts.activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(*project(self, self.gate_and_up, x.flatten(0, -2)))).view(x.shape)


class Router(nn.Module):
    """No nn.Linear, so that tools neither quantise nor adapt it. Rounded logits would choose other experts."""

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.num_experts, config.hidden_size))
        self.bias = nn.Parameter(torch.zeros(config.num_experts)) if config.model.moe.linear_bias else None

    def forward(self, rows: Tensor) -> Tensor:
        device = rows.device.type
        # Only where needed, as vLLM cannot split a graph that has such a region.
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            logits = rows.float() @ self.weight.float().T
        return logits if self.bias is None else logits + self.bias


class MixtureOfExperts(nn.Module, ABC):
    """An engine's subclass adds the routed experts."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        config, moe, hidden = parts.config, parts.config.model.moe, parts.config.hidden_size
        self.scale, self.own_norms = moe.scale, moe.own_norms
        self.gate = Router(config)
        self.shared_expert = MLP(parts.within("shared_expert"), moe.shared_hidden) if moe.shared_hidden else None
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False) if moe.shared_gate else None
        self.expert_scales = parts.parameter(config.num_experts) if moe.own_norms else None
        self.router_norm = parts.optional_norm(hidden, moe.own_norms)
        self.experts_norm = parts.optional_norm(hidden, moe.own_norms)
        self.experts_post_norm = parts.optional_norm(hidden, moe.own_norms)
        self.shared_post_norm = parts.optional_norm(hidden, moe.own_norms)

    def scaled(self, weights: Tensor, chosen: Tensor) -> Tensor:
        """From the router's weights of the chosen experts."""
        return self.scale * (weights if self.expert_scales is None else weights * self.expert_scales[chosen])

    @abstractmethod
    def routed(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The weighted sum of each row's experts."""

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the router's logits. `residual` is x before the layer's norm."""
        rows = ranked = x.flatten(0, -2)
        shared = None if self.shared_expert is None else self.shared_post_norm(self.shared_expert(rows))
        if self.shared_expert_gate is not None:
            shared = self.shared_expert_gate(rows).sigmoid() * shared
        if self.own_norms:
            rows = self.experts_norm(residual.flatten(0, -2))
            ranked = self.router_norm(residual.flatten(0, -2)) * x.shape[-1] ** -0.5
        logits = self.gate(ranked)
        out = self.experts_post_norm(self.routed(rows, logits))  # last, as vLLM's experts may write over their input
        return (out if shared is None else out + shared).view(x.shape), logits.view(*x.shape[:-1], -1)


class Layer(nn.Module):
    layer_scalar: Tensor

    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config, model, hidden = parts.config, parts.config.model, parts.config.hidden_size
        self.key_streams, self.query_streams = config.hd_key_streams[layer], config.hd_query_streams[layer]
        pre, post = model.norm_position != "post", model.norm_position != "pre"

        self.input_layernorm = parts.optional_norm(hidden, pre)
        self.mixer_name = "linear_attn" if config.is_recurrent(layer) else "self_attn"
        inner = parts.within(self.mixer_name)
        mixer = Attention(inner, layer) if config.mixer_of(layer) == "attention" else inner.other_mixer(layer)
        self.add_module(self.mixer_name, mixer)
        self.attention_output_layernorm = parts.optional_norm(hidden, post)

        self.post_attention_layernorm = parts.optional_norm(hidden, pre)  # by custom, the name of the MLP's input norm
        self.has_experts = config.has_experts(layer)
        self.mlp_name = "block_sparse_moe" if config.base_model_type == "mixtral" else "mlp"
        inner = parts.within(self.mlp_name)
        mlp = inner.mixture_of_experts(layer) if self.has_experts else MLP(inner, config.intermediate_size)
        self.add_module(self.mlp_name, mlp)
        self.post_feedforward_layernorm = parts.optional_norm(hidden, post)

        self.residual_scale, self.has_scalar = model.residual_scale, model.layer_scalars
        if self.has_scalar:
            parts.constant(self, "layer_scalar")

    def forward(
        self, x: Tensor, mirrored: Tensor | None, tokens: int | None, step: Rotations
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The last `tokens` of the output; the normalised input, for a mirror layer; any router's logits."""
        mixer, mlp = getattr(self, self.mixer_name), getattr(self, self.mlp_name)
        normed = self.input_layernorm(x)
        source = last(normed if mirrored is None else mirrored, self.key_streams)
        mixed = mixer(last(normed, self.query_streams, tokens), source, step)
        x = self._added(last(x, self.query_streams, tokens), self.attention_output_layernorm(mixed))
        fed = self.post_attention_layernorm(x)
        fed, router_logits = mlp(fed, x) if self.has_experts else (mlp(fed), None)
        x = self._added(x, self.post_feedforward_layernorm(fed))
        if self.has_scalar:
            x = x * self.layer_scalar.to(x.dtype)
        return x, normed, router_logits

    def _added(self, x: Tensor, update: Tensor) -> Tensor:
        return x + (update if self.residual_scale == 1 else update * self.residual_scale)
