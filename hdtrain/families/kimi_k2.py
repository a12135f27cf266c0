"""Kimi K2, which is DeepSeek-V3 under another name."""

from hdtrain.families.deepseek_v3 import DeepseekV3


class KimiK2(DeepseekV3):
    name, known_as, wrapper = "kimi_k2", DeepseekV3.name, "kimi_k25"
