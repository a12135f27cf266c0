"""The time that a GPU waits for messages, on assumed links. What travels while it computes is left out."""

from hdtrain.method.plan import LayerPlan
from hdtrain.partition.dispatch import copies_sent
from hdtrain.planner.activations import FLOAT32, MicroBatch, dispatch_chunks, fetched_bytes, seen_tokens
from hdtrain.planner.compute import Kernels, Passes
from hdtrain.planner.hardware import Hardware
from hdtrain.spec.recompute import Recompute


def layer_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware, kernels: Kernels) -> Passes:
    """Tensor-, context- and expert-parallel collectives of one layer."""
    seconds = _tensor_seconds(batch, layer, hardware, kernels) + _context_seconds(batch, layer, hardware)
    if not layer.moe:
        return seconds
    experts = kernels.experts.forward, kernels.experts.backward
    return seconds + Passes(*(dispatch_seconds(batch, layer, hardware, 2, beside) for beside in experts))


def repeated_seconds(
    batch: MicroBatch, layer: LayerPlan, hardware: Hardware, level: Recompute, experts: float
) -> float:
    """What a level below the whole layer sends again: the inputs of what it repeats. `experts` is a forward pass."""
    has_dense_mlp = batch.plan.parts[layer.index].feed_forward.dense_width > 0
    streams = (level >= Recompute.PROJECTIONS) * layer.input_streams
    streams += (level >= Recompute.GATE_UP and has_dense_mlp) * layer.query_streams
    seconds = _gather_seconds(batch, streams, batch.parallel.tp, hardware)
    if not layer.moe or level < Recompute.DISPATCH:
        return seconds
    return seconds + dispatch_seconds(batch, layer, hardware, 1, (level >= Recompute.GATE_UP) * experts * 2 / 3)


def _gather_seconds(batch: MicroBatch, streams: int, ranks: int, hardware: Hardware) -> float:
    return hardware.seconds((ranks - 1) * batch.residual_bytes(streams), ranks)


def _tensor_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware, kernels: Kernels) -> Passes:
    """Forward, a part gathers its input and scatters its output. Backward, it gathers the output's gradient.

    It also gathers the input again and scatters that one's gradient, but beside the matmuls of its first linear.
    """
    of_mlp = (batch.plan.parts[layer.index].feed_forward.dense_width > 0) * layer.query_streams
    inputs, outputs = (
        _gather_seconds(batch, streams + of_mlp, batch.parallel.tp, hardware)
        for streams in (layer.input_streams, layer.query_streams)
    )
    return Passes(inputs + outputs, outputs + max(0, 2 * inputs - kernels.linears.backward / 2))


def dispatch_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware, ways: int, beside: float) -> float:
    """To the experts, and with two `ways` back, while the GPU works on the chunks for `beside` seconds.

    One chunk's messages are exposed. The others' take as long as the slowest of the node, the network and that work.
    """
    etp, chunks = batch.parallel.expert_tp, dispatch_chunks(batch, layer)
    within, across = copies_sent(batch.plan.model, batch.parallel.ep, max(1, hardware.node_gpus // etp))
    gigabytes = ways * etp * batch.residual_bytes(layer.query_streams) / 1e9
    links = gigabytes * within / hardware.node_bandwidth, gigabytes * across / hardware.network_bandwidth
    # Ranks that share an expert gather their rows first, and scatter the sums last.
    shared = ways * _gather_seconds(batch, layer.query_streams, etp, hardware)
    return shared + (sum(links) + (chunks - 1) * max(0, max(links) - beside)) / chunks


def _context_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware) -> Passes:
    parallel, softmax = batch.parallel, batch.plan.parts[layer.index].mixer.softmax
    own_share = batch.tokens / seen_tokens(batch, layer) if softmax else 1 / parallel.cp
    once = hardware.seconds((1 - own_share) * fetched_bytes(batch, layer), parallel.tp * parallel.cp)
    return Passes(once, (1 + softmax) * once)  # attention's backward pass fetches the keys again


def update_seconds(parameters: int, copies: int, stride: int, width: int, hardware: Hardware) -> Passes:
    """Once a step, `copies` ranks that lie `stride` apart gather the new weights, and scatter float32 gradients.

    Their rings leave a node through the ports of all of them that are in it.
    """
    rate = hardware.node_bandwidth
    if copies * stride > hardware.node_gpus:
        rate = min(rate, max(1, hardware.node_gpus // stride) * hardware.network_bandwidth)
    return Passes(width, FLOAT32) * (parameters * (copies - 1) / copies / (1e9 * rate))


def offload_seconds(state_bytes: float, hardware: Hardware) -> float:
    """Once a step, offloaded state comes to the device and goes back."""
    return 2 * state_bytes / (1e9 * hardware.host_bandwidth)
