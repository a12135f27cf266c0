"""The bytes that a micro-batch holds on one rank between its forward and its backward pass.

It counts what autograd saves when experts are evenly loaded, and what Transformer Engine may save beyond that.
"""

import math
from dataclasses import dataclass

from hdtrain.config.schema import ParallelConfig
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.partition.dispatch import chance_of_need, chunk_count
from hdtrain.partition.parameters import layer_parameters, vocab_per_rank
from hdtrain.spec.part import FLOAT32, Side
from hdtrain.spec.recompute import Recompute
from hdtrain.spec.trainable import Trainable

INDEX = 8  # bytes
LOGITS_AT_ONCE = 2**28  # as the head takes them on CUDA
LIBRARY_BYTES = 2**28  # the workspaces of cuBLAS and Transformer Engine, and the allocator's rounding


@dataclass(frozen=True)
class MicroBatch:
    plan: Plan
    parallel: ParallelConfig
    tokens: int  # on one context-parallel rank
    width: int  # bytes of an activation or a weight
    sequences: int = 1
    transformer_engine: bool = False  # whether it may be used
    fp8: bool = False
    given_trainable: Trainable | None = None

    @property
    def trainable(self) -> Trainable:
        return self.given_trainable or Trainable(self.plan.model)

    def residual_bytes(self, streams: int) -> int:
        return self.tokens // self.parallel.tp * streams * self.plan.model.hidden * self.width

    def kv_bytes(self, reader: LayerPlan) -> int:
        shapes = self.plan.parts[reader.index].mixer.kv_shapes(self.tokens, reader.key_streams, self.parallel.tp)
        return sum(map(math.prod, shapes)) * self.width

    def boundary_bytes(self, boundary: int) -> int:
        """What a chunk that begins with this layer receives: the residual, and K and V of later mirror layers."""
        if boundary == 0:
            return 0
        waiting = sum(map(self.kv_bytes, self.plan.in_flight(boundary)))
        return self.residual_bytes(self.plan.layers[boundary].input_streams) + waiting


def seen_tokens(batch: MicroBatch, layer: LayerPlan) -> int:
    """By a context-parallel rank, if one document fills each sequence. Its two chunks see 2·cp + 1 together."""
    unwindowed = batch.tokens * (2 * batch.parallel.cp + 1) // 2
    return min(unwindowed, batch.tokens + 2 * batch.sequences * (layer.window or unwindowed))


def fetched_bytes(batch: MicroBatch, layer: LayerPlan) -> float:
    """What such a rank gets in one pass through the mixer, from the others and from itself."""
    mixer, cp = batch.plan.parts[layer.index].mixer, batch.parallel.cp
    tokens = seen_tokens(batch, layer) if mixer.softmax else batch.tokens
    streams = 1 if layer.shared_kv else layer.key_streams if layer.cross_stream else layer.query_streams
    return (cp > 1) * tokens * streams * mixer.exchanged_bytes(batch.parallel.tp, batch.width)


def dispatch_chunks(batch: MicroBatch, layer: LayerPlan) -> int:
    rows = batch.tokens * layer.query_streams // batch.parallel.tp * batch.parallel.expert_tp
    return chunk_count(rows, batch.plan.model, batch.parallel.ep, batch.fp8)


def waiting_gradients(batch: MicroBatch, layer: LayerPlan) -> float:
    """Beside a layer that is run again: the gradients of its output and of the K and V in flight."""
    return batch.residual_bytes(layer.query_streams) + sum(map(batch.kv_bytes, batch.plan.in_flight(layer.index + 1)))


def layer_activations(batch: MicroBatch, layer: LayerPlan) -> float:
    fp8_weights = batch.fp8 * layer_parameters(batch.plan, layer, batch.parallel).total
    return _mixer(batch, layer) + _feed_forward(batch, layer) + _expert_activations(batch, layer) + fp8_weights


def freed_activations(batch: MicroBatch, layer: LayerPlan) -> list[float]:
    """At each level of recomputation, what of `layer_activations` the layer holds only while it runs."""
    inputs = batch.residual_bytes(layer.input_streams) + layer.mirrored * batch.kv_bytes(layer)
    levels = list(Recompute)[Recompute.ELEMENTWISE : Recompute.LAYER]
    # In FP8, a linear keeps a copy of its input.
    between = (_freed_outputs(batch, layer, at) + (not batch.fp8) * _freed_inputs(batch, layer, at) for at in levels)
    return [0, *between, layer_activations(batch, layer) - inputs]


def layer_workspace(batch: MicroBatch, layer: LayerPlan) -> float:
    """What exists only while the layer runs: gradients, gathered inputs, and rows on their way to experts."""
    parts, parallel, sizes = batch.plan.parts[layer.index], batch.parallel, (batch.parallel.tp, batch.width)
    queries, keys = batch.tokens * layer.query_streams, batch.tokens * _kernel_key_streams(layer)
    gathered = parallel.tp * batch.residual_bytes(layer.input_streams)
    mixer = queries * parts.mixer.workspace_bytes("query", *sizes) + keys * parts.mixer.workspace_bytes("key", *sizes)
    mixer -= _copied_values(batch, layer)  # in those fitted factors, and among the activations too
    # Fetched keys and their gradients; a staircase fetches one stream at a time. The MLP holds nothing meanwhile.
    at_once = layer.query_streams / layer.key_streams if layer.cross_stream and not layer.shared_kv else 1
    copies = 2 * (FLOAT32 / batch.width if parts.mixer.softmax else 1)  # flash-attn 2 sums its gradients in float32
    mixer += max(0, copies * at_once * fetched_bytes(batch, layer) - _feed_forward(batch, layer))
    routed: float = parts.feed_forward.top_k * parallel.expert_tp * batch.residual_bytes(layer.query_streams)
    if routed:  # the messages of all chunks on both sides, and one chunk before and after the experts
        routed *= 2 + 2 / dispatch_chunks(batch, layer)
    trained = layer_parameters(batch.plan, layer, parallel, batch.trainable.trained)
    experts = trained.experts * batch.width  # a placeholder gradient
    dense = queries * parts.feed_forward.workspace_bytes("query", *sizes)
    return 2 * gathered + max(mixer, routed + experts, dense)


def rope_bytes(batch: MicroBatch, span: range) -> float:
    """A table of cos and sin for each kind of position that these layers use."""
    model, layers = batch.plan.model, batch.plan.layers[span.start : span.stop]
    kinds = {
        (repr(rope), layer.positions, streams)
        for layer in layers
        if (rope := model.rope_of(layer.index))
        for streams in (layer.query_streams, layer.key_streams)
    }
    rows = sum(1 if positions == "token" else streams for _, positions, streams in kinds)
    size = max(model.head_dim + model.rotary_dims // 2, 1.5 * (model.global_attention.head_dim or 0))
    return batch.tokens * rows * size * batch.width


def table_workspace(batch: MicroBatch) -> float:
    """Autograd wants a gradient of the embedding table's size, though nothing is written to it."""
    return vocab_per_rank(batch.plan.model, batch.parallel.tp) * batch.plan.model.hidden * batch.width


def head_activations(batch: MicroBatch) -> float:
    """The head keeps no logits, but the finished gradient of its input."""
    return (1 + batch.parallel.tp) * batch.residual_bytes(batch.plan.supervised_streams)


def head_workspace(batch: MicroBatch) -> float:
    words = vocab_per_rank(batch.plan.model, batch.parallel.tp)
    logits = min(LOGITS_AT_ONCE, batch.tokens * batch.plan.supervised_streams * words)
    return max(logits * (FLOAT32 + batch.width), table_workspace(batch))


def _expert_activations(batch: MicroBatch, layer: LayerPlan) -> float:
    """Transformer Engine's experts keep their activation's output, as ours do under LoRA alone."""
    moe, parallel = batch.plan.model.moe, batch.parallel
    rows = batch.tokens // parallel.tp * layer.query_streams
    is_kept = batch.transformer_engine or batch.trainable.lora.rank > 0
    return (is_kept and layer.moe) * rows * moe.top_k * moe.hidden * batch.width


def _mixer(batch: MicroBatch, layer: LayerPlan) -> float:
    parts, streams = batch.plan.parts[layer.index], _streams(batch, layer)
    projected = _projected_streams(batch, layer)
    residuals = parts.pre_norm * layer.input_streams + projected + parts.post_norm * layer.query_streams
    saved = (count * parts.mixer.saved_bytes(side, batch.parallel.tp, batch.width) for side, count in streams.items())
    return batch.residual_bytes(residuals) + batch.tokens * sum(saved) + _copied_values(batch, layer)


def _streams(batch: MicroBatch, layer: LayerPlan) -> dict[Side, int]:
    sources = sum(reader.key_streams for reader in batch.plan.fed_by(layer.index))
    return {"query": layer.query_streams, "key": _kernel_key_streams(layer), "source": sources}


def _projected_streams(batch: MicroBatch, layer: LayerPlan) -> int:
    """The mixer keeps its input once for each set of streams that is projected from it."""
    return sum(each.number for each in {layer.queries, *(reader.keys for reader in batch.plan.fed_by(layer.index))})


def _kernel_key_streams(layer: LayerPlan) -> int:
    """Where one stream has all K and V, the kernel gets a copy for each stream of Q."""
    return max(layer.key_streams, layer.query_streams)


def _copied_values(batch: MicroBatch, layer: LayerPlan) -> float:
    """V is a slice of a joint projection, so folding its streams into heads copies it."""
    folds = batch.plan.parts[layer.index].mixer.softmax and not layer.cross_stream and layer.query_streams > 1
    return batch.kv_bytes(layer) / 2 * layer.query_streams / layer.key_streams if folds else 0


def _feed_forward(batch: MicroBatch, layer: LayerPlan) -> float:
    parts, tp = batch.plan.parts[layer.index], batch.parallel.tp
    residuals = batch.residual_bytes((1 + parts.pre_norm + parts.post_norm) * layer.query_streams)
    dense = parts.feed_forward.saved_bytes("query", tp, batch.width)
    routed = parts.feed_forward.routed_bytes(batch.parallel.expert_tp, batch.width)
    if layer.moe and (ep := batch.parallel.ep) > 1:  # two indices for each choice of each row that arrives
        arriving = batch.parallel.expert_tp * ep * chance_of_need(batch.plan.model, ep)
        routed += arriving * parts.feed_forward.top_k * 2 * INDEX
    return residuals + batch.tokens * layer.query_streams * (dense + routed / tp)


def _freed_inputs(batch: MicroBatch, layer: LayerPlan, level: Recompute) -> float:
    """Of linears."""
    parts, rows = batch.plan.parts[layer.index], batch.tokens * layer.query_streams / batch.parallel.tp
    freed = parts.pre_norm * batch.residual_bytes(_projected_streams(batch, layer) + layer.query_streams)
    copies = (level >= Recompute.DISPATCH) * parts.feed_forward.top_k * batch.parallel.expert_tp
    values = parts.mixer.last_input + parts.feed_forward.last_input + copies * batch.plan.model.hidden
    return freed + rows * values * batch.width + _expert_activations(batch, layer)


def _freed_outputs(batch: MicroBatch, layer: LayerPlan, level: Recompute) -> float:
    """Of linears, and what else a part makes of those."""
    parts, sizes = batch.plan.parts[layer.index], (batch.parallel.tp, batch.width)
    of_row = {side: parts.mixer.freed_bytes(level, side, *sizes) for side in _streams(batch, layer)}
    of_row["query"] += parts.feed_forward.freed_bytes(level, "query", *sizes)
    freed = batch.tokens * sum(count * of_row[side] for side, count in _streams(batch, layer).items())
    # What passes from a source to its mirror layer stays: K with the one, and V with the other.
    if parts.mixer.name == "attention":
        readers = batch.plan.fed_by(layer.index) if level >= Recompute.PROJECTIONS else []
        passed = [each for each in (layer, *readers) if each.mirrored]
        freed += _copied_values(batch, layer) - sum(map(batch.kv_bytes, passed)) / 2
    return freed
