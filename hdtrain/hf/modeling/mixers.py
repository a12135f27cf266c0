"""Softmax attention on torch's kernels, and the mixers that vLLM has its own of. All take x, `source` and the step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from hdkernels.delta_rule import chunked_delta_rule, convolution_taps, convolve
from hdtrain.hf.modeling.configuration import HiddenDecodingConfig
from hdtrain.hf.modeling.layer import by_rows
from hdtrain.hf.modeling.norms import RMSNorm, make_norm
from hdtrain.hf.modeling.step import Step

LATENT_NORM_EPS = 1e-6


class SoftmaxAttention(nn.Module):
    """Its tensors are [batch, tokens, streams, heads, head_dim], or else have their heads first."""

    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.rows, self.scale = layer, config.rows_per_token(layer), config.softmax_scale()
        self.intra, self.window = config.scale_seq_attn_per_suffix_layerwise[layer], config.hd_windows[layer]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, step: Step) -> Tensor:
        return self.attend(q, *self.with_the_past(k, v, step), sinks, step)

    def heads_first(self, x: Tensor) -> Tensor:
        """The streams go among the heads if the layer is intra, else among the rows."""
        return (x.flatten(2, 3) if self.intra else x.flatten(1, 2)).transpose(1, 2)

    def with_the_past(self, k: Tensor, v: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        k, v = self.heads_first(k), self.heads_first(v)
        return (k, v) if step.cache is None else step.cache.layers[self.layer].update(k, v)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, step: Step) -> Tensor:
        """k and v have their heads first."""
        query_streams, side_by_side = (1, q.shape[2]) if self.intra else (q.shape[2], 1)
        sinks = None if sinks is None else sinks.repeat(side_by_side)
        with sdpa_kernel(list(step.kernels.sdpa)):  # here, so that it also holds when the layer is recomputed
            out = step.attend(self.heads_first(q), k, v, query_streams, self.rows, self.window, self.scale, sinks)
        return out.transpose(1, 2).reshape(q.shape)


class LatentAttention(nn.Module):
    """The cache holds the latent, and K's rotated dimensions."""

    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        hidden, heads, sizes = config.hidden_size, config.num_attention_heads, config.latent
        self.heads, self.rank, self.value_dim = heads, sizes["kv_rank"], sizes["value_dim"]
        self.plain_dims, self.interleaved = config.head_dim - config.rotary_dim, sizes["interleaved_rope"]
        self.rotation, q_rank = (config.rope_of(layer), config.hd_positions[layer]), sizes["q_rank"]
        self.q_down_proj = nn.Linear(hidden, q_rank, config.qkv_bias) if q_rank else nn.Identity()
        self.q_down_norm = make_norm(config, q_rank, LATENT_NORM_EPS) if q_rank else nn.Identity()
        self.q_proj = nn.Linear(q_rank or hidden, heads * config.head_dim, bias=False)
        self.kv_down_proj = nn.Linear(hidden, self.rank + config.rotary_dim, config.qkv_bias)
        self.kv_down_norm = make_norm(config, self.rank, LATENT_NORM_EPS)
        self.kv_up_proj = nn.Linear(self.rank, heads * (self.plain_dims + self.value_dim), bias=False)
        self.o_proj = nn.Linear(heads * self.value_dim, hidden, config.output_bias)
        self.core = SoftmaxAttention(config, layer)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        q = by_rows(self.q_proj, self.q_down_norm(by_rows(self.q_down_proj, x))).unflatten(-1, (self.heads, -1))
        q, q_rotated = q[..., : self.plain_dims], self._rotate(q[..., self.plain_dims :], step)
        latent, k_rotated = by_rows(self.kv_down_proj, source)[..., None, :].tensor_split([self.rank], -1)
        latent, k_rotated = self.core.with_the_past(self.kv_down_norm(latent), self._rotate(k_rotated, step), step)

        if x.shape[1] == 1 and step.cache is not None and latent.shape[2] > self.rank:
            # With one query token, it costs less to take its Q into the latent than all earlier tokens out of it.
            k_up, v_up = self._up_matrices(latent, step)
            q = torch.cat([torch.einsum("...hd,rhd->...hr", q, k_up), q_rotated], -1)
            k = torch.cat([latent, k_rotated], -1)
            out = torch.einsum("...hr,rhd->...hd", self.core.attend(q, k, k, None, step)[..., : self.rank], v_up)
        else:
            k, v = (each.transpose(2, 3).flatten(1, 2) for each in self._expanded(latent))
            k = torch.cat([k, k_rotated.repeat_interleave(self.heads, 1)], -1)
            v = F.pad(v, (0, k.shape[-1] - self.value_dim))  # the fused kernels take one size
            out = self.core.attend(torch.cat([q, q_rotated], -1), k, v, None, step)[..., : self.value_dim]
        return by_rows(self.o_proj, out.flatten(3))

    def _expanded(self, latent: Tensor) -> tuple[Tensor, ...]:
        """[…, rank] → K's plain dimensions and V, each […, heads, ·]."""
        return by_rows(self.kv_up_proj, latent).unflatten(-1, (self.heads, -1)).tensor_split([self.plain_dims], -1)

    def _up_matrices(self, like: Tensor, step: Step) -> tuple[Tensor, ...]:
        """From a call, as the weight alone may be quantised, or lack an adapter's share."""
        assert step.cache is not None
        own = step.cache.layers[self.core.layer]
        if own.up_matrices is None:
            own.up_matrices = self._expanded(torch.eye(self.rank, dtype=like.dtype, device=like.device))
        return own.up_matrices

    def _rotate(self, x: Tensor, step: Step) -> Tensor:
        return step.rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaved else x, *self.rotation)


class GatedDeltaNet(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        hidden, sizes = config.hidden_size, config.deltanet
        self.layer, self.sizes, heads = layer, sizes, sizes["value_heads"]
        keys, values = sizes["key_heads"] * sizes["key_dim"], heads * sizes["value_dim"]
        self.widths = [keys, keys, values]
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, width, bias=False) for width in self.widths)
        self.q_conv, self.k_conv, self.v_conv = (nn.Parameter(torch.zeros(w, sizes["conv_size"])) for w in self.widths)
        self.gate_proj = nn.Linear(hidden, values, bias=False)
        self.beta_proj, self.dt_proj = (nn.Linear(hidden, heads, bias=False) for _ in range(2))
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.ones(heads))
        self.norm = RMSNorm(sizes["value_dim"], config.rms_norm_eps)
        self.out_proj = nn.Linear(values, hidden, bias=False)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        (batch, tokens, streams, _), sizes = source.shape, self.sizes
        qkv = torch.cat([by_rows(each, source) for each in (self.q_proj, self.k_proj, self.v_proj)], -1)
        beta = by_rows(self.beta_proj, source).sigmoid()
        log_decay = -self.A_log.float().exp() * F.softplus(by_rows(self.dt_proj, source).float() + self.dt_bias)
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
        with torch.autocast(x.device.type, enabled=False):  # its state needs float32
            out, state = chunked_delta_rule(q, k, v, log_decay.flatten(2), beta.flatten(2), positions, state)
        if cache is not None:
            cache.replace(inputs[:, tokens:].clone(), state, tokens)
        out = self.norm(out[:, -x.shape[1] :]).reshape(batch, x.shape[1], streams, -1)
        return by_rows(self.out_proj, out * F.silu(by_rows(self.gate_proj, x)))


OTHER_MIXERS = {"latent attention": LatentAttention, "deltanet": GatedDeltaNet}
