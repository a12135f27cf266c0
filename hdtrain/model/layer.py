"""One Transformer layer, whose output may have fewer streams than its input."""

from itertools import chain

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hdtrain.method.plan import LayerPlan
from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder, select_streams
from hdtrain.model.mixers.attention import Attention, KeysValues
from hdtrain.model.mixers.deltanet import GatedDeltaNet
from hdtrain.model.mixers.latent_attention import LatentAttention
from hdtrain.model.mixers.mamba import Mamba2
from hdtrain.model.mlp import feed_forward
from hdtrain.model.recompute import recording, with_recipe
from hdtrain.spec.recompute import Recompute

MIXERS = {"attention": Attention, "latent attention": LatentAttention, "deltanet": GatedDeltaNet, "mamba": Mamba2}


class Layer(nn.Module):
    scalar: Tensor | None

    def __init__(self, builder: Builder, plan: LayerPlan) -> None:
        super().__init__()
        self.plan, prefix = plan, f"layers.{plan.index}."
        self.recompute = builder.execution.recompute.of(plan.index)
        self.mirrors = [reader.index for reader in builder.plan.fed_by(plan.index) if reader.mirrored]
        self.attention_norm = builder.residual_norm(prefix + "attention_norm")
        self.attention = MIXERS[builder.plan.parts[plan.index].mixer.name](builder, plan)
        self.attention_post_norm = builder.optional_norm(prefix + "attention_post_norm")
        self.mlp_norm = builder.residual_norm(prefix + "mlp_norm")
        self.mlp = feed_forward(builder, plan)
        self.mlp_post_norm = builder.optional_norm(prefix + "mlp_post_norm")
        self.residual_scale = builder.model.residual_scale
        self.register_buffer("scalar", builder.optional_constant(prefix + "layer_scalar"))

    def forward(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """[tokens / tp, input_streams, hidden] → [tokens / tp, query_streams, hidden]."""
        x, normed = _add_and_norm(self.attention_norm, x)
        attended, keys_values = self.attention(normed, batch, mirrored)
        attended = self._scaled(self.attention_post_norm(attended))
        x, normed = _add_and_norm(self.mlp_norm, select_streams(x, self.plan.queries), attended)
        x = x + self._scaled(self.mlp_post_norm(self.mlp(normed, batch, x)))
        return x if self.scalar is None else x * self.scalar.to(x.dtype), keys_values

    def _scaled(self, update: Tensor) -> Tensor:
        return update if self.residual_scale == 1 else update * self.residual_scale

    def run(self, x: Tensor, batch: Batch, mirrored: KeysValues) -> tuple[Tensor, KeysValues]:
        """`forward`, keeping for the backward pass only what the layer's level of recomputation does."""
        if not (self.recompute and torch.is_grad_enabled()):
            return self(x, batch, mirrored)

        def flat(x: Tensor, *kv: Tensor) -> tuple[Tensor, ...]:  # Megatron's checkpoint sees only tensors
            x, keys_values = self(x, batch, {self.plan.index: kv} if kv else {})
            # A view would keep the whole joint projection alive.
            is_copied = self.recompute >= Recompute.PROJECTIONS
            return x, *(tensor.contiguous() if is_copied else tensor for tensor in chain(*keys_values.values()))

        if self.recompute == Recompute.LAYER:
            x, *kv = tensor_parallel.checkpoint(flat, False, x, *chain(*mirrored.values()))
        else:
            with recording(self.recompute) as recipes:
                x, *kv = flat(x, *chain(*mirrored.values()))
            recipes.free([x, *kv])
        return x, {reader: (kv[2 * at], kv[2 * at + 1]) for at, reader in enumerate(self.mirrors)}


def _add_and_norm(norm: nn.Module, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
    x, normed = norm(x, update)
    return x, with_recipe(Recompute.ELEMENTWISE, normed, lambda x: norm(x)[1], x)
