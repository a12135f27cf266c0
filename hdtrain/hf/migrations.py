"""The config.json of an export of any earlier format, as today's. The vLLM plug-in links to this file.

Format 2 added parts to those of the first release, and format 3 further ones. Both repeated the keys of the "hdtrain"
entry beside it, under other names. Format 4 has them once.
"""

import copy
from typing import Any

FORMAT_VERSION = 4

# The keys that the modeling file reads and format 1 lacked, with the values that a model without them has.
_ADDED_KEYS = {
    "attention_scale": None,
    "attention_sinks": False,
    "elementwise_gate": False,
    "embedding_scale": 1.0,
    "layer_scalars": False,
    "norm_position": "pre",
    "qk_norm_across_heads": False,
    "query_growth": 0.0,
    "residual_scale": 1.0,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "v_norm": False,
    "zero_centered_norms": False,
}
_ADDED_TO_SECTIONS: dict[str, dict[str, Any]] = {
    "moe": {"groups": 1, "top_groups": 1, "shared_gate": False, "linear_bias": False, "own_norms": False},
    "rope": {"windowed_theta": None, "share": 1.0},
}
_NAMES_BEFORE_FORMAT_4 = {
    "rope_local_base_freq": ("rope", "windowed_theta"),
    "rotary_share": ("rope", "share"),
    "shared_expert_intermediate_size": ("moe", "shared_hidden"),
    "shared_expert_gate": ("moe", "shared_gate"),
    "scoring_func": ("moe", "router"),
    "routed_scaling_factor": ("moe", "scale"),
    "use_expert_bias": ("moe", "expert_bias"),
    "n_group": ("moe", "groups"),
    "topk_group": ("moe", "top_groups"),
    "moe_linear_bias": ("moe", "linear_bias"),
    "moe_own_norms": ("moe", "own_norms"),
}


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """One of a later format comes back as it is, for the caller to refuse."""
    config = copy.deepcopy(config)
    entry = config["hdtrain"]
    if entry["format"] > FORMAT_VERSION:
        return config
    model = entry["model"] = _ADDED_KEYS | entry["model"]
    for section, keys in _ADDED_TO_SECTIONS.items():
        model[section] = keys | model[section]
    if entry["format"] < 4:
        _take_repeated_keys(config, model)
        _complete_plan(config)
        config.setdefault("logit_scale", 1.0)
        config.setdefault("final_logit_softcapping", None)
    entry["format"] = FORMAT_VERSION
    return config


def _take_repeated_keys(config: dict[str, Any], model: dict[str, Any]) -> None:
    """The repetition counts where the two differ, as it is what the export's own modeling file reads."""
    for key in (model.keys() & config.keys()) - {"head_dim", "logit_scale"}:  # those two stay, for other tools
        model[key] = config.pop(key)
    for name, (section, key) in _NAMES_BEFORE_FORMAT_4.items():
        if name in config:
            model[section][key] = config.pop(name)


def _complete_plan(config: dict[str, Any]) -> None:
    """At first, all layers had the same attention."""
    of_each_layer = {
        "hd_mixers": "attention",
        "hd_ropes": "main" if config["rotary_dim"] else None,
        "hd_heads": [config["head_dim"], config["num_key_value_heads"], False],
    }
    for key, value in of_each_layer.items():
        config[key] = config.get(key) or [value] * config["num_hidden_layers"]
    config.setdefault("hd_shared_kv", False)
