"""A layer is a mixer, a feed-forward part, and the norms around them."""

from dataclasses import dataclass
from functools import cached_property

from hdtrain.backbone.attention import GroupedQueryAttention
from hdtrain.backbone.deltanet import GatedDeltaNet
from hdtrain.backbone.feed_forward import DenseMLP, FeedForward, MixtureOfExperts
from hdtrain.backbone.latent_attention import LatentAttention
from hdtrain.backbone.part import Mixer, Specs, norm
from hdtrain.config.model import ModelConfig

# A layer has the first that claims it. `model.layer.MIXERS` has the module that runs each.
MIXERS: list[type[Mixer]] = [GatedDeltaNet, LatentAttention, GroupedQueryAttention]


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


def mixer_of(model: ModelConfig, layer: int) -> type[Mixer]:
    return next(mixer for mixer in MIXERS if mixer.claims(model, layer))


def layer_parts(model: ModelConfig) -> tuple[LayerParts, ...]:
    """For each layer. Layers of one kind share one object."""
    kinds = [(mixer_of(model, layer), model.is_moe(layer)) for layer in range(model.layers)]
    parts = {
        (mixer, moe): LayerParts(
            mixer(model),
            MixtureOfExperts(model) if moe else DenseMLP(model),
            pre_norm=model.norm_position != "post",
            post_norm=model.norm_position != "pre",
        )
        for mixer, moe in set(kinds)
    }
    return tuple(parts[kind] for kind in kinds)
