"""The model. Activations are [tokens, streams, hidden], and config.json says which streams each layer computes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from hdtrain_vllm import weights
from hdtrain_vllm.attention import Attention, Rotate
from hdtrain_vllm.feed_forward import MLP, MixtureOfExperts
from hdtrain_vllm.limits import check_supported
from hdtrain_vllm.norms import make_norm
from hdtrain_vllm.shared.configuration import HiddenDecodingConfig
from hdtrain_vllm.shared.rotation import make_ropes, rotated, rotation


def _config_of(vllm_config: VllmConfig) -> HiddenDecodingConfig:
    """Under --trust-remote-code vLLM has the export's own class, which may be of an earlier release."""
    return HiddenDecodingConfig(**vllm_config.model_config.hf_config.to_dict())


def _last(x: Tensor, streams: int) -> Tensor:
    return x if x.shape[1] == streams else x[:, -streams:].contiguous()


class Layer(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int, prefix: str) -> None:
        super().__init__()
        self.key_streams, self.query_streams = config.hd_key_streams[layer], config.hd_query_streams[layer]
        hidden, pre, post = config.hidden_size, config.norm_position != "post", config.norm_position != "pre"
        self.input_layernorm = make_norm(config, hidden, pre)
        self.self_attn = None
        if config.mixer_of(layer) == "deltanet":
            from hdtrain_vllm.deltanet import GatedDeltaNet  # slow to import

            self.linear_attn = GatedDeltaNet(config, f"{prefix}.linear_attn")
        else:
            self.self_attn = Attention(config, layer, f"{prefix}.self_attn")
        self.attention_output_layernorm = make_norm(config, hidden, post)
        self.post_attention_layernorm = make_norm(config, hidden, pre)
        self.mlp: nn.Module
        if config.num_experts and layer not in config.mlp_only_layers:
            self.mlp = MixtureOfExperts(config, self.query_streams, f"{prefix}.mlp")
        else:
            self.mlp = MLP(config, config.intermediate_size, f"{prefix}.mlp")
        self.post_feedforward_layernorm = make_norm(config, hidden, post)

    def forward(self, x: Tensor, mirrored: Tensor | None, rotate: Rotate) -> tuple[Tensor, Tensor]:
        """The output, and the normalised input, which a later layer may mirror."""
        normed = self.input_layernorm(x)
        source = _last(normed if mirrored is None else mirrored, self.key_streams)
        if self.self_attn is None:
            mixed = self.linear_attn(source)
        else:
            mixed = self.self_attn(_last(normed, self.query_streams), source, rotate)
        x = _last(x, self.query_streams) + self.attention_output_layernorm(mixed)
        fed = self.mlp(self.post_attention_layernorm(x).flatten(0, 1)).view(x.shape)
        return x + self.post_feedforward_layernorm(fed), normed


@support_torch_compile
class Backbone(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = _config_of(vllm_config)
        tables = [
            VocabParallelEmbedding(config.vocab_size, config.hidden_size) for _ in range(config.scale_seq_times + 1)
        ]
        self.embed_tokens, self.scale_seq_embed_tokens_list = tables[0], nn.ModuleList(tables[1:])
        self.layers = nn.ModuleList(
            Layer(config, layer, f"{prefix}.layers.{layer}") for layer in range(config.num_hidden_layers)
        )
        self.norm = make_norm(config, config.hidden_size)
        self.streams, self.input_streams = len(tables), config.hd_input_streams[0]
        self.embedding_scale = torch.tensor(config.embedding_scale).item()  # rounded, as in training
        self.sources = dict(zip(config.kv_mirror_layers, config.kv_mirror_imitated_layers, strict=True))
        device = self.embed_tokens.weight.device
        self.ropes = {name: (angles.to(device), factor) for name, (angles, factor) in make_ropes(config).items()}

    def embed(self, input_ids: Tensor) -> Tensor:
        tables = [self.embed_tokens, *self.scale_seq_embed_tokens_list][-self.input_streams :]
        x = torch.stack([table(input_ids) for table in tables], 1)
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """The final stream of each token."""
        made: dict[tuple[str, str, int], tuple[Tensor, Tensor]] = {}

        def rotate(x: Tensor, rope: str | None, rule: str) -> Tensor:
            if rope is None:
                return x
            if (key := (rope, rule, x.shape[1])) not in made:
                made[key] = rotation(positions, self.streams, x.shape[1], rule, *self.ropes[rope], x.dtype)
            return rotated(x, *made[key])

        x = self.embed(input_ids)
        waiting: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            x, normed = layer(x, waiting.pop(self.sources[index]) if index in self.sources else None, rotate)
            if index in self.sources.values():
                waiting[index] = normed
        return self.norm(x[:, -1].contiguous())


class HiddenDecodingForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = _config_of(vllm_config)
        check_supported(config, vllm_config)
        self.model = Backbone(vllm_config=vllm_config, prefix="model")
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed(input_ids).flatten(1)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        return self.model(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded = weights.load(self, tensors)
        for module in self.modules():
            if isinstance(module, MixtureOfExperts):
                module.arrange_weights()
        return loaded
