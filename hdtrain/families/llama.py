"""Llama 2 and 3, and their many copies, such as SmolLM2."""

from hdtrain.families.family import ATTENTION_BIAS, Family


class Llama(Family):
    name = "llama"
    keys = ATTENTION_BIAS
    only = {"rope_interleaved": (False,), "is_llama_config": (True,)}  # of models trained with Nanotron
