"""Multi-head latent attention over streams. A mirror layer gets the latent from its source, and expands it itself."""

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor, nn

from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder, select_streams
from hdtrain.model.mixers.attention import KeysValues, project
from hdtrain.model.mixers.core_attention import CoreAttention
from hdtrain.model.recompute import recomputable
from hdtrain.spec.latent_attention import NORM_EPS
from hdtrain.spec.recompute import Recompute


class Compression(nn.Module):
    """A narrow projection that every rank holds unsharded and applies to its own tokens, and the norm of its start."""

    def __init__(self, builder: Builder, key: str) -> None:
        super().__init__()
        self.weight, self.bias = builder.parameter(key), builder.optional_parameter(f"{key}_bias")
        self.adapter = builder.adapter([key])
        self.norm, (self.rank,) = builder.norm(f"{key}_norm", NORM_EPS), builder.specs[f"{key}_norm"].shape

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latent, and the rest of the projection."""
        out = F.linear(x, self.weight, self.bias)
        latent, rest = (self.adapter(x, out) if self.adapter else out).tensor_split([self.rank], dim=-1)
        return self.norm(latent), rest


class LatentAttention(nn.Module):
    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        prefix, self.model, self.plan = f"layers.{plan.index}.", builder.model, plan
        self.tp_group, self.readers = builder.tp_group, builder.plan.fed_by(plan.index)
        self.kv_down = nn.ModuleList(Compression(builder, f"layers.{each.index}.kv_down") for each in self.readers)
        self.k_rotaries = nn.ModuleList(builder.rotary_heads(reader.index, None) for reader in self.readers)
        self.q_down = Compression(builder, prefix + "q_down") if self.model.latent.q_rank else None
        self.q, self.q_rotary = builder.column_linear([prefix + "q"]), builder.rotary_heads(plan.index, None)
        self.kv_up = builder.column_linear([prefix + "kv_up"])
        self.core = CoreAttention(builder, plan)
        self.output = builder.row_linear(prefix + "o")

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """As `Attention.forward`."""
        model, keys_values = self.model, dict(mirrored)
        for reader, compress, rotary in zip(self.readers, self.kv_down, self.k_rotaries, strict=True):
            latent, shared = compress(recomputable(Recompute.ELEMENTWISE, select_streams, x, reader.keys))
            shared = gather_from_sequence_parallel_region(self._in_halves(shared).contiguous(), group=self.tp_group)
            keys_values[reader.index] = latent, rotary(shared[:, :, None], batch, reader.positions)

        x = recomputable(Recompute.ELEMENTWISE, select_streams, x, self.plan.queries)
        q = recomputable(Recompute.PROJECTIONS, self._queries, x if self.q_down is None else self.q_down(x)[0], batch)
        latent, shared = keys_values.pop(self.plan.index)
        plain_dims, value_dim = model.head_dim - model.rotary_dims, model.latent.value_dim
        plain, v = project(self.kv_up, latent).unflatten(-1, (q.shape[2], -1)).split([plain_dims, value_dim], dim=-1)
        k = recomputable(Recompute.PROJECTIONS, torch.cat, [plain, shared.expand(-1, -1, q.shape[2], -1)], -1)
        # Not every kernel takes a V that is narrower than K.
        v = recomputable(Recompute.PROJECTIONS, F.pad, v, (0, model.head_dim - value_dim))
        out = self.core(q, k, v, batch)
        return self.output(out[..., :value_dim].flatten(2))[0], keys_values

    def _queries(self, x: Tensor, batch: Batch) -> Tensor:
        head_dim, rotary_dims = self.model.head_dim, self.model.rotary_dims
        plain, rotated = self.q(x)[0].unflatten(-1, (-1, head_dim)).split([head_dim - rotary_dims, rotary_dims], dim=-1)
        return torch.cat([plain, self.q_rotary(self._in_halves(rotated), batch, self.plan.positions)], dim=-1)

    def _in_halves(self, x: Tensor) -> Tensor:
        """Our RoPE pairs the two halves. Reordering Q and K alike leaves their product as it is."""
        return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.model.latent.interleaved_rope else x
