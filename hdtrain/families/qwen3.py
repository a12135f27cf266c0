"""Qwen3."""

from hdtrain.families.family import ATTENTION_BIAS
from hdtrain.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    name = "qwen3"
    keys = ATTENTION_BIAS
    always = {"q_norm": True, "k_norm": True}
