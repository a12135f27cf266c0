"""A Hidden Decoding model for Transformers. Every export gets a copy of this file, so it imports nothing of hdtrain.

Each token is n rows, one for each stream, and the final stream predicts the next token. Activations are
[batch, tokens, streams, hidden]. config.json says what each layer computes; a count of streams there means the last so
many, and is 1 wherever the logits do not depend on the others.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, LlamaConfig, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Transformers renamed it during version 5.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
QUERY_BLOCK = 256  # tokens whose mask is made at once
FEW_ROWS = 32


class HiddenDecodingConfig(PreTrainedConfig):
    """The model's keys have no defaults: an export states them all."""

    model_type = "hidden_decoding"
    use_cache: bool = True
    keys_to_ignore_at_inference: ClassVar = [CACHE_NAME]


def rows_per_token(config: HiddenDecodingConfig, layer: int) -> int:
    """Along the sequence. An intra layer has one, as it holds its streams side by side, like further heads."""
    return 1 if config.scale_seq_attn_per_suffix_layerwise[layer] else config.scale_seq_times + 1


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


class StreamCache(Cache):
    def __init__(self, config: HiddenDecodingConfig) -> None:
        windows = enumerate(config.hd_windows)
        super().__init__(layers=[LayerCache(rows_per_token(config, layer), window) for layer, window in windows])


def rope_frequencies(config: HiddenDecodingConfig) -> tuple[Tensor, float]:
    """The angle per position of each pair of dimensions, and the factor on cos and sin."""
    rope, dims = dict(config.rope_parameters), config.rotary_dim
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


class Step:
    """What the layers of one forward pass share.

    `positions` is [batch or 1, new tokens]. `segments` is [batch, all tokens], or None where all are one: a token sees
    only those of its own segment, which sets padding and packed documents apart.
    """

    def __init__(
        self, streams: int, rope: tuple[Tensor, float], positions: Tensor, segments: Tensor | None, cache: Cache | None
    ) -> None:
        self.streams, self.rope, self.positions, self.segments, self.cache = streams, rope, positions, segments, cache
        self.tokens = positions.shape[1] + (0 if cache is None else cache.get_seq_length())
        self._made: dict[tuple[Any, ...], Any] = {}

    def rotate(self, x: Tensor, rule: str) -> Tensor:
        """x is [batch, the last tokens, the last streams, heads, head_dim]."""
        key = (rule, x.shape[1], x.shape[2], x.device)
        if key not in self._made:
            n, position = self.streams, self.positions[:, -x.shape[1] :, None].to(x.device, torch.float32)
            if rule != "token":
                row = n * position + torch.arange(n - x.shape[2], n, device=x.device)
                position = row / n if rule == "scaled" else row
            angles = position[..., None, None] * self.rope[0].to(x.device)
            cos, sin = (self.rope[1] * angles.cos()).to(x.dtype), (self.rope[1] * angles.sin()).to(x.dtype)
            self._made[key] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        cos, sin = self._made[key]
        dims = cos.shape[-1]
        if dims == x.shape[-1]:
            return torch.addcmul(x * cos, x.roll(dims // 2, -1), sin)
        return torch.cat([x[..., :dims] * cos + x[..., :dims].roll(dims // 2, -1) * sin, x[..., dims:]], -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, asking: int, rows: int, window: int | None) -> Tensor:
        """All are [batch, heads, rows, head_dim], and end at the newest token.

        k and v have `rows` rows for each token, and q has the last `asking` of those.
        """
        tokens, group = q.shape[2] // asking, q.shape[1] // k.shape[1]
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
            return F.scaled_dot_product_attention(grouped, k, v, self._made[key]).reshape(q.shape)

        if group > 1:  # CUDA's kernels take either a mask or grouped heads
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        if q.shape[2] == k.shape[2] <= reach and self.segments is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        outputs, first = [], self.tokens - tokens
        for block in q.split(QUERY_BLOCK * asking, 2):
            queries = range(first, first + block.shape[2] // asking)
            keys = range(max(start, first * rows - reach + 1), queries.stop * rows)
            seen, mask = slice(keys.start - start, keys.stop - start), self._mask(queries, asking, keys, rows, reach, q)
            outputs.append(F.scaled_dot_product_attention(block, k[:, :, seen], v[:, :, seen], mask))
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


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and 1 < x.numel() // self.in_features <= FEW_ROWS:
            # BLAS reads the weights once for a few rows only if they are the left factor.
            out = (self.weight @ x.reshape(-1, self.in_features).contiguous().T).T.contiguous().view(*x.shape[:-1], -1)
            return out if self.bias is None else out + self.bias
        return F.linear(x, self.weight, self.bias)


def last(x: Tensor, tokens: int, streams: int) -> Tensor:
    return x if x.shape[1:3] == (tokens, streams) else x[:, -tokens:, -streams:]


class Attention(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        hidden, heads, size, bias = config.hidden_size, config.num_attention_heads, config.head_dim, config.qkv_bias
        self.layer, self.head_dim, self.rows = layer, size, rows_per_token(config, layer)
        self.intra = config.scale_seq_attn_per_suffix_layerwise[layer]
        self.window, self.rule = config.hd_windows[layer], config.hd_positions[layer]
        self.q_proj = Linear(hidden, heads * size, bias)
        self.k_proj = Linear(hidden, config.num_key_value_heads * size, bias)
        self.v_proj = Linear(hidden, config.num_key_value_heads * size, bias)
        self.o_proj = Linear(heads * size, hidden, config.output_bias)
        self.gate_proj = Linear(hidden, heads, bias) if config.output_gate else None
        self.q_norm = nn.RMSNorm(size, config.rms_norm_eps) if config.q_norm else None
        self.k_norm = nn.RMSNorm(size, config.rms_norm_eps) if config.k_norm else None

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        """The rows of x ask, and those of `source` give K and V."""
        batch, tokens, streams, _ = x.shape
        q = self.q_proj(x).view(batch, tokens, streams, -1, self.head_dim)
        k = self.k_proj(source).view(*source.shape[:3], -1, self.head_dim)
        v = self.v_proj(source).view(k.shape)
        q = self._heads_first(step.rotate(q if self.q_norm is None else self.q_norm(q), self.rule))
        k = self._heads_first(step.rotate(k if self.k_norm is None else self.k_norm(k), self.rule))
        v = self._heads_first(v)
        if step.cache is not None:
            k, v = step.cache.layers[self.layer].update(k, v)
        out = step.attend(q, k, v, 1 if self.intra else streams, self.rows, self.window)
        out = out.transpose(1, 2).reshape(batch, tokens, streams, -1, self.head_dim)
        if self.gate_proj is not None:
            out = out * self.gate_proj(x).sigmoid()[..., None]
        return self.o_proj(out.flatten(3))

    def _heads_first(self, x: Tensor) -> Tensor:
        """[batch, tokens, streams, heads, head_dim] → the streams among the heads if intra, else among the rows."""
        return (x.flatten(2, 3) if self.intra else x.flatten(1, 2)).transpose(1, 2)


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> None:
        super().__init__()
        self.names = names
        for name, shape in zip(names, [(hidden, width), (hidden, width), (width, hidden)], strict=True):
            self.add_module(name, Linear(*shape, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self.names)
        return down(F.silu(gate(x)) * up(x))


class MixtureOfExperts(nn.Module):
    expert_bias: Tensor | None

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        self.config, hidden, shared = config, config.hidden_size, config.shared_expert_intermediate_size
        names = ("w1", "w3", "w2") if config.base_model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        self.gate = nn.Linear(hidden, config.num_experts, bias=False)
        self.experts = nn.ModuleList(
            MLP(hidden, config.moe_intermediate_size, names) for _ in range(config.num_experts)
        )
        self.shared_expert = MLP(hidden, shared) if shared else None
        bias = torch.zeros(config.num_experts, dtype=torch.float32) if config.use_expert_bias else None
        self.register_buffer("expert_bias", bias)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """`model.to(dtype)` leaves the bias alone: rounded, it would choose other experts."""
        exact = self.expert_bias
        super()._apply(*arguments, **keywords)
        if exact is not None and self.expert_bias is not None and self.expert_bias.dtype != exact.dtype:
            self.expert_bias = exact.to(self.expert_bias.device)
        return self

    def forward(self, x: Tensor) -> Tensor:
        config, rows = self.config, x.reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(rows.float(), self.gate.weight.float())
        scores = logits.softmax(-1) if config.scoring_func == "softmax" else logits.sigmoid()
        ranking = scores if self.expert_bias is None else scores + self.expert_bias
        chosen = ranking.topk(config.num_experts_per_tok).indices
        weights = scores.gather(1, chosen)
        if config.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-20)

        experts, order = chosen.flatten().sort()
        used, counts = (values.tolist() for values in experts.unique_consecutive(return_counts=True))
        inputs = rows[order // chosen.shape[1]].split(counts)
        outputs = torch.cat([self.experts[expert](part) for expert, part in zip(used, inputs, strict=True)])
        outputs = outputs[order.argsort()].view(*chosen.shape, -1)
        out = (outputs * (config.routed_scaling_factor * weights)[..., None]).sum(1).to(x.dtype).view(x.shape)
        return out if self.shared_expert is None else out + self.shared_expert(x)


class HiddenDecodingLayer(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        self.key_streams, self.query_streams = config.hd_key_streams[layer], config.hd_query_streams[layer]
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        moe = config.num_experts and layer not in config.mlp_only_layers
        self.mlp_name = "block_sparse_moe" if config.base_model_type == "mixtral" else "mlp"
        mlp = MixtureOfExperts(config) if moe else MLP(config.hidden_size, config.intermediate_size)
        self.add_module(self.mlp_name, mlp)

    def forward(self, x: Tensor, mirrored: Tensor | None, tokens: int, step: Step) -> tuple[Tensor, Tensor]:
        """The output for the last `tokens` tokens, and the normalised input, which a later layer may mirror."""
        normed = self.input_layernorm(x)
        source = normed if mirrored is None else mirrored
        asking, offering = last(normed, tokens, self.query_streams), last(source, source.shape[1], self.key_streams)
        x = last(x, tokens, self.query_streams) + self.self_attn(asking, offering, step)
        return x + getattr(self, self.mlp_name)(self.post_attention_layernorm(x)), normed


class Backbone(nn.Module):
    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        shape, layers = (config.vocab_size, config.hidden_size), range(config.num_hidden_layers)
        self.embed_tokens = nn.Embedding(*shape)
        self.scale_seq_embed_tokens_list = nn.ModuleList(nn.Embedding(*shape) for _ in range(config.scale_seq_times))
        self.layers = nn.ModuleList(HiddenDecodingLayer(config, layer) for layer in layers)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.sources = dict(zip(config.kv_mirror_layers, config.kv_mirror_imitated_layers, strict=True))
        self.last_source = max(self.sources.get(layer, layer) for layer in layers)
        self.input_streams = config.hd_input_streams[0]

    def forward(self, input_ids: Tensor, step: Step, keep: int, states: list[Tensor] | None) -> Tensor:
        """The final stream of the last `keep` tokens. `states` gets that of each layer's input, and of the result."""
        tables = [self.embed_tokens, *self.scale_seq_embed_tokens_list][-self.input_streams :]
        rows = [table(input_ids) for table in tables]
        x = torch.stack([row.to(rows[0].device) for row in rows], 2)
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


def find_segments(attention_mask: Tensor | None, positions: Tensor, past: int) -> Tensor | None:
    if attention_mask is not None:
        if attention_mask.shape[1:] != (past + positions.shape[1],):
            raise ValueError("attention_mask must be [batch, cached and new tokens].")
        return None if attention_mask.all() else attention_mask
    if past:
        return None
    # Packed documents are known by their positions, which start again.
    documents = F.pad(positions.diff() != 1, (1, 0)).cumsum(1)
    return documents if documents.any() else None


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
        self.rope = rope_frequencies(config)  # not a buffer, which a cast would round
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
        segments = find_segments(attention_mask, position_ids, past)
        step = Step(self.config.scale_seq_times + 1, self.rope, position_ids, segments, cache)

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
