"""The time that a layout spends communicating, on assumed hardware. Nothing is taken to overlap."""

from dataclasses import dataclass

from hdtrain.method.plan import LayerPlan
from hdtrain.planner.activations import FLOAT32, MicroBatch, fetched_bytes, seen_tokens

GIB = 2**30


@dataclass(frozen=True)
class Hardware:
    """The defaults are round figures for H100 nodes with one 400 Gb/s port for each GPU."""

    memory_gib: float = 80.0
    node_gpus: int = 8
    tflops: float = 400.0  # sustained, on matmuls
    node_bandwidth: float = 300.0  # gigabytes a second from one GPU, within a node
    network_bandwidth: float = 40.0  # and between nodes
    peak_tflops: float = 989.0  # on the data sheet, which MFU is a share of

    def seconds(self, sent: float, reach: int) -> float:
        """To send these bytes within a group that spreads over `reach` neighbouring ranks."""
        return sent / (1e9 * (self.node_bandwidth if reach <= self.node_gpus else self.network_bandwidth))


def layer_seconds(batch: MicroBatch, layer: LayerPlan, hardware: Hardware, recompute: bool) -> float:
    """Tensor-, context- and expert-parallel collectives of one layer, forward and backward."""
    tp, ep, etp = batch.parallel.tp, batch.parallel.ep, batch.parallel.expert_tp
    mlp = batch.plan.parts[layer.index].feed_forward
    forwards, inputs = 1 + recompute, batch.residual_bytes(layer.input_streams)
    outputs = batch.residual_bytes(layer.query_streams)

    def around_linears(entering: int) -> int:
        # Forward: gather the input, scatter the output. Backward: the same for gradients, and the input again.
        return (tp - 1) * ((forwards + 2) * entering + (forwards + 1) * outputs)

    has_dense_mlp = mlp.dense_width > 0
    seconds = hardware.seconds(around_linears(inputs) + has_dense_mlp * around_linears(outputs), tp)
    seconds += _context_seconds(batch, layer, hardware, forwards)
    rows = layer.moe * 2 * (forwards + 1) * outputs  # to the experts and back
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
