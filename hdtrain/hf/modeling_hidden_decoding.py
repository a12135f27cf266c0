"""A Hidden Decoding model for Transformers. An export has it as one file, which needs nothing of hdtrain.

Each token is n rows, one for each stream, and the final stream predicts the next token. Activations are
[batch, tokens, streams, hidden]. config.json says what each layer computes; a count of streams there means the last so
many, and is 1 wherever the logits do not depend on the others.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from hdtrain.hf.modeling.basics import Linear, make_norm
from hdtrain.hf.modeling.cache import StreamCache
from hdtrain.hf.modeling.configuration import CACHE_NAME, HiddenDecodingConfig
from hdtrain.hf.modeling.feed_forward import MLP, MixtureOfExperts
from hdtrain.hf.modeling.kernels import Kernels
from hdtrain.hf.modeling.mixers import MIXERS
from hdtrain.hf.modeling.rotation import make_ropes
from hdtrain.hf.modeling.step import Step


def last(x: Tensor, tokens: int, streams: int) -> Tensor:
    return x if x.shape[1:3] == (tokens, streams) else x[:, -tokens:, -streams:]


class HiddenDecodingLayer(nn.Module):
    def __init__(self, config: HiddenDecodingConfig, layer: int) -> None:
        super().__init__()
        self.key_streams, self.query_streams = config.hd_key_streams[layer], config.hd_query_streams[layer]
        hidden, pre, post = config.hidden_size, config.norm_position != "post", config.norm_position != "pre"
        self.input_layernorm = make_norm(config, hidden, pre)
        self.mixer_name, mixer = MIXERS[config.mixer_of(layer)]
        self.add_module(self.mixer_name, mixer(config, layer))
        self.attention_output_layernorm = make_norm(config, hidden, post)
        self.post_attention_layernorm = make_norm(config, hidden, pre)  # by custom, the name of the MLP's input norm
        moe = config.num_experts and layer not in config.mlp_only_layers
        self.mlp_name = "block_sparse_moe" if config.base_model_type == "mixtral" else "mlp"
        self.add_module(self.mlp_name, MixtureOfExperts(config) if moe else MLP(config, config.intermediate_size))
        self.post_feedforward_layernorm = make_norm(config, hidden, post)

    def forward(self, x: Tensor, mirrored: Tensor | None, tokens: int, step: Step) -> tuple[Tensor, Tensor]:
        """The output for the last `tokens` tokens, and the normalised input, which a later layer may mirror."""
        mixer, mlp, normed = getattr(self, self.mixer_name), getattr(self, self.mlp_name), self.input_layernorm(x)
        source = normed if mirrored is None else mirrored
        query_rows, key_rows = last(normed, tokens, self.query_streams), last(source, source.shape[1], self.key_streams)
        x = last(x, tokens, self.query_streams) + self.attention_output_layernorm(mixer(query_rows, key_rows, step))
        return x + self.post_feedforward_layernorm(mlp(self.post_attention_layernorm(x))), normed


class Backbone(nn.Module):
    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__()
        shape, layers = (config.vocab_size, config.hidden_size), range(config.num_hidden_layers)
        self.embed_tokens = nn.Embedding(*shape)
        self.scale_seq_embed_tokens_list = nn.ModuleList(nn.Embedding(*shape) for _ in range(config.scale_seq_times))
        self.layers = nn.ModuleList(HiddenDecodingLayer(config, layer) for layer in layers)
        self.norm, self.embedding_scale = make_norm(config, config.hidden_size), config.embedding_scale
        self.sources = dict(zip(config.kv_mirror_layers, config.kv_mirror_imitated_layers, strict=True))
        self.last_source = max(self.sources.get(layer, layer) for layer in layers)
        self.input_streams = config.hd_input_streams[0]

    def forward(self, input_ids: Tensor, step: Step, keep: int, states: list[Tensor] | None) -> Tensor:
        """The final stream of the last `keep` tokens. `states` gets that of each layer's input, and of the result."""
        tables = [self.embed_tokens, *self.scale_seq_embed_tokens_list][-self.input_streams :]
        rows = [table(input_ids) for table in tables]
        x = torch.stack([row.to(rows[0].device) for row in rows], 2)
        if self.embedding_scale != 1:
            x = x * torch.tensor(self.embedding_scale, dtype=x.dtype, device="cpu")  # rounded, as in training
        waiting: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            if states is not None:
                states.append(x[:, :, -1])
            # Once all K and V have their source, the tokens before those kept need no output.
            tokens = keep if index >= self.last_source else x.shape[1]
            x, normed = layer(x, waiting.pop(self.sources[index]) if index in self.sources else None, tokens, step)
            if index in self.sources.values():
                waiting[index] = normed
        x = self.norm(x[:, :, -1])
        if states is not None:
            states.append(x)
        return x


class HiddenDecodingForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = HiddenDecodingConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["HiddenDecodingLayer"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _keep_in_fp32_modules_strict: ClassVar = ["expert_bias"]
    _supported_generation_modes: ClassVar = ["greedy_search", "sample", "beam_search", "beam_sample"]

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__(config)
        self.model = Backbone(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.ropes = make_ropes(config)  # not buffers, which a cast would round
        self.kernels = Kernels()
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """So that `generate` leaves it to `forward` to make the cache."""
        return False

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: StreamCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        cache: StreamCache | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """As for any causal model: arguments and results count tokens, never rows."""
        if others.get("inputs_embeds") is not None or others.get("output_attentions"):
            raise ValueError("A Hidden Decoding model takes neither inputs_embeds nor output_attentions.")
        cache = past_key_values if cache is None else cache
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = StreamCache(self.config)
        if cache is not None and not isinstance(cache, StreamCache):
            raise TypeError(f"A {type(cache).__name__} cannot hold streams. Pass no cache, or one from this model.")
        past, tokens = 0 if cache is None else cache.get_seq_length(), input_ids.shape[1]
        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(1)[:, -tokens:] - 1).clamp(min=0)
        elif position_ids is None:
            position_ids = torch.arange(past, past + tokens, device=input_ids.device)[None]
        step = Step(self.config.scale_seq_times + 1, self.ropes, position_ids, attention_mask, cache, self.kernels)

        states: list[Tensor] | None = [] if output_hidden_states else None
        with sdpa_kernel(list(self.kernels.sdpa)):
            if isinstance(logits_to_keep, int):
                keep = min(logits_to_keep or tokens, tokens)
                hidden = self.model(input_ids, step, keep if states is None else tokens, states)[:, -keep:]
            else:
                hidden = self.model(input_ids, step, tokens, states)[:, logits_to_keep]
        logits = self.lm_head(hidden)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **others)
        output = CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=tuple(states) if states else None, **{CACHE_NAME: cache}
        )
        return output.to_tuple() if others.get("return_dict") is False else output
