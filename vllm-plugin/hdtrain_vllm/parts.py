"""vLLM's modules for the layer that it shares with the export. Linears of one input are joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from hdtrain_vllm.experts import FusedMixtureOfExperts
from hdtrain_vllm.joined import AttentionToLatents, JoinedAttention
from hdtrain_vllm.norms import NormAcrossHeads
from hdtrain_vllm.paged import PagedAttention
from hdtrain_vllm.shared.activations import Activation, gated
from hdtrain_vllm.shared.latent import LatentAttention
from hdtrain_vllm.shared.layer import Parts, Projections
from hdtrain_vllm.shared.mamba import Mamba2, StateSpaceWeights

SHARED_MIXERS = {"latent attention": LatentAttention, "mamba": Mamba2}


class _GatedHalves(nn.Module):
    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return gated(gate, up, self.activation)


class KeyLinear(ColumnParallelLinear):
    """Where there are more ranks than heads, several hold each."""

    def __init__(self, hidden: int, head_dim: int, heads: int, **options: Any) -> None:
        ranks = min(heads, get_tensor_model_parallel_world_size())
        rank = get_tensor_model_parallel_rank() * ranks // get_tensor_model_parallel_world_size()
        super().__init__(hidden, heads * head_dim, tp_rank=rank, tp_size=ranks, **options)


def _own(heads: int) -> int:
    """Ranks may share a KV head."""
    return max(1, heads // get_tensor_model_parallel_world_size())


@dataclass(frozen=True)
class VllmParts(Parts):
    quantization: QuantizationConfig | None = None

    def _linear_options(self, name: str, bias: bool) -> dict[str, Any]:
        return {
            "bias": bias,
            "quant_config": self.quantization,
            "prefix": f"{self.prefix}.{name}",
            "return_bias": False,
        }

    def joins_queries(self, layer: int) -> bool:
        config = self.config
        has_own_rows = layer in config.kv_mirror_layers or config.hd_query_streams[layer] < config.hd_key_streams[layer]
        return not has_own_rows and not config.heads_of(layer).values_from_keys

    def embedding(self) -> nn.Module:
        return VocabParallelEmbedding(self.config.vocab_size, self.config.hidden_size)

    def norm(self, width: int, eps: float | None = None) -> nn.Module:
        kind = GemmaRMSNorm if self.config.model.zero_centered_norms else RMSNorm
        return kind(width, eps or self.config.rms_norm_eps)

    def norm_across_heads(self, heads: int, size: int, zero_centered: bool) -> nn.Module:
        return NormAcrossHeads(_own(heads), size, self.config.rms_norm_eps, zero_centered)

    def parameter(self, *shape: int, by_heads: bool = False) -> nn.Parameter:
        own = torch.empty(_own(shape[0]) if by_heads else shape[0], *shape[1:], dtype=torch.float32)
        parameter = nn.Parameter(own, requires_grad=False)
        if by_heads:
            set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
        return parameter

    def constant(self, owner: nn.Module, name: str) -> None:
        owner.register_parameter(name, self.parameter(1))

    def projections(self, owner: nn.Module, widths: dict[str, int], bias: bool, head_dim: int = 0) -> Projections:
        config, split = self.config, None
        if "v_proj" in widths:
            name = "qkv_proj"
        elif "up_proj" in widths:
            name = "gate_up_proj"
        else:
            (name,) = widths
        options = self._linear_options(name, bias)
        if name == "qkv_proj":
            heads = widths.get("q_proj", 0) // head_dim, widths["k_proj"] // head_dim
            linear = QKVParallelLinear(config.hidden_size, head_dim, *heads, **options)
            split = [width for width in linear.output_partition_sizes if width]
        elif name == "k_proj":  # alone
            linear = KeyLinear(config.hidden_size, head_dim, widths[name] // head_dim, **options)
        elif name == "gate_up_proj":
            linear = MergedColumnParallelLinear(config.hidden_size, list(widths.values()), **options)
        else:
            linear = ColumnParallelLinear(config.hidden_size, widths[name], **options)
        owner.add_module(name, linear)
        return Projections((name,), split)

    def linear(self, name: str, inputs: int, width: int, bias: bool, by_heads: bool) -> nn.Module:
        kind = ColumnParallelLinear if by_heads else ReplicatedLinear
        return kind(inputs, width, **self._linear_options(name, bias))

    def output_projection(self, name: str, width: int, bias: bool) -> nn.Module:
        return RowParallelLinear(width, self.config.hidden_size, **self._linear_options(name, bias))

    def activation(self) -> Callable[..., Tensor]:
        activation = Activation(*self.config.activation_settings())
        return SiluAndMul() if activation.kind == "silu" else _GatedHalves(activation)

    def sinks(self, layer: int) -> nn.Parameter:
        """This rank's, once for each stream that stands among the heads."""
        config, heads = self.config, _own(self.config.num_attention_heads)
        side_by_side = config.scale_seq_attn_per_suffix_layerwise[layer] and not config.hd_shared_kv
        copies = config.hd_key_streams[layer] if side_by_side else 1

        def load(param: Tensor, loaded_weight: Tensor) -> None:
            param.data.copy_(loaded_weight.view(-1, heads)[get_tensor_model_parallel_rank()].repeat(copies))

        sinks = nn.Parameter(torch.empty(copies * heads), requires_grad=False)
        set_weight_attrs(sinks, {"weight_loader": load})
        return sinks

    def softmax_attention(self, layer: int, sinks: Tensor | None) -> nn.Module:
        config = self.config
        heads, kv_heads = _own(config.num_attention_heads), _own(config.heads_of(layer).kv_heads)
        if config.hd_shared_kv:
            return JoinedAttention(config, layer, heads, kv_heads, None, f"{self.prefix}.attn")
        return PagedAttention(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=config.heads_of(layer).size,
            scale=config.softmax_scale(),
            streams=config.hd_key_streams[layer],
            intra=config.scale_seq_attn_per_suffix_layerwise[layer],
            window=config.hd_windows[layer],
            sinks=sinks,
            prefix=f"{self.prefix}.attn",
        )

    def latent_attention(self, layer: int, expand: Callable[[Tensor], Sequence[Tensor]]) -> nn.Module:
        config, heads = self.config, _own(self.config.num_attention_heads)
        joined = JoinedAttention(config, layer, heads, 1, config.model.latent.kv_rank, f"{self.prefix}.attn")
        return AttentionToLatents(joined, expand)

    def state_space(self, layer: int, weights: Callable[[], StateSpaceWeights]) -> nn.Module:
        from hdtrain_vllm.state_space import StateSpace  # slow to import

        return StateSpace(self.config, weights, f"{self.prefix}.core")

    def mixture_of_experts(self, layer: int) -> nn.Module:
        return FusedMixtureOfExperts(self, self.config.hd_query_streams[layer], self.quantization)

    def other_mixer(self, layer: int) -> nn.Module:
        if (mixer := self.config.mixer_of(layer)) in SHARED_MIXERS:
            return SHARED_MIXERS[mixer](self, layer)
        from hdtrain_vllm.deltanet import GatedDeltaNet  # slow to import

        return GatedDeltaNet(self.config, self.prefix)
