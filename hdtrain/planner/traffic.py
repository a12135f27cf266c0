"""The time that a layout spends communicating, on assumed hardware. Nothing is taken to overlap."""

from hdtrain.method.plan import LayerPlan
from hdtrain.planner.activations import FLOAT32, MicroBatch, fetched_bytes, seen_tokens
from hdtrain.planner.hardware import Hardware
from hdtrain.spec.recompute import Recompute


def layer_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware, recompute: Recompute) -> float:
    """Tensor-, context- and expert-parallel collectives of one layer, forward and backward."""
    tp, ep, etp = batch.parallel.tp, batch.parallel.ep, batch.parallel.expert_tp
    mlp = batch.plan.parts[layer.index].feed_forward
    forwards, inputs = 1 + (recompute == Recompute.LAYER), batch.residual_bytes(layer.input_streams)
    outputs = batch.residual_bytes(layer.query_streams)

    def around_linears(entering: int, gathered_again: Recompute) -> int:
        # Forward: gather the input, scatter the output. Backward: the same for gradients, and the input again.
        return (tp - 1) * ((3 + (recompute >= gathered_again)) * entering + (forwards + 1) * outputs)

    has_dense_mlp = mlp.dense_width > 0
    sent = around_linears(inputs, Recompute.PROJECTIONS) + has_dense_mlp * around_linears(outputs, Recompute.GATE_UP)
    seconds = hardware.seconds(sent, tp)
    seconds += _context_seconds(batch, layer, hardware, forwards)
    rows = layer.moe * (3 + forwards + (recompute >= Recompute.DISPATCH)) * outputs  # to the experts and back
    routed = mlp.top_k * etp * rows  # ranks that share an expert gather their rows before they copy them
    return seconds + hardware.seconds(routed * (ep - 1) / ep, ep * etp) + hardware.seconds(rows * (etp - 1), etp)


def _context_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware, forwards: int) -> float:
    parallel, passes = batch.parallel, forwards + 1
    own_share = 1 / parallel.cp
    if batch.plan.parts[layer.index].mixer.softmax:
        passes += 1  # the backward pass fetches the keys again
        own_share = batch.tokens / seen_tokens(batch, layer)
    return hardware.seconds(passes * (1 - own_share) * fetched_bytes(batch, layer), parallel.tp * parallel.cp)


def update_seconds(parameters: int, copies: int, reach: int, width: int, hardware: Hardware) -> float:
    """Once a step, `copies` data-parallel ranks scatter their float32 gradients and gather the new weights."""
    return hardware.seconds(parameters * (FLOAT32 + width) * (copies - 1) / copies, reach)


def offload_seconds(state_bytes: float, hardware: Hardware) -> float:
    """Once a step, offloaded state comes to the device and goes back."""
    return 2 * state_bytes / (1e9 * hardware.host_bandwidth)
