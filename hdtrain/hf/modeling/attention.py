"""The export's softmax attention, on torch's kernels."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from hdtrain.hf.modeling.configuration import HiddenDecodingConfig
from hdtrain.hf.modeling.shared_kv import attend_to_stream_0
from hdtrain.hf.modeling.step import Step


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


class SharedAttention(SoftmaxAttention):
    """The rows of K and V are stream 0 of all tokens, and then the other streams of the new ones."""

    def with_the_past(self, k: Tensor, v: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        passing = k.shape[1] * (k.shape[2] - 1)
        k, v = (torch.cat([x[:, :, 0], x[:, :, 1:].flatten(1, 2)], 1).transpose(1, 2) for x in (k, v))
        return (k, v) if step.cache is None else step.cache.layers[self.layer].update(k, v, passing=passing)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, step: Step) -> Tensor:
        if step.computed == 1:
            return super().attend(q, k, v, sinks, step)
        with sdpa_kernel(list(step.kernels.sdpa)):
            return attend_to_stream_0(step, q, k, v, not self.intra, self.window, self.scale, sinks)


def softmax_attention(config: HiddenDecodingConfig, layer: int) -> SoftmaxAttention:
    return (SharedAttention if config.hd_shared_kv else SoftmaxAttention)(config, layer)


class AttentionToLatents(nn.Module):
    def __init__(self, softmax: SoftmaxAttention, expand: Callable[[Tensor], Sequence[Tensor]]) -> None:
        super().__init__()
        self.softmax, self.expand = softmax, expand

    def forward(self, q: Tensor, q_rotated: Tensor, latent: Tensor, k_rotated: Tensor, step: Step) -> Tensor:
        latent, k_rotated = self.softmax.with_the_past(latent, k_rotated, step)
        rank = latent.shape[-1]
        if q.shape[1] == 1 and step.cache is not None and latent.shape[2] > rank:
            # With one query token, it costs less to take its Q into the latent than all earlier tokens out of it.
            own = step.cache.layers[self.softmax.layer]
            own.up_matrices = own.up_matrices or self.expand(torch.eye(rank, dtype=latent.dtype, device=latent.device))
            k_up, v_up = own.up_matrices
            q = torch.cat([torch.einsum("...hd,rhd->...hr", q, k_up), q_rotated], -1)
            k = torch.cat([latent, k_rotated], -1)
            return torch.einsum("...hr,rhd->...hd", self.softmax.attend(q, k, k, None, step)[..., :rank], v_up)
        k, v = (each.transpose(2, 3).flatten(1, 2) for each in self.expand(latent))
        k = torch.cat([k, k_rotated.repeat_interleave(q.shape[-2], 1)], -1)
        padded = F.pad(v, (0, k.shape[-1] - v.shape[-1]))  # the fused kernels take one size
        return self.softmax.attend(torch.cat([q, q_rotated], -1), k, padded, None, step)[..., : v.shape[-1]]
