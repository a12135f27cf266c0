"""The export's modules. Linears are plain, so that tools can quantise or adapt them."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hdkernels.activations import Activation, gated
from hdtrain.hf.modeling.attention import AttentionToLatents, softmax_attention
from hdtrain.hf.modeling.deltanet import GatedDeltaNet
from hdtrain.hf.modeling.experts import GroupedMixtureOfExperts
from hdtrain.hf.modeling.latent import LatentAttention
from hdtrain.hf.modeling.layer import Parts, Projections
from hdtrain.hf.modeling.mamba import Mamba2, StateSpaceWeights
from hdtrain.hf.modeling.norms import RMSNorm, ZeroCenteredRMSNorm, make_norm
from hdtrain.hf.modeling.recurrence import StateSpace

OTHER_MIXERS = {"latent attention": LatentAttention, "deltanet": GatedDeltaNet, "mamba": Mamba2}


class TorchParts(Parts):
    def embedding(self) -> nn.Module:
        return nn.Embedding(self.config.vocab_size, self.config.hidden_size)

    def norm(self, width: int, eps: float | None = None) -> nn.Module:
        return make_norm(self.config, width, eps)

    def norm_across_heads(self, heads: int, size: int, zero_centered: bool) -> nn.Module:
        return (ZeroCenteredRMSNorm if zero_centered else RMSNorm)(heads * size, self.config.rms_norm_eps)

    def parameter(self, *shape: int, by_heads: bool = False) -> nn.Parameter:
        return nn.Parameter(torch.ones(shape))

    def constant(self, owner: nn.Module, name: str) -> None:
        owner.register_buffer(name, torch.ones(1))

    def projections(self, owner: nn.Module, widths: dict[str, int], bias: bool, head_dim: int = 0) -> Projections:
        for name, width in widths.items():
            owner.add_module(name, nn.Linear(self.config.hidden_size, width, bias))
        return Projections(tuple(widths))

    def linear(self, name: str, inputs: int, width: int, bias: bool, by_heads: bool) -> nn.Module:
        return nn.Linear(inputs, width, bias)

    def output_projection(self, name: str, width: int, bias: bool) -> nn.Module:
        return nn.Linear(width, self.config.hidden_size, bias)

    def activation(self) -> Callable[..., Tensor]:
        return partial(gated, activation=Activation(*self.config.activation_settings()))

    def sinks(self, layer: int) -> nn.Parameter:
        return nn.Parameter(torch.zeros(self.config.num_attention_heads))

    def softmax_attention(self, layer: int, sinks: Tensor | None) -> nn.Module:
        return softmax_attention(self.config, layer)

    def latent_attention(self, layer: int, expand: Callable[[Tensor], Sequence[Tensor]]) -> nn.Module:
        return AttentionToLatents(softmax_attention(self.config, layer), expand)

    def state_space(self, layer: int, weights: Callable[[], StateSpaceWeights]) -> nn.Module:
        return StateSpace(layer, weights)

    def mixture_of_experts(self, layer: int) -> nn.Module:
        return GroupedMixtureOfExperts(self)

    def other_mixer(self, layer: int) -> nn.Module:
        return OTHER_MIXERS[self.config.mixer_of(layer)](self, layer)
