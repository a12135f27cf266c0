"""The mathematics of a layer, for the export and for vLLM alike. Each gives it its linears, experts and attention.

Activations are […, tokens, streams, hidden]. A count of streams in config.json means the last so many.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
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
    def norm_across_heads(self, heads: int) -> nn.Module: ...

    @abstractmethod
    def projections(self, owner: nn.Module, widths: dict[str, int], bias: bool) -> Projections:
        """Adds linears of the hidden state to `owner`."""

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
    def mixture_of_experts(self, layer: int) -> nn.Module: ...

    @abstractmethod
    def other_mixer(self, layer: int) -> nn.Module:
        """Called like `Attention`, in a layer that has another mixer."""


class Attention(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config, bias = parts.config, parts.config.qkv_bias
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.head_dim, self.across_heads = size, config.qk_norm_across_heads
        self.rotation = config.rope_of(layer), config.hd_positions[layer]

        widths = {"q_proj": heads * size, "k_proj": kv_heads * size, "v_proj": kv_heads * size}
        self.of_queries = None
        if not parts.joins_queries(layer):
            self.of_queries = parts.projections(self, {"q_proj": widths.pop("q_proj")}, bias)
        self.of_source = parts.projections(self, widths, bias)
        self.o_proj = parts.output_projection("o_proj", heads * size, config.output_bias)
        gate = {"gate_proj": heads * size if config.elementwise_gate else heads}
        self.of_gate = parts.projections(self, gate, bias) if config.output_gate else None

        def head_norm(count: int) -> nn.Module:
            return parts.norm_across_heads(count) if self.across_heads else parts.norm(size)

        self.q_norm = head_norm(heads) if config.q_norm else nn.Identity()
        self.k_norm = head_norm(kv_heads) if config.k_norm else nn.Identity()
        self.sinks = parts.sinks(layer) if config.attention_sinks else None
        self.core = parts.softmax_attention(layer, self.sinks)

    def forward(self, x: Tensor, source: Tensor, step: Rotations) -> Tensor:
        """Queries come from x, and keys and values from `source`."""
        own = () if self.of_queries is None else project(self, self.of_queries, x)
        q, k, v = *own, *project(self, self.of_source, source)
        q = step.rotate(self._heads(q, self.q_norm), *self.rotation)
        k = step.rotate(self._heads(k, self.k_norm), *self.rotation)
        out = self.core(q, k, v.unflatten(-1, (-1, self.head_dim)), self.sinks, step)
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
        self.bias = nn.Parameter(torch.zeros(config.num_experts)) if config.moe_linear_bias else None

    def forward(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            logits = rows.float() @ self.weight.float().T
        return logits if self.bias is None else logits + self.bias


class MixtureOfExperts(nn.Module, ABC):
    """An engine's subclass adds the routed experts."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        config, shared = parts.config, parts.config.shared_expert_intermediate_size
        self.gate = Router(config)
        self.shared_expert = MLP(parts.within("shared_expert"), shared) if shared else None
        self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False) if config.shared_expert_gate else None

    @abstractmethod
    def routed(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The weighted sum of each row's experts."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the router's logits."""
        rows, shared = x.flatten(0, -2), None
        logits = self.gate(rows)
        if self.shared_expert is not None:
            shared = self.shared_expert(rows)
            if self.shared_expert_gate is not None:
                shared = self.shared_expert_gate(rows).sigmoid() * shared
        out = self.routed(rows, logits)  # last, as vLLM's experts may write over their input
        return (out if shared is None else out + shared).view(x.shape), logits.view(*x.shape[:-1], -1)


class Layer(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config = parts.config
        self.key_streams, self.query_streams = config.hd_key_streams[layer], config.hd_query_streams[layer]
        hidden, pre, post = config.hidden_size, config.norm_position != "post", config.norm_position != "pre"
        self.input_layernorm = parts.optional_norm(hidden, pre)
        self.mixer_name = "linear_attn" if config.is_recurrent(layer) else "self_attn"
        inner, is_plain = parts.within(self.mixer_name), config.mixer_of(layer) == "attention"
        self.add_module(self.mixer_name, Attention(inner, layer) if is_plain else inner.other_mixer(layer))
        self.attention_output_layernorm = parts.optional_norm(hidden, post)
        self.post_attention_layernorm = parts.optional_norm(hidden, pre)  # by custom, the name of the MLP's input norm
        self.mlp_name = "block_sparse_moe" if config.base_model_type == "mixtral" else "mlp"
        self.has_experts, inner = config.has_experts(layer), parts.within(self.mlp_name)
        mlp = inner.mixture_of_experts(layer) if self.has_experts else MLP(inner, config.intermediate_size)
        self.add_module(self.mlp_name, mlp)
        self.post_feedforward_layernorm = parts.optional_norm(hidden, post)

    def forward(
        self, x: Tensor, mirrored: Tensor | None, tokens: int | None, step: Rotations
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The last `tokens` of the output; the normalised input, for a mirror layer; any router's logits."""
        mixer, mlp, normed = getattr(self, self.mixer_name), getattr(self, self.mlp_name), self.input_layernorm(x)
        source = last(normed if mirrored is None else mirrored, self.key_streams)
        mixed = mixer(last(normed, self.query_streams, tokens), source, step)
        x = last(x, self.query_streams, tokens) + self.attention_output_layernorm(mixed)
        fed = mlp(self.post_attention_layernorm(x))
        fed, router_logits = fed if self.has_experts else (fed, None)
        return x + self.post_feedforward_layernorm(fed), normed, router_logits
