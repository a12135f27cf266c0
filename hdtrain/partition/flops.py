"""Floating-point operations of the matmuls, from the rows that a plan really computes."""

from collections.abc import Callable, Sequence
from itertools import starmap

from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.partition.parameters import layer_specs
from hdtrain.spec.lora import is_adapter
from hdtrain.spec.part import Part, Side, TensorSpec
from hdtrain.spec.recompute import Recompute
from hdtrain.spec.tensors import head_key
from hdtrain.spec.trainable import Trainable

TRAINING_PASSES = 3  # forward, and twice that backward; recomputation is not counted


def _causal_pairs(rows: int, window: int | None) -> int:
    reach = min(rows, window or rows)
    return reach * (reach + 1) // 2 + (rows - reach) * reach


def attended_pairs(layer: LayerPlan, length: int) -> int:
    """(query, key) pairs in one document of `length` tokens."""
    if layer.shared_kv:  # stream 0 of the earlier tokens, and the rows of the token itself
        earlier = 0 if layer.window == 1 else _causal_pairs(length - 1, layer.window and layer.window - 1)
        return layer.query_streams * (earlier + layer.key_streams * length)
    if layer.cross_stream and layer.query_streams > 1:
        return _causal_pairs(layer.query_streams * length, layer.window and layer.query_streams * layer.window)
    return (layer.key_streams if layer.cross_stream else layer.query_streams) * _causal_pairs(length, layer.window)


def row_flops(
    plan: Plan, layer: LayerPlan, flops: Callable[[Part, Side], int] = lambda part, side: part.flops(side)
) -> int:
    """Forward, of one token's rows, without attention. A mirror layer's K and V count where they are projected."""
    mixer, feed_forward = plan.parts[layer.index].mixer, plan.parts[layer.index].feed_forward
    return (
        layer.query_streams * (flops(mixer, "query") + flops(feed_forward, "query"))
        + layer.key_streams * flops(mixer, "key")
        + sum(reader.key_streams for reader in plan.fed_by(layer.index)) * flops(mixer, "source")
    )


def layer_flops(plan: Plan, layer: LayerPlan, lengths: Sequence[int]) -> int:
    """Forward, over documents of these lengths."""
    pairs = sum(attended_pairs(layer, length) for length in lengths)
    return row_flops(plan, layer) * sum(lengths) + plan.parts[layer.index].mixer.pair_flops * pairs


def repeated_flops(plan: Plan, layer: LayerPlan, level: Recompute, lengths: Sequence[int]) -> int:
    """What of `layer_flops` the backward pass computes again."""
    if level == Recompute.LAYER:
        return layer_flops(plan, layer, lengths)
    return row_flops(plan, layer, lambda part, side: part.repeated_flops(level, side)) * sum(lengths)


def head_flops(plan: Plan, tokens: int) -> int:
    return 2 * plan.model.hidden * plan.model.vocab * plan.supervised_streams * tokens


def training_flops(plan: Plan, lengths: Sequence[int]) -> int:
    forward = sum(layer_flops(plan, layer, lengths) for layer in plan.layers) + head_flops(plan, sum(lengths))
    return TRAINING_PASSES * forward


def spared_flops(plan: Plan, trainable: Trainable, tokens: int) -> int:
    """Of `training_flops`: the gradients of frozen weights, less all passes through adapters."""
    if not trainable.frozen:
        return 0

    def spared(key: str, spec: TensorSpec) -> int:
        passes = -TRAINING_PASSES if is_adapter(key) else not trainable.trains(key)
        return 2 * spec.size * spec.is_linear * passes

    head = head_key(plan.model)
    per_token = 0 if trainable.trains(head) else head_flops(plan, 1)
    for layer in plan.layers:
        dense, expert = layer_specs(plan, layer, trainable.with_adapters)
        sources = sum(reader.key_streams for reader in plan.fed_by(layer.index))
        streams = {"query": layer.query_streams, "key": layer.key_streams, "source": sources}
        routed = layer.query_streams * plan.parts[layer.index].feed_forward.top_k
        per_token += sum(streams[spec.side] * spared(key, spec) for key, spec in dense.items())
        per_token += routed * sum(starmap(spared, expert.items()))
    return per_token * tokens
