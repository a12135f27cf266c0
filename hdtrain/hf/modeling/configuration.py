"""config.json says what each layer computes."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

# Transformers renamed it during version 5.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
RECURRENT_MIXERS = ("deltanet",)


class HiddenDecodingConfig(PreTrainedConfig):
    """An export states all of the model's keys. These defaults are for format 1, which had no such keys."""

    model_type = "hidden_decoding"
    use_cache: bool = True
    keys_to_ignore_at_inference: ClassVar = [CACHE_NAME]

    norm_position, embedding_scale, swiglu_alpha, swiglu_limit, n_group, topk_group = "pre", 1.0, 1.702, 7.0, 1, 1
    zero_centered_norms = qk_norm_across_heads = elementwise_gate = attention_sinks = False
    shared_expert_gate = moe_linear_bias = False
    attention_scale: Any = None
    rope_local_base_freq: Any = None
    hd_mixers: Any = None
    hd_ropes: Any = None

    def mixer_of(self, layer: int) -> str:
        return self.hd_mixers[layer] if self.hd_mixers else "attention"

    def is_recurrent(self, layer: int) -> bool:
        """Whether it keeps a running state in place of keys and values."""
        return self.mixer_of(layer) in RECURRENT_MIXERS

    def rope_of(self, layer: int) -> str | None:
        return self.hd_ropes[layer] if self.hd_ropes else "main"

    def rows_per_token(self, layer: int) -> int:
        """Along the sequence. An intra layer has one, as it holds its streams side by side, like further heads."""
        return 1 if self.scale_seq_attn_per_suffix_layerwise[layer] else self.scale_seq_times + 1
