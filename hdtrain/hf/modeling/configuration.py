"""An export's config.json. The modeling code reads each setting under one name.

- `config.hidden_size`: a setting that Transformers has a name for, so that tools can read and change it.
- `config.model.moe.router`: any other, under the key that it has in training.
- `config.hd_…`, `scale_seq_…`, `kv_mirror_…`: the layer plan, which says what each layer computes.
"""

from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from transformers import PreTrainedConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

# Transformers renamed it during version 5.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
SOFTMAX_MIXERS = ("attention", "latent attention")
CAUSAL_LM, HYBRID_CAUSAL_LM = "HiddenDecodingForCausalLM", "HiddenDecodingHybridForCausalLM"


class Heads(NamedTuple):
    size: int
    kv_heads: int
    values_from_keys: bool


def _as_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return SimpleNamespace(**{key: _as_attributes(item) for key, item in value.items()})
    return value


class HiddenDecodingConfig(PreTrainedConfig):
    """Once the plug-in has registered it, Transformers also gives it to the modeling files of earlier exports."""

    model_type = "hidden_decoding"
    use_cache: bool = True
    keys_to_ignore_at_inference: ClassVar = [CACHE_NAME, "router_logits", "aux_loss"]
    hd_shared_kv = hd_small_update = False  # unless stated
    mamba_chunk_size = 256  # for vLLM's kernel, which would take 2,048

    @property
    def model(self) -> SimpleNamespace:
        """The `model.*` keys of training."""
        return _as_attributes(self.hdtrain["model"])

    def to_dict(self) -> dict[str, Any]:
        """`save_pretrained` names the class. vLLM needs another name to know that layers keep running states."""
        values = super().to_dict()
        is_hybrid = any(mixer not in SOFTMAX_MIXERS for mixer in values.get("hd_mixers") or ())
        if is_hybrid and values.get("architectures") == [CAUSAL_LM]:
            values["architectures"] = [HYBRID_CAUSAL_LM]
        return values

    def mixer_of(self, layer: int) -> str:
        return self.hd_mixers[layer]

    def is_recurrent(self, layer: int) -> bool:
        """Whether it keeps a running state in place of keys and values."""
        return self.mixer_of(layer) not in SOFTMAX_MIXERS

    def heads_of(self, layer: int) -> Heads:
        return Heads(*self.hd_heads[layer])

    def rope_of(self, layer: int) -> str | None:
        return self.hd_ropes[layer]

    def rows_per_token(self, layer: int) -> int:
        """Along the sequence. An intra layer has one, as it holds its streams side by side, like further heads."""
        return 1 if self.hd_shared_kv or self.scale_seq_attn_per_suffix_layerwise[layer] else self.scale_seq_times + 1

    def prompts_need_one_stream(self) -> bool:
        """With shared K and V, later tokens read only stream 0, unless a layer keeps a state for each stream."""
        return self.hd_shared_kv and not any(map(self.is_recurrent, range(self.num_hidden_layers)))

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 0 and layer not in self.mlp_only_layers

    def activation_settings(self) -> tuple[str, float, float]:
        return self.hidden_act, self.model.swiglu_alpha, self.model.swiglu_limit

    def routing_settings(self) -> tuple[str, int, bool, int, int]:
        moe = self.model.moe
        return moe.router, self.num_experts_per_tok, self.norm_topk_prob, moe.groups, moe.top_groups

    def softmax_scale(self) -> float:
        return self.model.attention_scale or self.head_dim**-0.5
