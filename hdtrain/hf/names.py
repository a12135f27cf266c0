"""Our tensor names as Hugging Face's. Shapes and the order of rows are the same on both sides."""

import re

_TOP = {"embedding.0": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
_IN_LAYER = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "([qkvo])": r"self_attn.\1_proj.weight",
    "([qkvo])_bias": r"self_attn.\1_proj.bias",
    "([qk])_norm": r"self_attn.\1_norm.weight",
    r"mlp\.(\w+)": r"mlp.\1_proj.weight",
    "router": "mlp.gate.weight",
    r"experts\.(\d+)\.(\w+)": r"mlp.experts.\1.\2_proj.weight",
}
_IN_MIXTRAL_LAYER = {
    "router": "block_sparse_moe.gate.weight",
    r"experts\.(\d+)\.gate": r"block_sparse_moe.experts.\1.w1.weight",
    r"experts\.(\d+)\.down": r"block_sparse_moe.experts.\1.w2.weight",
    r"experts\.(\d+)\.up": r"block_sparse_moe.experts.\1.w3.weight",
}


def hf_name(key: str, family: str | None) -> str:
    if key in _TOP:
        return _TOP[key]
    _, layer, name = key.split(".", 2)
    rules = [*(_IN_MIXTRAL_LAYER.items() if family == "mixtral" else ()), *_IN_LAYER.items()]
    for pattern, replacement in rules:
        if match := re.fullmatch(pattern, name):
            return f"model.layers.{layer}.{match.expand(replacement)}"
    raise KeyError(key)
