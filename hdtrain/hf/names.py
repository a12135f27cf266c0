"""Our tensor names as Hugging Face's. Shapes and the order of rows are the same on both sides."""

import re

_TOP = {"embedding.0": "model.embed_tokens.weight", "final_norm": "model.norm.weight", "head": "lm_head.weight"}
_IN_LAYER = {
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "([qkvo])": r"self_attn.\1_proj.weight",
    "([qkvo])_bias": r"self_attn.\1_proj.bias",
    "([qk])_norm": r"self_attn.\1_norm.weight",
    "output_gate": "self_attn.gate_proj.weight",
    "output_gate_bias": "self_attn.gate_proj.bias",
    r"mlp\.(\w+)": r"mlp.\1_proj.weight",
    "router": "mlp.gate.weight",
    "expert_bias": "mlp.expert_bias",
    r"shared\.(\w+)": r"mlp.shared_expert.\1_proj.weight",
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
    if key.startswith("embedding."):
        return f"model.scale_seq_embed_tokens_list.{int(key.removeprefix('embedding.')) - 1}.weight"
    _, layer, name = key.split(".", 2)
    rules = [*(_IN_MIXTRAL_LAYER.items() if family == "mixtral" else ()), *_IN_LAYER.items()]
    for pattern, replacement in rules:
        if match := re.fullmatch(pattern, name):
            return f"model.layers.{layer}.{match.expand(replacement)}"
    raise KeyError(key)


def fused_place(key: str) -> tuple[str, int, int] | None:
    """For an expert's tensor, where Transformers 5 holds it: the name, the expert, and which half of the rows."""
    match = re.fullmatch(r"layers\.(\d+)\.experts\.(\d+)\.(\w+)", key)
    if match is None:
        return None
    name = "down_proj" if match[3] == "down" else "gate_up_proj"
    return f"model.layers.{match[1]}.mlp.experts.{name}", int(match[2]), int(match[3] == "up")
