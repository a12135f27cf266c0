"""What a model costs to serve in bf16, beside its base.

The GPUs of one server share each layer. Its matmuls, and then its attention, take as long as their bytes or their FLOPs
do. Every kernel and every all-reduce also takes a least time, which the streams share. The host is taken to replay CUDA
graphs, and so to cost nothing.
"""

from dataclasses import replace
from typing import Any

from hdtrain.config.schema import ParallelConfig
from hdtrain.method.plan import LayerPlan, Plan, make_plan
from hdtrain.partition.flops import head_flops, layer_flops, row_flops
from hdtrain.partition.parameters import backbone_parameters, layer_parameters, vocabulary_parameters
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.spec.part import FLOAT32

BF16 = 2  # bytes
BATCHES, CONTEXTS = (1, 8, 32), (2048, 32768)
KERNELS, EXPERT_KERNELS = 10, 10  # of a layer; and more for its router, its sorting of rows and its shared expert
KERNEL_SECONDS, REDUCTION_SECONDS = 3e-6, 10e-6  # the least that one takes
WEIGHTS_SHARE = 0.6  # of the GPUs' memory; the rest is for the cache


def _cached_rows(layer: LayerPlan) -> int:
    return 1 if layer.shared_kv else layer.key_streams


def cache_bytes_per_token(plan: Plan) -> int:
    """Within every window."""
    return BF16 * sum(_cached_rows(layer) * plan.parts[layer.index].mixer.cached_values for layer in plan.layers)


def _held_bytes(plan: Plan, layer: LayerPlan, context: int) -> int:
    """Of one request."""
    mixer, tokens = plan.parts[layer.index].mixer, min(context, layer.window or context)
    return BF16 * tokens * _cached_rows(layer) * mixer.cached_values + FLOAT32 * layer.key_streams * mixer.state_size


def serving_gpus(plan: Plan, hardware: Hardware) -> int:
    """The least power of two that holds the weights."""
    weights = BF16 * (backbone_parameters(plan) + vocabulary_parameters(plan))
    return 1 << int(weights / (WEIGHTS_SHARE * hardware.memory_gib * GIB)).bit_length()


def decode_seconds(plan: Plan, hardware: Hardware, gpus: int, batch: int, context: int) -> float:
    """Of one step, under tensor parallelism."""

    def seconds(read: float, flops: float) -> float:
        return max(hardware.memory_seconds(read), flops / (hardware.tflops * 1e12)) / gpus

    total = seconds(BF16 * plan.model.vocab * plan.model.hidden, head_flops(plan, batch))
    for layer in plan.layers:
        mixer, mlp = plan.parts[layer.index].mixer, plan.parts[layer.index].feed_forward
        held, rows = layer_parameters(plan, layer, ParallelConfig()), batch * layer.query_streams
        # As if rows chose their experts at random. Streams of one token may agree more often, and so read fewer.
        chosen = 1 - (1 - mlp.top_k / mlp.experts) ** rows if mlp.experts else 0
        routed = 2 * rows * mlp.top_k * mlp.expert_size
        total += seconds(BF16 * held.dense, batch * row_flops(plan, layer) - routed)
        total += seconds(BF16 * chosen * held.experts, routed)

        keys = min(context, layer.window or context) * (_cached_rows(layer) if layer.cross_stream else 1)
        copies = max(1, gpus / mixer.cached_heads)  # GPUs beyond the KV heads each read a copy of one
        total += seconds(copies * batch * _held_bytes(plan, layer, context), rows * keys * mixer.decoding_pair_flops)

        total += KERNEL_SECONDS * (KERNELS + layer.moe * EXPERT_KERNELS)
        reduced = 2 * (gpus - 1) / gpus * BF16 * rows * plan.model.hidden
        total += 2 * (gpus > 1) * (REDUCTION_SECONDS + hardware.seconds(reduced, gpus))
    return total


def prefill_flops(plan: Plan, base: Plan, tokens: int) -> float:
    def of_prompt(each: Plan) -> int:
        return sum(layer_flops(each, layer, [tokens]) for layer in each.layers)

    if all(layer.shared_kv for layer in plan.layers):  # stream 0, and then all streams of the last token
        return of_prompt(base) + of_prompt(plan) / tokens
    return of_prompt(plan)


def serving_costs(trained: Plan, hardware: Hardware) -> dict[str, Any]:
    hd = replace(trained.hd, skip=True, supervise="final")
    plan, base = make_plan(trained.model, hd, trained.streams), make_plan(trained.model, hd, 1)
    gpus = serving_gpus(plan, hardware)
    return {
        "kv": hd.kv,
        "gpus": gpus,
        "cache_bytes_per_token": cache_bytes_per_token(plan),
        "base_cache_bytes_per_token": cache_bytes_per_token(base),
        "prefill": [
            {"context": size, "flops_over_base": prefill_flops(plan, base, size) / prefill_flops(base, base, size)}
            for size in CONTEXTS
        ],
        "decoding": [_decoding(plan, base, hardware, gpus, batch, size) for size in CONTEXTS for batch in BATCHES],
    }


def _decoding(plan: Plan, base: Plan, hardware: Hardware, gpus: int, batch: int, context: int) -> dict[str, Any]:
    ours, theirs = (decode_seconds(each, hardware, gpus, batch, context) for each in (plan, base))
    held = batch * sum(_held_bytes(plan, layer, context) for layer in plan.layers)
    return {"batch": batch, "context": context, "speed_over_base": theirs / ours, "cache_bytes": held}
