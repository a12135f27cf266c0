"""OLMoE: the norms of Q and K span all heads."""

from hdtrain.families.family import ATTENTION_BIAS, Family
from hdtrain.families.qwen3_moe import EXPERT_KEYS


class Olmoe(Family):
    name = "olmoe"
    keys = ATTENTION_BIAS | EXPERT_KEYS | {"moe.hidden": "intermediate_size"}
    always = {"q_norm": True, "k_norm": True, "qk_norm_across_heads": True}
