"""The name and shape of every tensor of a model: the same in every layout, and the keys of a checkpoint."""

import math

from hdtrain.config.model import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(model: ModelConfig, streams: int) -> Shapes:
    shapes: Shapes = {f"embedding.{stream}": (model.vocab, model.hidden) for stream in range(streams)}
    for layer in range(model.layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(model, layer).items()}
    shapes["final_norm"] = (model.hidden,)
    if not model.tied_head:
        shapes["head"] = (model.vocab, model.hidden)
    return shapes


def layer_shapes(model: ModelConfig, layer: int) -> Shapes:
    hidden, moe = model.hidden, model.moe
    shapes: Shapes = {"attention_norm": (hidden,), "mlp_norm": (hidden,)}
    for name, width in projection_widths(model).items():
        shapes[name] = (width, hidden)
        if model.qkv_bias:
            shapes[f"{name}_bias"] = (width,)
    shapes["o"] = (hidden, model.heads * model.head_dim)
    if model.output_bias:
        shapes["o_bias"] = (hidden,)
    if model.q_norm:
        shapes["q_norm"] = (model.head_dim,)
    if model.k_norm:
        shapes["k_norm"] = (model.head_dim,)

    mlps = {"mlp": model.ffn_hidden}
    if model.is_moe(layer):
        mlps = {f"experts.{expert}": moe.hidden for expert in range(moe.experts)}
        if moe.shared_hidden:
            mlps["shared"] = moe.shared_hidden
        shapes["router"] = (moe.experts, hidden)
        if moe.expert_bias:
            shapes["expert_bias"] = (moe.experts,)
    for name, width in mlps.items():
        shapes |= {f"{name}.gate": (width, hidden), f"{name}.up": (width, hidden), f"{name}.down": (hidden, width)}
    return shapes


def projection_widths(model: ModelConfig) -> dict[str, int]:
    """What attention projects from its normalised input."""
    kv_width = model.kv_heads * model.head_dim
    widths = {"q": model.heads * model.head_dim, "k": kv_width, "v": kv_width}
    return widths | {"output_gate": model.heads} if model.output_gate else widths


def is_trained(key: str) -> bool:
    """The expert bias follows the load, not a gradient."""
    return not key.endswith("expert_bias")


def parameter_count(model: ModelConfig, streams: int) -> int:
    return sum(math.prod(shape) for key, shape in tensor_shapes(model, streams).items() if is_trained(key))
