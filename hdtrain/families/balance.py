"""Transformers' `router_aux_loss_coef` as our `model.moe.balance_loss`, in both directions.

Its loss is one for all layers, and top_k when even. Ours is a sum over the layers, each 1 when even.
"""

from hdtrain.config.model import ModelConfig

# The Switch Transformer's. Transformers pools the layers' loads, which evens them out, and by default adds no such
# loss at all. So a published coefficient can be far larger than any that is safe for each layer.
LARGEST_IMPORTED = 0.01


def _moe_layers(model: ModelConfig) -> int:
    return max(1, sum(map(model.is_moe, range(model.layers))))


def balance_loss_of(coefficient: float, model: ModelConfig) -> float:
    return min(float(f"{coefficient * model.moe.top_k / _moe_layers(model):.6g}"), LARGEST_IMPORTED)


def router_aux_loss_coef(model: ModelConfig) -> float:
    return float(f"{model.moe.balance_loss * _moe_layers(model) / model.moe.top_k:.8g}")
