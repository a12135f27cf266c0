"""OLMo 2: each part's output is normalised, and not its input."""

from hdtrain.families.family import ATTENTION_BIAS, Family


class Olmo2(Family):
    name = "olmo2"
    keys = ATTENTION_BIAS
    always = {"q_norm": True, "k_norm": True, "qk_norm_across_heads": True, "norm_position": "post"}
    names = {"attention_post_norm": "post_attention_layernorm.weight"}
