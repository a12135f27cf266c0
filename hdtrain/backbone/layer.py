"""A layer is a mixer, a feed-forward part, and the norms around them."""

from dataclasses import dataclass
from functools import cached_property

from hdtrain.backbone.attention import GroupedQueryAttention
from hdtrain.backbone.deltanet import GatedDeltaNet
from hdtrain.backbone.feed_forward import DenseMLP, FeedForward, MixtureOfExperts
from hdtrain.backbone.latent_attention import LatentAttention
from hdtrain.backbone.part import Mixer, Specs, norm
from hdtrain.config.model import ModelConfig


@dataclass(frozen=True)
class LayerParts:
    mixer: Mixer
    feed_forward: FeedForward
    pre_norm: bool  # of each part's input
    post_norm: bool  # of its output, before that is added to the residual

    @cached_property
    def tensors(self) -> Specs:
        """All but the routed experts'."""
        names = self.pre_norm * ["attention_norm", "mlp_norm"]
        names += self.post_norm * ["attention_post_norm", "mlp_post_norm"]
        model = self.mixer.model
        return dict.fromkeys(names, norm(model, model.hidden)) | self.mixer.tensors | self.feed_forward.tensors


def layer_parts(model: ModelConfig) -> tuple[LayerParts, ...]:
    """For each layer. Layers of one kind share one object."""
    kinds = [(model.is_deltanet(layer), model.is_moe(layer)) for layer in range(model.layers)]
    attention = LatentAttention if model.latent.kv_rank else GroupedQueryAttention
    parts = {
        (deltanet, moe): LayerParts(
            GatedDeltaNet(model) if deltanet else attention(model),
            MixtureOfExperts(model) if moe else DenseMLP(model),
            pre_norm=model.norm_position != "post",
            post_norm=model.norm_position != "pre",
        )
        for deltanet, moe in set(kinds)
    }
    return tuple(parts[kind] for kind in kinds)
