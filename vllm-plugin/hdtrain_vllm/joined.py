"""One softmax over earlier tokens, which the cache holds, and over the rows of the token itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from hdtrain_vllm.backend import CachedAttention
from hdtrain_vllm.shared.configuration import HiddenDecodingConfig
from hdtrain_vllm.shared.rotation import Rotations


class JoinedAttention(nn.Module):
    """Takes and gives [tokens, streams, heads, ·]. Cached streams lie side by side, like further KV heads."""

    def __init__(
        self, config: HiddenDecodingConfig, layer: int, heads: int, kv_heads: int, rank: int | None, prefix: str
    ) -> None:
        super().__init__()
        self.crosses, self.scale = not config.scale_seq_attn_per_suffix_layerwise[layer], config.softmax_scale()
        self.cached = 1 if config.hd_shared_kv else config.hd_key_streams[layer]
        self.streams_are_apart = not self.crosses and self.cached > 1
        size = rank + config.rotary_dim if rank else config.heads_of(layer).size
        window = config.hd_windows[layer]
        self.attn = CachedAttention(self.cached * heads, self.cached * kv_heads, size, self.scale, window, rank, prefix)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, step: Rotations) -> Tensor:
        shape, cached = q.shape, self.cached
        if (self.streams_are_apart or k.shape[1] == 1) and sinks is None:  # a row sees no other of its token
            return self.attn(q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2)).view(*shape[:3], -1)
        tokens, streams, kv_heads = q.shape[0], q.shape[1], k.shape[2]
        q = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)  # [tokens, KV heads, their queries, ·]
        for_each_stream = q[:, None].expand(-1, cached, -1, -1, -1).flatten(1, 3)
        earlier, lse = self.attn.to_earlier_tokens(
            for_each_stream, k[:, :cached].flatten(1, 2), v[:, :cached].flatten(1, 2)
        )

        own = q.float() @ k.permute(0, 2, 3, 1).float() * self.scale
        scores = [lse.view(tokens, cached, kv_heads, -1).permute(0, 2, 3, 1), own + self._mask(own, streams, step)]
        if sinks is not None:
            scores.append(sinks.view(kv_heads, -1, 1).repeat(1, streams, 1).expand(tokens, -1, -1, -1).float())
        weights = torch.cat(scores, -1).softmax(-1)
        out = weights[..., cached : cached + k.shape[1]] @ v.transpose(1, 2).float()
        for stream, part in enumerate(earlier.unflatten(1, (cached, kv_heads, -1)).unbind(1)):
            out = torch.addcmul(out, part, weights[..., stream, None])
        return out.unflatten(2, (streams, -1)).transpose(1, 2).reshape(*shape[:3], -1).to(v.dtype)

    def _mask(self, scores: Tensor, streams: int, step: Rotations) -> Tensor:
        """To add to a token's own scores, which are for its last `streams`."""
        key = "own rows", *scores.shape[2:], streams, self.crosses
        if key not in step.made:
            stream = torch.arange(scores.shape[3], device=scores.device)
            query = stream[-streams:].repeat_interleave(scores.shape[2] // streams)[:, None]
            step.made[key] = torch.where(stream <= query if self.crosses else stream == query, 0, -torch.inf).float()
        return step.made[key]


class AttentionToLatents(nn.Module):
    """Q goes into the latent, and the output comes out of it."""

    def __init__(self, joined: JoinedAttention, expand: Callable[[Tensor], Sequence[Tensor]]) -> None:
        super().__init__()
        self.joined, self.expand = joined, expand
        self.up_matrices: list[Tensor] = []
        # vLLM calls this after every load, once the linears are ready.
        joined.attn.process_weights_after_loading = self._read_up_matrices

    def _read_up_matrices(self, dtype: torch.dtype) -> None:
        layer = self.joined.attn
        type(layer).process_weights_after_loading(layer, dtype)
        found = self.expand(torch.eye(layer.value_dim, dtype=dtype, device=layer._k_scale.device))
        if not self.up_matrices:
            self.up_matrices = [matrix.transpose(0, 1).contiguous() for matrix in found]
        for kept, matrix in zip(self.up_matrices, found, strict=True):
            kept.copy_(matrix.transpose(0, 1))  # in place, for the CUDA graphs

    def forward(self, q: Tensor, q_rotated: Tensor, latent: Tensor, k_rotated: Tensor, step: Rotations) -> Tensor:
        k_up, v_up = self.up_matrices
        q = torch.cat([torch.einsum("tshd,hrd->tshr", q, k_up), q_rotated], -1)
        out = self.joined(q, torch.cat([latent, k_rotated], -1), latent, None, step)
        return torch.einsum("tshr,hrd->tshd", out, v_up)
