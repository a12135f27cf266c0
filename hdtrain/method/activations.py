"""The bytes that a micro-batch holds on one rank between its forward and its backward pass.

It counts what autograd saves without Transformer Engine, when experts are evenly loaded.
"""

from dataclasses import dataclass

from hdtrain.config.schema import ParallelConfig
from hdtrain.method.parameters import kv_width, layer_parameters, words_per_rank
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.method.tensors import projection_widths

FLOAT32 = 4
LOGITS_AT_ONCE = 2**28  # as the head takes them on CUDA


@dataclass(frozen=True)
class MicroBatch:
    plan: Plan
    parallel: ParallelConfig
    tokens: int
    width: int  # bytes of an activation or a weight

    def residual_bytes(self, streams: int) -> int:
        return self.tokens // self.parallel.tp * streams * self.plan.model.hidden * self.width

    def kv_bytes(self, reader: LayerPlan) -> int:
        return 2 * self.tokens * reader.key_streams * kv_width(self.plan.model, self.parallel.tp) * self.width

    def boundary_bytes(self, boundary: int) -> int:
        """What a chunk that begins with this layer receives: the residual, and K and V of later mirror layers."""
        if boundary == 0:
            return 0
        waiting = sum(map(self.kv_bytes, self.plan.in_flight(boundary)))
        return self.residual_bytes(self.plan.layers[boundary].input_streams) + waiting


def layer_inputs(batch: MicroBatch, layer: LayerPlan) -> float:
    """All that a recomputed layer keeps."""
    return batch.residual_bytes(layer.input_streams) + layer.mirrored * batch.kv_bytes(layer)


def waiting_gradients(batch: MicroBatch, layer: LayerPlan) -> float:
    """Beside a layer that is run again: the gradients of its output and of the K and V in flight."""
    return batch.residual_bytes(layer.query_streams) + sum(map(batch.kv_bytes, batch.plan.in_flight(layer.index + 1)))


def layer_activations(batch: MicroBatch, layer: LayerPlan) -> float:
    return _attention(batch, layer) + _mlp(batch, layer)


def layer_workspace(batch: MicroBatch, layer: LayerPlan) -> float:
    """What exists only while the layer runs: gradients, gathered inputs, and rows on their way to experts."""
    model, parallel = batch.plan.model, batch.parallel
    gathered = parallel.tp * batch.residual_bytes(layer.input_streams)
    queries = batch.tokens * layer.query_streams * model.heads * model.head_dim // parallel.tp * batch.width
    routed = layer.moe * model.moe.top_k * parallel.expert_tp * batch.residual_bytes(layer.query_streams)
    hidden = batch.tokens * layer.query_streams * _dense_width(batch, layer) // parallel.tp * batch.width
    experts = layer_parameters(batch.plan, layer, parallel).experts * batch.width  # a placeholder gradient
    return 2 * gathered + max(4 * queries + batch.kv_bytes(layer), 4 * routed + experts, 5 * hidden)


def rope_bytes(batch: MicroBatch, span: range) -> float:
    """A table of cos and sin for each kind of position that these layers use."""
    model, layers = batch.plan.model, batch.plan.layers[span.start : span.stop]
    kinds = {(layer.positions, streams) for layer in layers for streams in (layer.query_streams, layer.key_streams)}
    rows = sum(1 if positions == "token" else streams for positions, streams in kinds)
    return batch.tokens * rows * (model.head_dim + model.rotary_dims // 2) * batch.width


def table_workspace(batch: MicroBatch) -> float:
    """Autograd wants a gradient of the table's size, though nothing is written to it."""
    return words_per_rank(batch.plan.model, batch.parallel.tp) * batch.plan.model.hidden * batch.width


def head_activations(batch: MicroBatch) -> float:
    """The head keeps no logits, but the finished gradient of its input."""
    return (1 + batch.parallel.tp) * batch.residual_bytes(batch.plan.supervised_streams)


def head_workspace(batch: MicroBatch) -> float:
    words = words_per_rank(batch.plan.model, batch.parallel.tp)
    logits = min(LOGITS_AT_ONCE, batch.tokens * batch.plan.supervised_streams * words)
    return max(logits * (FLOAT32 + batch.width), table_workspace(batch))


def _attention(batch: MicroBatch, layer: LayerPlan) -> float:
    model, tp, widths = batch.plan.model, batch.parallel.tp, projection_widths(batch.plan.model)
    readers = batch.plan.fed_by(layer.index)
    # The norm's input, and its output once for each set of streams that is projected from it.
    projected = {layer.query_streams, *(reader.key_streams for reader in readers)}
    residuals = batch.residual_bytes(layer.input_streams + sum(projected))
    # Q as projected and as rotated, and the output before and after its gate; then the log-sum-exp.
    per_query = (3 + model.output_gate) * widths["q"] * batch.width + (1 + model.q_norm) * model.heads * FLOAT32
    # K and V as projected stay with their source, and the rotated K with its reader.
    keys = sum(map(batch.kv_bytes, readers)) + batch.kv_bytes(layer) / 2
    return residuals + batch.tokens * layer.query_streams * per_query / tp + keys


def _dense_width(batch: MicroBatch, layer: LayerPlan) -> int:
    return batch.plan.model.moe.shared_hidden if layer.moe else batch.plan.model.ffn_hidden


def _mlp(batch: MicroBatch, layer: LayerPlan) -> float:
    model, moe, width = batch.plan.model, batch.plan.model.moe, batch.width
    # The norm's input and output; gate, up, and their product.
    per_row = (2 * model.hidden + 3 * _dense_width(batch, layer)) * width
    if layer.moe:
        per_row += moe.experts * FLOAT32  # the router's scores
        # For each choice: a copy of the row, the expert's gate and up, and indices.
        per_row += moe.top_k * ((batch.parallel.expert_tp * model.hidden + 2 * moe.hidden) * width + 10 * FLOAT32)
    return batch.tokens * layer.query_streams * per_row / batch.parallel.tp
