"""Latent attention, for the export and for vLLM alike. The cache holds the latent, and K's rotated dimensions."""

from collections.abc import Sequence

from torch import Tensor, nn

from .layer import Parts, by_rows
from .rotation import Rotations

LATENT_NORM_EPS = 1e-6


class LatentAttention(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config, sizes = parts.config, parts.config.model.latent
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.model.qkv_bias
        self.rank, self.value_dim, self.interleaved = sizes.kv_rank, sizes.value_dim, sizes.interleaved_rope
        self.head_dim, self.plain_dims = config.head_dim, config.head_dim - config.rotary_dim
        self.rotation = config.rope_of(layer), config.hd_positions[layer]

        q_rank, expanded = sizes.q_rank, heads * (self.plain_dims + self.value_dim)
        self.q_down_proj = parts.linear("q_down_proj", hidden, q_rank, bias, False) if q_rank else nn.Identity()
        self.q_down_norm = parts.norm(q_rank, LATENT_NORM_EPS) if q_rank else nn.Identity()
        self.q_proj = parts.linear("q_proj", q_rank or hidden, heads * self.head_dim, bias=False, by_heads=True)
        self.kv_down_proj = parts.linear("kv_down_proj", hidden, self.rank + config.rotary_dim, bias, by_heads=False)
        self.kv_down_norm = parts.norm(self.rank, LATENT_NORM_EPS)
        self.kv_up_proj = parts.linear("kv_up_proj", self.rank, expanded, bias=False, by_heads=True)
        self.o_proj = parts.output_projection("o_proj", heads * self.value_dim, config.model.output_bias)
        self.core = parts.latent_attention(layer, self._expanded)

    def forward(self, x: Tensor, source: Tensor, step: Rotations) -> Tensor:
        q = by_rows(self.q_proj, self.q_down_norm(by_rows(self.q_down_proj, x))).unflatten(-1, (-1, self.head_dim))
        q, q_rotated = q[..., : self.plain_dims], self._rotate(q[..., self.plain_dims :], step)
        latent, k_rotated = by_rows(self.kv_down_proj, source)[..., None, :].tensor_split([self.rank], -1)
        out = self.core(q, q_rotated, self.kv_down_norm(latent.contiguous()), self._rotate(k_rotated, step), step)
        return by_rows(self.o_proj, out.flatten(-2))

    def _expanded(self, latent: Tensor) -> Sequence[Tensor]:
        """[…, rank] → K's plain dimensions and V, each […, heads, ·].

        The identity gives the matrices. The weight alone may be quantised, or lack an adapter's share.
        """
        both = by_rows(self.kv_up_proj, latent).unflatten(-1, (-1, self.plain_dims + self.value_dim))
        return both.tensor_split([self.plain_dims], -1)

    def _rotate(self, x: Tensor, step: Rotations) -> Tensor:
        return step.rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaved else x, *self.rotation)
