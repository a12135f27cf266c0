"""A Hidden Decoding model for Transformers. An export has it as one file, which needs nothing of hdtrain.

Each token is n rows, one for each stream, and the final stream predicts the next token. Activations are
[batch, tokens, streams, hidden]. config.json says what each layer computes; a count of streams there means the last so
many, and is 1 wherever the logits do not depend on the others.
"""

from functools import cached_property
from torch import Tensor
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import LlamaConfig, PreTrainedConfig
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from typing import Any
from typing import Any, ClassVar
from typing import NamedTuple
import torch
import torch.nn.functional as F


# config.json says what each layer computes.


# Transformers renamed it during version 5.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class HiddenDecodingConfig(PreTrainedConfig):
    """An export states all of the model's keys. These defaults are for format 1, which had no such keys."""

    model_type = "hidden_decoding"
    use_cache: bool = True
    keys_to_ignore_at_inference: ClassVar = [CACHE_NAME]

    norm_position, embedding_scale, swiglu_alpha, swiglu_limit, n_group, topk_group = "pre", 1.0, 1.702, 7.0, 1, 1
    zero_centered_norms = qk_norm_across_heads = elementwise_gate = attention_sinks = False
    shared_expert_gate = moe_linear_bias = False
    attention_scale: Any = None
    rope_local_base_freq: Any = None
    hd_mixers: Any = None
    hd_ropes: Any = None

    def mixer_of(self, layer: int) -> str:
        return self.hd_mixers[layer] if self.hd_mixers else "attention"

    def rope_of(self, layer: int) -> str | None:
        return self.hd_ropes[layer] if self.hd_ropes else "main"

    def rows_per_token(self, layer: int) -> int:
        """Along the sequence. An intra layer has one, as it holds its streams side by side, like further heads."""
        return 1 if self.scale_seq_attn_per_suffix_layerwise[layer] else self.scale_seq_times + 1


# Linears and norms.


FEW_ROWS = 32


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and 1 < x.numel() // self.in_features <= FEW_ROWS:
            # BLAS reads the weights once for a few rows only if they are the left factor.
            out = (self.weight @ x.reshape(-1, self.in_features).contiguous().T).T.contiguous().view(*x.shape[:-1], -1)
            return out if self.bias is None else out + self.bias
        return F.linear(x, self.weight, self.bias)


class ZeroCenteredRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float() + 1, self.eps).to(x.dtype)


def make_norm(config: HiddenDecodingConfig, width: int, present: bool = True, eps: float | None = None) -> nn.Module:
    kind = ZeroCenteredRMSNorm if config.zero_centered_norms else nn.RMSNorm
    return kind(width, eps or config.rms_norm_eps) if present else nn.Identity()


# What generation keeps of earlier tokens.


class LayerCache(DynamicLayer):
    """`keys` and `values` are [batch, heads, rows, head_dim]: views of buffers with room, so a step copies no past."""

    keys: Tensor
    values: Tensor
    is_croppable = False

    def __init__(self, rows_per_token: int, window: int | None) -> None:
        super().__init__()
        self.rows_per_token, self.window = rows_per_token, window
        self.cumulative_length = 0  # tokens
        self._buffers: list[Tensor] = []
        self._end = 0
        self._keys_in_buffer: Tensor | None = None

    def update(self, k: Tensor, v: Tensor, *unused: Any, **also_unused: Any) -> tuple[Tensor, Tensor]:
        """Appends rows, and returns them after the earlier ones that they may attend to."""
        past, new = self.keys.shape[2] if self.cumulative_length else 0, k.shape[2]
        kept = past + new if self.window is None else min(past + new, self.window * self.rows_per_token - 1)
        # Beam search and its like put other tensors in the place of the views.
        if past and self.keys is self._keys_in_buffer and self._end + new <= self._buffers[0].shape[2]:
            self._buffers[0].narrow(2, self._end, new).copy_(k)
            self._buffers[1].narrow(2, self._end, new).copy_(v)
            self._end += new
            k, v = (buffer.narrow(2, self._end - new - past, past + new) for buffer in self._buffers)
        else:
            if past:
                k, v = torch.cat([self.keys, k], 2), torch.cat([self.values, v], 2)
            room = max(kept // 8, 16 * self.rows_per_token)
            self._buffers = [F.pad(x.narrow(2, past + new - kept, kept), (0, 0, 0, room)).contiguous() for x in (k, v)]
            self._end = kept
        self.keys, self.values = (buffer.narrow(2, self._end - kept, kept) for buffer in self._buffers)
        self._keys_in_buffer, self.is_initialized = self.keys, True
        self.cumulative_length += new // self.rows_per_token
        return k, v

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, *unused: Any) -> None:
        raise NotImplementedError("The cache of a Hidden Decoding model cannot be rolled back.")


class StateCache(LayerCache):
    """Of a DeltaNet layer. `keys` are its convolution's last inputs and `values` its state, so beams reorder both."""

    def replace(self, inputs: Tensor, state: Tensor, new_tokens: int) -> None:
        self.keys, self.values, self.is_initialized = inputs, state, True
        self.cumulative_length += new_tokens


class StreamCache(Cache):
    def __init__(self, config: HiddenDecodingConfig) -> None:
        layers = [
            (StateCache if config.mixer_of(layer) == "deltanet" else LayerCache)(config.rows_per_token(layer), window)
            for layer, window in enumerate(config.hd_windows)
        ]
        super().__init__(layers=layers)


# What a gated MLP does between its linears.


class Activation(NamedTuple):
    kind: str = "silu"  # or gelu_tanh, or clamped_swiglu, which alone reads the next two
    alpha: float = 1.702
    limit: float = 7.0


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    kind, alpha, limit = activation
    if kind == "clamped_swiglu":
        return F.silu(alpha * gate.clamp(max=limit)) / alpha * (up.clamp(-limit, limit) + 1)
    return (F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh")).mul_(up)


def gated_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    (kind, alpha, limit), aten = activation, torch.ops.aten
    if kind == "silu":
        return aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
    if kind == "gelu_tanh":
        return aten.gelu_backward(grad * up, gate, approximate="tanh"), F.gelu(gate, approximate="tanh").mul_(grad)
    scaled = alpha * gate.clamp(max=limit)
    dgate = aten.silu_backward(grad * (up.clamp(-limit, limit) + 1), scaled) * (gate <= limit)
    return dgate, grad * F.silu(scaled) / alpha * (up.abs() <= limit)


# From a router's logits to each row's experts.


class Routing(NamedTuple):
    scoring: str  # softmax or sigmoid
    top_k: int
    renormalize: bool
    groups: int = 1
    top_groups: int = 1


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """[…, experts] → all scores, and the weights and indices of the chosen. `bias` only steers the choice."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    ranking = scores.detach() if bias is None else scores.detach() + bias
    if routing.top_groups < routing.groups:
        by_group = ranking.unflatten(-1, (routing.groups, -1))
        best = by_group.topk(2).values.sum(-1).topk(routing.top_groups, sorted=False).indices
        closed = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(-1, best, False)
        ranking = by_group.masked_fill(closed[..., None], -torch.inf).flatten(-2)
    chosen = ranking.topk(routing.top_k, sorted=False).indices
    weights = scores.gather(-1, chosen)
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-20)
    return scores, weights, chosen


# The gated MLP, and the mixture of such MLPs.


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


# The gated delta rule and its short convolution, in plain torch.
#
# `positions` count the earlier tokens that a token may see, so they start again with each packed document. With None a
# token sees all.


DELTA_CHUNK = 64  # tokens


def convolution_taps(x: Tensor, size: int, positions: Tensor | None) -> list[Tensor]:
    """x is […, size − 1 earlier tokens and then the tokens, streams, channels] → what each tap reads, oldest first."""
    tokens = x.shape[-3] - size + 1
    taps = [x.narrow(-3, tap, tokens) for tap in range(size)]
    if positions is None:
        return taps
    return [torch.where(positions[..., None, None] >= size - 1 - at, tap, 0) for at, tap in enumerate(taps)]


def convolve(taps: list[Tensor], weight: Tensor) -> Tensor:
    """`weight` is […, channels, size]. The result is float32, or wider."""
    exact = weight.to(torch.promote_types(weight.dtype, torch.float32))
    out = taps[0] * exact[..., 0]
    for at in range(1, len(taps)):
        out = torch.addcmul(out, taps[at], exact[..., at])
    return out


def chunked_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    positions: Tensor | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token: S ← decay · S;  S ← S + beta · k (v − Sᵀk)ᵀ;  output Sᵀq / √d, with q and k of unit length.

    q and k are [batch, tokens, key heads, d], v [batch, tokens, heads, dv], `log_decay` and `beta`
    [batch, tokens, heads], `positions` [batch, tokens]. Returns the output, and the last S: [batch, heads, d, dv].
    """
    (batch, tokens, heads, _), dtype = v.shape, v.dtype
    exact, size = torch.promote_types(dtype, torch.float32), min(DELTA_CHUNK, tokens)

    def in_chunks(x: Tensor) -> Tensor:
        """→ [chunks, batch, heads, size, ·]. The padding has beta 0 and decay 1, so it leaves the state alone."""
        return F.pad(x, (0, 0, 0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    q, k = (_unit(x.to(exact)).repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    q, k, v = in_chunks(q / q.shape[-1] ** 0.5), in_chunks(k), in_chunks(v.to(exact))
    beta = in_chunks(beta[..., None].to(exact))
    within, of_state = (x.to(exact) for x in _decays(in_chunks(log_decay[..., None]), positions))

    # What a token writes depends on what those before it wrote: a triangular system for each chunk.
    earlier = (beta * k) @ k.mT * within
    wanted = beta * torch.cat([v, k * of_state], -1)
    solved = torch.linalg.solve_triangular(earlier, wanted, upper=False, unitriangular=True)
    fresh, recalled = solved.split([v.shape[-1], k.shape[-1]], -1)
    scores, to_the_end = q @ k.mT * within, (k * within[..., -1, :, None]).mT

    state = q.new_zeros(batch, heads, k.shape[-1], v.shape[-1]) if state is None else state
    outputs = []
    chunks = zip(fresh, recalled, q * of_state, scores, to_the_end, of_state[..., -1:, :], strict=True)
    for own, recall, reading, score, writing, kept in chunks:
        written = own - recall @ state
        outputs.append(reading @ state + score @ written)
        state = kept * state + writing @ written
    return torch.cat(outputs, 2)[:, :, :tokens].transpose(1, 2).to(dtype), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _decays(log_decay: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """How much a token gets of each earlier one in its chunk, […, size, size], and of the state, […, size, 1]."""
    size = log_decay.shape[-2]
    index = torch.arange(size, device=log_decay.device)[:, None]
    if positions is None:
        reach = torch.full_like(index, size)
    else:
        missing = torch.arange(1, -positions.shape[1] % size + 1, device=positions.device)
        reach = torch.cat([positions, positions[:, -1:] + missing], 1)  # padding prolongs the last document
        reach = reach.unflatten(1, (-1, size)).transpose(0, 1)[:, :, None, :, None]
    # Sums over a chunk reach the hundreds, and their differences would lose four digits in float32.
    total, distance = log_decay.double().cumsum(-2), index - index.T
    within = (total - total.mT).masked_fill((distance < 0) | (distance > reach), -torch.inf)
    return within.exp(), total.exp() * (reach > index)


# RoPE for streams.


# By name: the angle per position of each pair of dimensions, and a factor on cos and sin.
Ropes = dict[str, tuple[Tensor, float]]


def make_ropes(config: PreTrainedConfig) -> Ropes:
    windowed = {"rope_type": "default", "rope_theta": config.rope_local_base_freq or 1.0}
    return {"main": _frequencies(config, dict(config.rope_parameters)), "windowed": _frequencies(config, windowed)}


def _frequencies(config: PreTrainedConfig, rope: dict[str, Any]) -> tuple[Tensor, float]:
    dims = config.rotary_dim
    with torch.device("cpu"):
        if rope["rope_type"] == "default" or not dims:
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, dims, 2, dtype=torch.float32) / dims), 1.0
        if rope["rope_type"] not in ("linear", "llama3", "yarn"):
            raise ValueError(f"The RoPE scaling {rope['rope_type']!r} is not supported.")
        one_head = LlamaConfig(
            hidden_size=dims,
            num_attention_heads=1,
            max_position_embeddings=config.max_position_embeddings,
            rope_parameters=rope,
        )
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](one_head)


def rotation(
    positions: Tensor, n: int, streams: int, rule: str, frequencies: Tensor, amplitude: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """cos and signed sin for the last `streams` of n, at the tokens `positions`: […, streams or 1, 1, dimensions]."""
    position = positions[..., None].float()
    if rule != "token":
        row = n * position + torch.arange(n - streams, n, device=positions.device)
        position = row / n if rule == "scaled" else row
    angles = position[..., None, None] * frequencies.to(positions.device)
    cos, sin = (amplitude * angles.cos()).to(dtype), (amplitude * angles.sin()).to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x is […, streams, heads, head_dim]."""
    dims = cos.shape[-1]
    if dims == x.shape[-1]:
        return torch.addcmul(x * cos, x.roll(dims // 2, -1), sin)
    return torch.cat([x[..., :dims] * cos + x[..., :dims].roll(dims // 2, -1) * sin, x[..., dims:]], -1)


# Positions and masks, which the layers of one forward pass share.


QUERY_BLOCK = 256  # tokens whose mask is made at once


def _softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, sinks: Tensor | None
) -> Tensor:
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q @ k.mT).float() * scale
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    return torch.cat([scores, sinks.float()], -1).softmax(-1)[..., :-1].to(v.dtype) @ v


class Step:
    """`positions` is [batch or 1, new tokens], and `attention_mask` [batch, all tokens]."""

    def __init__(
        self, streams: int, ropes: Ropes, positions: Tensor, attention_mask: Tensor | None, cache: Cache | None
    ) -> None:
        self.streams, self.ropes, self.positions, self.cache = streams, ropes, positions, cache
        past = 0 if cache is None else cache.get_seq_length()
        self.tokens = past + positions.shape[1]
        if attention_mask is not None and attention_mask.shape[1:] != (self.tokens,):
            raise ValueError("attention_mask must be [batch, cached and new tokens].")
        self.real = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        self.documents = None
        if attention_mask is None and not past:
            # Packed documents are known by their positions, which start again.
            documents = F.pad(positions.diff() != 1, (1, 0)).cumsum(1)
            self.documents = documents if documents.any() else None
        # A token sees only those of its own segment, which sets padding and packed documents apart.
        self.segments = self.documents if self.real is None else self.real
        self._made: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def positions_in_documents(self) -> Tensor | None:
        if self.documents is None:
            return None
        index = torch.arange(self.tokens, device=self.documents.device)
        return index - (index * F.pad(self.documents.diff(), (1, 0))).cummax(1).values

    def rotate(self, x: Tensor, rope: str | None, rule: str) -> Tensor:
        """x is [batch, the last tokens, the last streams, heads, head_dim]."""
        if rope is None:
            return x
        key = (rope, rule, x.shape[1], x.shape[2], x.device)
        if key not in self._made:
            positions = self.positions[:, -x.shape[1] :].to(x.device)
            self._made[key] = rotation(positions, self.streams, x.shape[2], rule, *self.ropes[rope], x.dtype)
        return rotated(x, *self._made[key])

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        asking: int,
        rows: int,
        window: int | None,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        """All are [batch, heads, rows, head_dim], and end at the newest token.

        k and v have `rows` rows for each token, and q has the last `asking` of those. `sinks` is [heads].
        """
        tokens, group = q.shape[2] // asking, q.shape[1] // k.shape[1]
        sinks = None if sinks is None else sinks[:, None, None].expand(*q.shape[:3], 1)
        end = self.tokens * rows
        start, reach = end - k.shape[2], end if window is None else window * rows
        if tokens == 1 and k.shape[2] < reach + asking:
            # The heads that share a key become its queries, so the cache is read once and never repeated.
            key = (asking, rows, start, reach, q.device)
            if key not in self._made:
                sees_all = asking == 1 and self.segments is None
                newest, keys = range(self.tokens - 1, self.tokens), range(start, end)
                self._made[key] = None if sees_all else self._mask(newest, asking, keys, rows, reach, q).tile(group, 1)
            grouped = q.reshape(*k.shape[:2], group * asking, -1)
            sinks = None if sinks is None else sinks.reshape(*grouped.shape[:3], 1)
            return _softmax_attention(grouped, k, v, self._made[key], scale, sinks).reshape(q.shape)

        if group > 1:  # CUDA's kernels take either a mask or grouped heads
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        if q.shape[2] == k.shape[2] <= reach and self.segments is None and sinks is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        outputs, first = [], self.tokens - tokens
        for block in q.split(QUERY_BLOCK * asking, 2):
            queries = range(first, first + block.shape[2] // asking)
            keys = range(max(start, first * rows - reach + 1), queries.stop * rows)
            seen, mask = slice(keys.start - start, keys.stop - start), self._mask(queries, asking, keys, rows, reach, q)
            own_sinks = None if sinks is None else sinks[:, :, : block.shape[2]]
            outputs.append(_softmax_attention(block, k[:, :, seen], v[:, :, seen], mask, scale, own_sinks))
            first = queries.stop
        return torch.cat(outputs, 2)

    def _mask(self, tokens: range, asking: int, keys: range, rows: int, reach: int, like: Tensor) -> Tensor:
        """[batch or 1, 1, the last `asking` rows of each of `tokens`, the rows `keys`]: which query sees which key."""
        query = torch.arange(tokens.start * rows, tokens.stop * rows, device=like.device)
        query = query.view(-1, rows)[:, -asking:].reshape(-1, 1)
        key = torch.arange(keys.start, keys.stop, device=like.device)[None]
        visible = ((key <= query) & (key > query - reach))[None]
        if self.segments is not None:
            segments = self.segments.to(like.device)
            visible = visible & (segments[:, query // rows] == segments[:, key // rows])
        return visible[:, None]


# The parts through which a token sees earlier ones. In each, the rows of x ask, and those of `source` are seen.


LATENT_NORM_EPS = 1e-6


class SoftmaxMixer(nn.Module):
    """Its tensors are [batch, tokens, streams, heads, head_dim], or else have their heads first."""

    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.head_dim, self.rows = layer, config.head_dim, config.rows_per_token(layer)
        self.intra, self.window = config.scale_seq_attn_per_suffix_layerwise[layer], config.hd_windows[layer]
        self.rotation = config.rope_of(layer), config.hd_positions[layer]
        self.scale = config.attention_scale or config.head_dim**-0.5
        self.sinks = nn.Parameter(torch.zeros(config.num_attention_heads)) if config.attention_sinks else None

    def heads_first(self, x: Tensor) -> Tensor:
        """The streams go among the heads if the layer is intra, else among the rows."""
        return (x.flatten(2, 3) if self.intra else x.flatten(1, 2)).transpose(1, 2)

    def with_the_past(self, k: Tensor, v: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        k, v = self.heads_first(k), self.heads_first(v)
        return (k, v) if step.cache is None else step.cache.layers[self.layer].update(k, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step) -> Tensor:
        """k and v have their heads first."""
        asking, side_by_side = (1, q.shape[2]) if self.intra else (q.shape[2], 1)
        sinks = None if self.sinks is None else self.sinks.repeat(side_by_side)
        out = step.attend(self.heads_first(q), k, v, asking, self.rows, self.window, self.scale, sinks)
        return out.transpose(1, 2).reshape(q.shape)


class Attention(SoftmaxMixer):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__(config, layer)
        hidden, heads, size, bias = config.hidden_size, config.num_attention_heads, config.head_dim, config.qkv_bias
        q_width, kv_width = heads * size, config.num_key_value_heads * size
        self.q_proj = Linear(hidden, q_width, bias)
        self.k_proj, self.v_proj = Linear(hidden, kv_width, bias), Linear(hidden, kv_width, bias)
        self.o_proj = Linear(q_width, hidden, config.output_bias)
        gate_width = q_width if config.elementwise_gate else heads
        self.gate_proj = Linear(hidden, gate_width, bias) if config.output_gate else None
        self.across_heads = config.qk_norm_across_heads
        self.q_norm = make_norm(config, q_width if self.across_heads else size, config.q_norm)
        self.k_norm = make_norm(config, kv_width if self.across_heads else size, config.k_norm)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        q = step.rotate(self._heads(self.q_proj(x), self.q_norm), *self.rotation)
        k = step.rotate(self._heads(self.k_proj(source), self.k_norm), *self.rotation)
        out = self.attend(q, *self.with_the_past(k, self.v_proj(source).view(k.shape), step), step)
        if self.gate_proj is not None:
            out = out * self.gate_proj(x).sigmoid().view(*out.shape[:4], -1)
        return self.o_proj(out.flatten(3))

    def _heads(self, x: Tensor, norm: nn.Module) -> Tensor:
        shape = *x.shape[:3], -1, self.head_dim
        return norm(x).view(shape) if self.across_heads else norm(x.view(shape))


class LatentAttention(SoftmaxMixer):
    """The cache holds the latent, and K's rotated dimensions."""

    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__(config, layer)
        hidden, heads, sizes = config.hidden_size, config.num_attention_heads, config.latent
        self.heads, self.rank, self.value_dim = heads, sizes["kv_rank"], sizes["value_dim"]
        self.plain_dims, self.interleaved = config.head_dim - config.rotary_dim, sizes["interleaved_rope"]
        self.q_down_proj = Linear(hidden, sizes["q_rank"], config.qkv_bias) if sizes["q_rank"] else nn.Identity()
        self.q_down_norm = make_norm(config, sizes["q_rank"], sizes["q_rank"] > 0, LATENT_NORM_EPS)
        self.q_proj = Linear(sizes["q_rank"] or hidden, heads * config.head_dim, bias=False)
        self.kv_down_proj = Linear(hidden, self.rank + config.rotary_dim, config.qkv_bias)
        self.kv_down_norm = make_norm(config, self.rank, eps=LATENT_NORM_EPS)
        self.kv_up_proj = Linear(self.rank, heads * (self.plain_dims + self.value_dim), bias=False)
        self.o_proj = Linear(heads * self.value_dim, hidden, config.output_bias)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        q = self.q_proj(self.q_down_norm(self.q_down_proj(x))).unflatten(-1, (self.heads, -1))
        q, q_rotated = q[..., : self.plain_dims], self._rotate(q[..., self.plain_dims :], step)
        latent, k_rotated = self.kv_down_proj(source)[..., None, :].tensor_split([self.rank], -1)
        latent, k_rotated = self.with_the_past(self.kv_down_norm(latent), self._rotate(k_rotated, step), step)
        k_up, v_up = self.kv_up_proj.weight.unflatten(0, (self.heads, -1)).tensor_split([self.plain_dims], 1)

        if x.shape[1] == 1:
            # One token asks: it costs less to take its Q into the latent than all earlier tokens out of it.
            q = torch.cat([torch.einsum("...hd,hdr->...hr", q, k_up), q_rotated], -1)
            k = torch.cat([latent, k_rotated], -1)
            out = torch.einsum("...hr,hdr->...hd", self.attend(q, k, k, step)[..., : self.rank], v_up)
        else:
            k, v = (torch.einsum("bstr,hdr->bshtd", latent, up).flatten(1, 2) for up in (k_up, v_up))
            k = torch.cat([k, k_rotated.repeat_interleave(self.heads, 1)], -1)
            v = F.pad(v, (0, self.head_dim - self.value_dim))  # the fused kernels take one size
            out = self.attend(torch.cat([q, q_rotated], -1), k, v, step)[..., : self.value_dim]
        return self.o_proj(out.flatten(3))

    def _rotate(self, x: Tensor, step: Step) -> Tensor:
        return step.rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaved else x, *self.rotation)


class GatedDeltaNet(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        hidden, sizes = config.hidden_size, config.deltanet
        self.layer, self.sizes, heads = layer, sizes, sizes["value_heads"]
        keys, values = sizes["key_heads"] * sizes["key_dim"], heads * sizes["value_dim"]
        self.widths = [keys, keys, values]
        self.q_proj, self.k_proj, self.v_proj = (Linear(hidden, width, bias=False) for width in self.widths)
        self.q_conv, self.k_conv, self.v_conv = (nn.Parameter(torch.zeros(w, sizes["conv_size"])) for w in self.widths)
        self.gate_proj, self.beta_proj, self.dt_proj = (Linear(hidden, w, bias=False) for w in (values, heads, heads))
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.ones(heads))
        self.norm = nn.RMSNorm(sizes["value_dim"], config.rms_norm_eps)
        self.out_proj = Linear(values, hidden, bias=False)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        (batch, tokens, streams, _), sizes = source.shape, self.sizes
        qkv = torch.cat([self.q_proj(source), self.k_proj(source), self.v_proj(source)], -1)
        beta = self.beta_proj(source).sigmoid()
        log_decay = -self.A_log.float().exp() * F.softplus(self.dt_proj(source).float() + self.dt_bias)
        if step.real is not None:  # padding neither writes nor forgets
            real = step.real[:, -tokens:, None, None].to(x.device)
            qkv, beta, log_decay = (torch.where(real, each, 0) for each in (qkv, beta, log_decay))

        cache = None if step.cache is None else step.cache.layers[self.layer]
        earlier, state = qkv.new_zeros(batch, sizes["conv_size"] - 1, *qkv.shape[2:]), None
        if cache is not None and cache.get_seq_length():
            earlier, state = cache.keys, cache.values
        inputs, positions = torch.cat([earlier, qkv], 1), step.positions_in_documents
        positions = None if positions is None else positions.to(x.device)
        taps = convolution_taps(inputs, sizes["conv_size"], positions)
        mixed = F.silu(convolve(taps, torch.cat([self.q_conv, self.k_conv, self.v_conv]))).to(x.dtype)
        head_sizes = sizes["key_dim"], sizes["key_dim"], sizes["value_dim"]
        parts = zip(mixed.split(self.widths, -1), head_sizes, strict=True)
        q, k, v = (part.reshape(batch, tokens, -1, size) for part, size in parts)  # streams among the heads
        out, state = chunked_delta_rule(q, k, v, log_decay.flatten(2), beta.flatten(2), positions, state)
        if cache is not None:
            cache.replace(inputs[:, tokens:].clone(), state, tokens)
        out = self.norm(out[:, -x.shape[1] :]).reshape(batch, x.shape[1], streams, -1)
        return self.out_proj(out * F.silu(self.gate_proj(x)))


# Each with the name under which a layer holds it.
MIXERS = {
    "attention": ("self_attn", Attention),
    "latent attention": ("self_attn", LatentAttention),
    "deltanet": ("linear_attn", GatedDeltaNet),
}




def last(x: Tensor, tokens: int, streams: int) -> Tensor:
    return x if x.shape[1:3] == (tokens, streams) else x[:, -tokens:, -streams:]


class HiddenDecodingLayer(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        self.key_streams, self.query_streams = config.hd_key_streams[layer], config.hd_query_streams[layer]
        hidden, pre, post = config.hidden_size, config.norm_position != "post", config.norm_position != "pre"
        self.input_layernorm = make_norm(config, hidden, pre)
        self.mixer_name, mixer = MIXERS[config.mixer_of(layer)]
        self.add_module(self.mixer_name, mixer(config, layer))
        self.attention_output_layernorm = make_norm(config, hidden, post)
        self.post_attention_layernorm = make_norm(config, hidden, pre)  # by custom, the name of the MLP's input norm
        moe = config.num_experts and layer not in config.mlp_only_layers
        self.mlp_name = "block_sparse_moe" if config.base_model_type == "mixtral" else "mlp"
        self.add_module(self.mlp_name, MixtureOfExperts(config) if moe else MLP(config, config.intermediate_size))
        self.post_feedforward_layernorm = make_norm(config, hidden, post)

    def forward(self, x: Tensor, mirrored: Tensor | None, tokens: int, step: Step) -> tuple[Tensor, Tensor]:
        """The output for the last `tokens` tokens, and the normalised input, which a later layer may mirror."""
        mixer, mlp, normed = getattr(self, self.mixer_name), getattr(self, self.mlp_name), self.input_layernorm(x)
        source = normed if mirrored is None else mirrored
        asking, offering = last(normed, tokens, self.query_streams), last(source, source.shape[1], self.key_streams)
        x = last(x, tokens, self.query_streams) + self.attention_output_layernorm(mixer(asking, offering, step))
        return x + self.post_feedforward_layernorm(mlp(self.post_attention_layernorm(x))), normed


class Backbone(nn.Module):
    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        shape, layers = (config.vocab_size, config.hidden_size), range(config.num_hidden_layers)
        self.embed_tokens = nn.Embedding(*shape)
        self.scale_seq_embed_tokens_list = nn.ModuleList(nn.Embedding(*shape) for _ in range(config.scale_seq_times))
        self.layers = nn.ModuleList(HiddenDecodingLayer(config, layer) for layer in layers)
        self.norm, self.embedding_scale = make_norm(config, config.hidden_size), config.embedding_scale
        self.sources = dict(zip(config.kv_mirror_layers, config.kv_mirror_imitated_layers, strict=True))
        self.last_source = max(self.sources.get(layer, layer) for layer in layers)
        self.input_streams = config.hd_input_streams[0]

    def forward(self, input_ids: Tensor, step: Step, keep: int, states: list[Tensor] | None) -> Tensor:
        """The final stream of the last `keep` tokens. `states` gets that of each layer's input, and of the result."""
        tables = [self.embed_tokens, *self.scale_seq_embed_tokens_list][-self.input_streams :]
        rows = [table(input_ids) for table in tables]
        x = torch.stack([row.to(rows[0].device) for row in rows], 2)
        if self.embedding_scale != 1:
            x = x * torch.tensor(self.embedding_scale, dtype=x.dtype, device="cpu")  # rounded, as in training
        waiting: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            if states is not None:
                states.append(x[:, :, -1])
            # Once all K and V have their source, the tokens before those kept need no output.
            tokens = keep if index >= self.last_source else x.shape[1]
            x, normed = layer(x, waiting.pop(self.sources[index]) if index in self.sources else None, tokens, step)
            if index in self.sources.values():
                waiting[index] = normed
        x = self.norm(x[:, :, -1])
        if states is not None:
            states.append(x)
        return x


class HiddenDecodingForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = HiddenDecodingConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["HiddenDecodingLayer"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _keep_in_fp32_modules_strict: ClassVar = ["expert_bias"]
    _supported_generation_modes: ClassVar = ["greedy_search", "sample", "beam_search", "beam_sample"]

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__(config)
        self.model = Backbone(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.ropes = make_ropes(config)  # not buffers, which a cast would round
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """So that `generate` leaves it to `forward` to make the cache."""
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: StreamCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        cache: StreamCache | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """As for any causal model: arguments and results count tokens, never rows."""
        if others.get("inputs_embeds") is not None or others.get("output_attentions"):
            raise ValueError("A Hidden Decoding model takes neither inputs_embeds nor output_attentions.")
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = StreamCache(self.config)
        if cache is not None and not isinstance(cache, StreamCache):
            raise TypeError(f"A {type(cache).__name__} cannot hold streams. Pass no cache, or one from this model.")
        past, tokens = 0 if cache is None else cache.get_seq_length(), input_ids.shape[1]
        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(1)[:, -tokens:] - 1).clamp(min=0)
        elif position_ids is None:
            position_ids = torch.arange(past, past + tokens, device=input_ids.device)[None]
        step = Step(self.config.scale_seq_times + 1, self.ropes, position_ids, attention_mask, cache)

        states: list[Tensor] | None = [] if output_hidden_states else None
        if isinstance(logits_to_keep, int):
            keep = min(logits_to_keep or tokens, tokens)
            hidden = self.model(input_ids, step, keep if states is None else tokens, states)[:, -keep:]
        else:
            hidden = self.model(input_ids, step, tokens, states)[:, logits_to_keep]
        logits = self.lm_head(hidden)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **others)
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=tuple(states) if states else None, **{CACHE_NAME: cache}
        )
        return output.to_tuple() if others.get("return_dict") is False else output
