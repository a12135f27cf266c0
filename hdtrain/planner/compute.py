"""The time that one GPU's kernels take for a micro-batch: matmuls by their shapes, attention, and memory-bound work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hdtrain.method.plan import LayerPlan
from hdtrain.partition.dispatch import chance_of_need
from hdtrain.partition.flops import attended_pairs, repeated_flops, row_flops
from hdtrain.partition.parameters import layer_specs, vocab_per_rank
from hdtrain.planner.activations import LOGITS_AT_ONCE, MicroBatch, dispatch_chunks
from hdtrain.planner.hardware import Hardware
from hdtrain.spec.part import FLOAT32, Side, TensorSpec
from hdtrain.spec.recompute import Recompute
from hdtrain.spec.tensors import head_key

TILE = 128  # rows that a matmul kernel takes at once
ATTENTION_BACKWARD = 2.5  # forward passes: it computes the scores again


@dataclass(frozen=True)
class Passes:
    """Seconds."""

    forward: float = 0.0
    backward: float = 0.0

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def __mul__(self, times: float) -> "Passes":
        return Passes(self.forward * times, self.backward * times)

    @property
    def total(self) -> float:
        return self.forward + self.backward


class Kernels(NamedTuple):
    """Of a layer."""

    linears: Passes
    experts: Passes
    attention: Passes
    memory_bound: Passes

    @property
    def seconds(self) -> Passes:
        return sum(self, Passes())


def _linear(hardware: Hardware, rows: float, outputs: float, inputs: float, width: int, trains: bool) -> Passes:
    """A matmul reads as it computes, but writes afterwards. So a short inner dimension is slow."""
    arithmetic = 2 * rows * outputs * inputs / (hardware.tflops * 1e12)
    x, y, weight = rows * inputs * width, rows * outputs * width, outputs * inputs * width

    def matmul(read: float, written: float) -> float:
        return max(arithmetic, hardware.memory_seconds(read)) + hardware.memory_seconds(written)

    accumulated = 2 * outputs * inputs * FLOAT32  # the weight's gradient is read, and written
    return Passes(matmul(x + weight, y), matmul(y + weight, x) + trains * matmul(x + y, accumulated))


def _memory_bound(hardware: Hardware, moved: float) -> Passes:
    """The backward pass moves the same values, and their gradients."""
    return Passes(1, 2) * hardware.memory_seconds(moved)


def layer_kernels(batch: MicroBatch, layer: LayerPlan, lengths: Sequence[int], hardware: Hardware) -> Kernels:
    """`lengths` are the documents of one sequence."""
    plan, parallel, width = batch.plan, batch.parallel, batch.width
    mixer, mlp, tp = plan.parts[layer.index].mixer, plan.parts[layer.index].feed_forward, parallel.tp
    sources = sum(reader.key_streams for reader in plan.fed_by(layer.index))
    streams: dict[Side, int] = {"query": layer.query_streams, "key": layer.key_streams, "source": sources}
    queries = batch.tokens * layer.query_streams

    def linear(key: str, spec: TensorSpec, rows: float, ranks: int) -> Passes:
        if not (spec.is_linear and rows):
            return Passes()
        outputs, inputs = (size / ranks if axis == spec.split else size for axis, size in enumerate(spec.shape))
        own_rows = rows / ranks if spec.split is None else rows
        return _linear(hardware, own_rows, outputs, inputs, width, batch.trainable.trains(key))

    dense, expert = layer_specs(plan, layer, batch.trainable.with_adapters)
    linears = sum((linear(key, spec, batch.tokens * streams[spec.side], tp) for key, spec in dense.items()), Passes())

    # Two norms, each of which adds to the residual and writes both.
    moved: float = 6 * batch.residual_bytes(layer.query_streams) + queries * mlp.saved_bytes("query", tp, width)
    moved += batch.tokens * sum(count * mixer.saved_bytes(side, tp, width) for side, count in streams.items())
    experts = Passes()
    if mlp.experts:
        ep, etp = parallel.ep, parallel.expert_tp
        routed, groups = queries / tp * etp, mlp.experts // ep * dispatch_chunks(batch, layer)
        rows = routed * mlp.top_k / groups + TILE / 2  # a group's last tile is half empty, on average
        experts = sum((linear(key, spec, rows, etp) for key, spec in expert.items()), Passes()) * groups
        # Rows are copied for ranks and for experts, and summed back. The activation reads two values and writes one.
        copies = mlp.top_k + (ep > 1) * ep * chance_of_need(plan.model, ep)
        moved += routed * width * (2 * copies * plan.model.hidden + 3 * mlp.top_k * plan.model.moe.hidden / etp)

    pairs = batch.sequences * sum(attended_pairs(layer, length) for length in lengths) / parallel.cp
    mixing = (pairs * mixer.pair_flops + queries * mixer.recurrence_flops) / tp
    attention = Passes(1, ATTENTION_BACKWARD) * (mixing / (hardware.attention_share * hardware.tflops * 1e12))
    return Kernels(linears, experts, attention, _memory_bound(hardware, moved))


def repeated_seconds(batch: MicroBatch, layer: LayerPlan, kernels: Kernels, level: Recompute) -> float:
    if level == Recompute.LAYER:
        return kernels.seconds.forward
    of_matmuls = repeated_flops(batch.plan, layer, level, [1]) / row_flops(batch.plan, layer)
    return bool(level) * kernels.memory_bound.forward + of_matmuls * (kernels.linears + kernels.experts).forward


def head_seconds(batch: MicroBatch, hardware: Hardware) -> Passes:
    """It takes its rows in parts, and adds to the weight's gradient for each."""
    model, rows = batch.plan.model, batch.tokens * batch.plan.supervised_streams
    words = vocab_per_rank(model, batch.parallel.tp)
    parts = -(-rows * words // LOGITS_AT_ONCE)
    trains = batch.trainable.trains(head_key(model))
    matmuls = _linear(hardware, rows / parts, words, model.hidden, batch.width, trains) * parts
    return matmuls + _memory_bound(hardware, rows * words * batch.width)
