"""A Hidden Decoding model for Transformers. An export has it as one file, which needs nothing of hdtrain.

Each token is n rows, one for each stream, and the final stream predicts the next token. Arguments and results count
tokens, never rows. config.json says what each layer computes: a layer leaves out the streams that the logits do not
depend on.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import (
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple

from hdtrain.hf.modeling.cache import StreamCache
from hdtrain.hf.modeling.configuration import CACHE_NAME, CAUSAL_LM, HiddenDecodingConfig
from hdtrain.hf.modeling.decoder import Decoder, Recorded
from hdtrain.hf.modeling.experts import Experts, balance_loss, logits_by_stream, stack_experts_on_loading
from hdtrain.hf.modeling.kernels import Kernels
from hdtrain.hf.modeling.layer import Layer, Router
from hdtrain.hf.modeling.norms import ZeroCenteredRMSNorm
from hdtrain.hf.modeling.parts import TorchParts
from hdtrain.hf.modeling.rotation import make_ropes
from hdtrain.hf.modeling.rounding import stochastically_rounded
from hdtrain.hf.modeling.step import Step

REFUSED = {
    "inputs_embeds": "a token has an embedding for each stream. Pass input_ids",
    "output_attentions": "its attention is between streams, and not between tokens",
}
_NOT_FOR_EXACT_WEIGHTS = ("dtype", "torch_dtype", "device_map", "output_loading_info")

# With label smoothing, the Trainer shifts the labels only for the classes that are named there.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(HiddenDecodingConfig.model_type, CAUSAL_LM)


def give_peft_default_targets() -> None:
    """PEFT knows a model's by its type alone."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as targets
    except ImportError:
        return
    targets.setdefault(HiddenDecodingConfig.model_type, ["q_proj", "v_proj"])


class HiddenDecodingLayer(GradientCheckpointingLayer, Layer):
    forward = Layer.forward


class HiddenDecodingPreTrainedModel(PreTrainedModel):
    config_class = HiddenDecodingConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = _supports_sdpa = True
    _no_split_modules: ClassVar = ["HiddenDecodingLayer"]
    _keep_in_fp32_modules_strict: ClassVar = ["expert_bias"]

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> Any:
        give_peft_default_targets()
        loaded = super().from_pretrained(*arguments, **keywords)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if model.config.hd_small_update and model.dtype == torch.bfloat16 and not getattr(model, "is_quantized", False):
            # Transformers took the nearest values, which are mostly those from before the training.
            others = {name: value for name, value in keywords.items() if name not in _NOT_FOR_EXACT_WEIGHTS}
            exact = super().from_pretrained(*arguments, dtype=torch.float32, **others)
            for name, weight in model.named_parameters():
                if weight.dtype == torch.bfloat16 and weight.numel():
                    whole = tuple(slice(0, size) for size in weight.shape)
                    weight.data.copy_(stochastically_rounded(exact.get_parameter(name).data, name, whole))
            model.config.hd_small_update = False
        return loaded

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ZeroCenteredRMSNorm):
            initialization.zeros_(module.weight)
        elif isinstance(module, Experts | Router):
            for name, weight in module.named_parameters():
                initialization.normal_(weight, std=0.0 if "bias" in name else self.config.initializer_range)
        else:
            super()._init_weights(module)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Of every stream's table. An adapter saves the first alone, so the others' new rows are always the mean."""
        first = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        others = self.base_model.scale_seq_embed_tokens_list
        for stream, table in enumerate(others):
            known = table.num_embeddings
            resized = self._get_resized_embeddings(table, first.num_embeddings, mean_resizing=mean_resizing)
            resized.weight.data[known:] = resized.weight.data[:known].mean(0, dtype=torch.float32)
            others[stream] = resized.requires_grad_(table.weight.requires_grad)
        return first


class HiddenDecodingModel(HiddenDecodingPreTrainedModel, Decoder):
    """Its hidden states are the final stream's."""

    config: HiddenDecodingConfig

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__(config)
        self.build(TorchParts(config), HiddenDecodingLayer)
        self.ropes = make_ropes(config)  # not buffers, which a cast would round
        self.kernels, self.gradient_checkpointing = Kernels(), False
        self.post_init()  # type: ignore[operator]

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: StreamCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        cache: StreamCache | None = None,
        tokens_to_keep: int = 0,
        **others: Any,
    ) -> MoeModelOutputWithPast:
        """With `tokens_to_keep`, the result may have only the last so many tokens."""
        for name, reason in REFUSED.items():
            if others.get(name) is not None and others[name] is not False:
                raise ValueError(f"A Hidden Decoding model takes no {name}: {reason}.")
        if input_ids is None:
            raise ValueError("A Hidden Decoding model needs input_ids.")
        is_recomputed = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        cache = self._cache(past_key_values if cache is None else cache, use_cache, is_recomputed)
        past, tokens = 0 if cache is None else cache.get_seq_length(), input_ids.shape[1]
        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(1)[:, -tokens:] - 1).clamp(min=0)
        elif position_ids is None:
            position_ids = torch.arange(past, past + tokens, device=input_ids.device)[None]
        step = self._step(position_ids, attention_mask, cache)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_router_logits is None:
            output_router_logits = getattr(self.config, "output_router_logits", False)
        recorded = Recorded([] if output_hidden_states else None, [] if output_router_logits else None)
        keep = None if output_hidden_states or output_router_logits else tokens_to_keep or None
        saves_streams = cache is not None and step.documents is None and self.config.prompts_need_one_stream()
        if saves_streams and keep and keep < tokens:
            earlier_mask = None if attention_mask is None else attention_mask[:, :-keep]
            self.prefill(input_ids[:, :-keep], earlier_mask, position_ids[:, :-keep], cache)
            input_ids, step = input_ids[:, -keep:], self._step(position_ids[:, -keep:], attention_mask, cache)
        x = self.embed(input_ids)
        if is_recomputed:
            x.requires_grad_()  # a reentrant checkpoint would else pass over the layers behind frozen tables
        hidden = self.decode(x, step, keep, recorded)
        return MoeModelOutputWithPast(
            last_hidden_state=hidden,
            hidden_states=tuple(recorded.states) if recorded.states else None,
            router_logits=logits_by_stream(recorded.router_logits, self.config) if recorded.router_logits else None,
            **{CACHE_NAME: cache},
        )

    def embed(self, input_ids: Tensor, computed: int | None = None) -> Tensor:
        """NEFTune's hook would reach only the first table, and come before the embeddings' scale."""
        alpha = getattr(self.embed_tokens, "neftune_noise_alpha", None)
        if not (alpha and self.training):
            return super().embed(input_ids, computed)
        vars(self.embed_tokens)["neftune_noise_alpha"] = 0.0
        try:
            x = super().embed(input_ids, computed)
        finally:
            vars(self.embed_tokens)["neftune_noise_alpha"] = alpha
        bound = alpha / (x.shape[1] * x.shape[-1]) ** 0.5
        return x + torch.empty_like(x).uniform_(-bound, bound)

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None, positions: Tensor, cache: Any) -> None:
        """Fills the cache for tokens whose logits nobody wants, with no more streams than that takes."""
        computed = 1 if self.config.prompts_need_one_stream() else None
        self.decode(self.embed(input_ids, computed), self._step(positions, attention_mask, cache, computed), keep=1)

    def _step(
        self, positions: Tensor, attention_mask: Tensor | None, cache: StreamCache | None, computed: int | None = None
    ) -> Step:
        streams = self.config.scale_seq_times + 1
        return Step(streams, self.ropes, positions, attention_mask, cache, self.kernels, computed)

    def _cache(self, given: Any, use_cache: bool | None, is_recomputed: bool) -> StreamCache | None:
        if given is None:
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            return StreamCache(self.config) if wanted and not is_recomputed else None
        if not isinstance(given, StreamCache):
            raise TypeError(f"A {type(given).__name__} cannot hold streams. Pass no cache, or one from this model.")
        if is_recomputed:
            raise ValueError("Gradient checkpointing would write to the cache twice. Pass no cache, or turn that off.")
        return given


stack_experts_on_loading(HiddenDecodingModel)


class HiddenDecodingForCausalLM(HiddenDecodingPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _supported_generation_modes: ClassVar = ["greedy_search", "sample", "beam_search", "beam_sample"]

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__(config)
        self.model = HiddenDecodingModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """So that `generate` leaves it to `forward` to make the cache."""
        return False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: StreamCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        cache: StreamCache | None = None,
        output_router_logits: bool | None = None,
        **others: Any,
    ) -> MoeCausalLMOutputWithPast:
        is_a_count = isinstance(logits_to_keep, int)
        output = self.model(
            input_ids,
            attention_mask,
            position_ids,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            output_router_logits=output_router_logits,
            cache=past_key_values if cache is None else cache,
            tokens_to_keep=logits_to_keep if is_a_count else 0,
            **others | {"return_dict": True},
        )
        kept = slice(-logits_to_keep, None) if is_a_count else logits_to_keep
        logits = self._logits(output.last_hidden_state[:, kept])
        loss = aux_loss = None
        if output.router_logits:
            real = None if attention_mask is None else attention_mask[:, -output.last_hidden_state.shape[1] :]
            aux_loss = balance_loss(output.router_logits, self.config.num_experts_per_tok, real)
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **others)
            loss = loss if aux_loss is None else loss + self.config.router_aux_loss_coef * aux_loss.to(loss.device)
        passed_on = {name: output.get(name) for name in (CACHE_NAME, "hidden_states", "router_logits")}
        return MoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, **passed_on)

    def _logits(self, hidden: Tensor) -> Tensor:
        scale, cap = self.config.logit_scale, self.config.final_logit_softcapping
        logits = self.lm_head(hidden if scale == 1 else hidden * scale)
        return cap * (logits / cap).tanh() if cap else logits


class HiddenDecodingForSequenceClassification(HiddenDecodingPreTrainedModel):
    """It scores the last token that is not padding, as Transformers' own classifiers do."""

    def __init__(self, config: HiddenDecodingConfig) -> None:
        super().__init__(config)
        self.model, self.num_labels = HiddenDecodingModel(config), config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **others: Any,
    ) -> SequenceClassifierOutputWithPast:
        output = self.model(input_ids, attention_mask, position_ids, **others | {"return_dict": True})
        assert input_ids is not None
        logits, padding = self.score(output.last_hidden_state), getattr(self.config, "pad_token_id", None)
        if padding is None and len(input_ids) > 1:
            raise ValueError("A batch of several sequences needs config.pad_token_id, to find where each ends.")
        is_real = torch.ones_like(input_ids) if padding is None else input_ids != padding
        ends = (torch.arange(input_ids.shape[1], device=input_ids.device) * is_real).argmax(1).to(logits.device)
        pooled, loss = logits[torch.arange(len(logits), device=logits.device), ends], None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=pooled, config=self.config)
        passed_on = {name: output.get(name) for name in (CACHE_NAME, "hidden_states")}
        return SequenceClassifierOutputWithPast(loss=loss, logits=pooled, **passed_on)
