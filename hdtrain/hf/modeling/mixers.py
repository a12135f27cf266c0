"""Attention and the other mixers. In each, queries come from x, and keys and values from `source`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.delta_rule import chunked_delta_rule, convolution_taps, convolve
from hdtrain.hf.modeling.basics import Linear, make_norm
from hdtrain.hf.modeling.configuration import HiddenDecodingConfig
from hdtrain.hf.modeling.step import Step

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
        query_streams, side_by_side = (1, q.shape[2]) if self.intra else (q.shape[2], 1)
        sinks = None if self.sinks is None else self.sinks.repeat(side_by_side)
        out = step.attend(self.heads_first(q), k, v, query_streams, self.rows, self.window, self.scale, sinks)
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
            # With one query token, it costs less to take its Q into the latent than all earlier tokens out of it.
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
