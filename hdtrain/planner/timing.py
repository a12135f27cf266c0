"""The time of a layout's step. A pass through a layer takes as long as the GPU does, or as the host that feeds it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.partition.flops import TRAINING_PASSES
from hdtrain.partition.ranks import data_parallel_size
from hdtrain.partition.reference import ReferencePlan
from hdtrain.partition.timeline import step_length
from hdtrain.planner import compute, traffic
from hdtrain.planner.activations import MicroBatch, dispatch_chunks
from hdtrain.planner.compute import Passes
from hdtrain.planner.hardware import Hardware
from hdtrain.planner.memory import Footprint
from hdtrain.spec.part import FLOAT32
from hdtrain.spec.recompute import Recompute

# Of a layer, forward and backward, as counted on the tests' null GPU.
LAUNCHES, TENSOR_PARALLEL_LAUNCHES = 47, 6
EXPERT_LAUNCHES, DISPATCH_LAUNCHES, CHUNK_LAUNCHES = 98, 75, 26
REFILL_LAUNCHES = 10  # for which a GPU idles after the host has waited for it
UPDATE_BYTES = 10 * FLOAT32  # of a parameter: its gradient's norm, then its master weight and moments in and out


@dataclass(frozen=True)
class StepTime:
    """Seconds of the mean pipeline rank, by their cause."""

    kernels: float
    recomputation: float
    messages: float  # that no kernel hides
    host: float  # in which the GPU waits for launches
    bubble: float
    update: float  # with its messages, and offloading

    @property
    def total(self) -> float:
        return sum(vars(self).values())


class _Layer(NamedTuple):
    kernels: Passes
    messages: Passes
    host: Passes
    repeated: list[float]  # at each level of recomputation

    @property
    def seconds(self) -> Passes:
        return self.kernels + self.messages + self.host


def launches(batch: MicroBatch, layer: LayerPlan) -> int:
    count = LAUNCHES + (batch.parallel.tp > 1) * TENSOR_PARALLEL_LAUNCHES + layer.moe * EXPERT_LAUNCHES
    if layer.moe and batch.parallel.ep > 1:
        count += DISPATCH_LAUNCHES + CHUNK_LAUNCHES * (dispatch_chunks(batch, layer) - 1)
    return count


@cache
def _busy_share(costs: tuple[int, ...], pp: int, count: int) -> float:
    return TRAINING_PASSES * count * sum(costs) / (pp * step_length(costs, pp, count))


class TimeModel:
    """Times one stage's layouts. Many share their layers' times, so it remembers those."""

    def __init__(self, plan: Plan, hardware: Hardware, lengths: list[int], reference: ReferencePlan | None) -> None:
        self.plan, self.hardware, self.lengths, self.reference = plan, hardware, lengths, reference
        self._layers: dict[tuple[int, ...], list[_Layer]] = {}

    def host_share(self, batch: MicroBatch) -> float:
        """The time to launch a micro-batch's kernels, over the time that they run."""
        launched = sum(launches(batch, layer) for layer in self.plan.layers)
        return 1e-6 * self.hardware.launch_microseconds * launched / self._kernel_seconds(batch)

    def step(
        self,
        batch: MicroBatch,
        gpus: int,
        spans: list[range],
        count: int,
        footprints: list[Footprint],
        levels: Sequence[Recompute],
    ) -> StepTime:
        """Of `count` micro-batches. `levels` has each layer's recomputation."""
        parallel, layers = batch.parallel, self._layers_of(batch)
        pp, reference = parallel.pp, self._reference_seconds(batch)
        again = [layer.repeated[level] for level, layer in zip(levels, layers, strict=True)]
        passes = [sum((layers[index].seconds for index in span), Passes()) for span in spans]
        # Only an interleaved schedule sends beside its kernels.
        sends = [
            (parallel.vpp == 1) * self.hardware.seconds(2 * batch.boundary_bytes(span.start), gpus) for span in spans
        ]
        costs = [
            own.total + sum(again[span.start : span.stop]) + sent + reference / len(spans)
            for span, own, sent in zip(spans, passes, sends, strict=True)
        ]
        # Rounded, so that like layouts share a simulation.
        busy = _busy_share(tuple(max(1, round(200 * cost / max(costs))) for cost in costs), pp, count)
        each = count / pp
        return StepTime(
            kernels=each * self._kernel_seconds(batch),
            recomputation=each * sum(again),
            messages=each * (sum(layer.messages.total for layer in layers) + sum(sends)),
            host=each * sum(layer.host.total for layer in layers),
            bubble=each * sum(costs) * (1 / busy - 1),
            update=max(
                self._update_seconds(batch, gpus, footprint, sum(passes[rank::pp], Passes()))
                for rank, footprint in enumerate(footprints)
            ),
        )

    def _update_seconds(self, batch: MicroBatch, gpus: int, footprint: Footprint, one_batch: Passes) -> float:
        """Weights travel beside the first micro-batch's forward pass, and gradients beside the last backward pass."""
        parallel, hardware, trained = batch.parallel, self.hardware, footprint.trained
        copies, expert_ranks = data_parallel_size(parallel, gpus) * parallel.cp, parallel.expert_tp * parallel.ep
        expert_copies = gpus // (expert_ranks * parallel.pp)
        sent = traffic.update_seconds(trained.dense, copies, parallel.tp, batch.width, hardware)
        sent += traffic.update_seconds(trained.experts, expert_copies, expert_ranks, batch.width, hardware)
        beside = one_batch * (parallel.overlap != "off")
        exposed = max(0, sent.forward - beside.forward) + max(0, sent.backward - beside.backward)
        owned = trained.dense / copies + trained.experts / expert_copies
        stepping = hardware.memory_seconds(UPDATE_BYTES * owned + FLOAT32 * trained.total)
        return exposed + stepping + traffic.offload_seconds(footprint.offloaded, hardware)

    def _kernel_seconds(self, batch: MicroBatch) -> float:
        return sum(layer.kernels.total for layer in self._layers_of(batch)) + self._reference_seconds(batch)

    def _reference_seconds(self, batch: MicroBatch) -> float:
        if not self.reference:
            return 0
        plan, parallel = self.reference.plan, self.reference.layout(batch.parallel)
        own = replace(batch, plan=plan, parallel=parallel, given_trainable=None)
        return sum(layer.seconds.forward for layer in self._layers_of(own))

    def _layers_of(self, batch: MicroBatch) -> list[_Layer]:
        """The last one carries the head."""
        parallel = batch.parallel
        key = batch.plan is self.plan, parallel.tp, parallel.cp, parallel.ep, parallel.expert_tp, batch.tokens
        if key not in self._layers:
            *layers, last = batch.plan.of_each_layer(partial(self._layer, batch))
            head = compute.head_seconds(batch, self.hardware)
            self._layers[key] = [*layers, last._replace(kernels=last.kernels + head)]
        return self._layers[key]

    def _layer(self, batch: MicroBatch, layer: LayerPlan) -> _Layer:
        hardware = self.hardware
        kernels = compute.layer_kernels(batch, layer, self.lengths, hardware)
        messages = traffic.layer_seconds(batch, layer, hardware, kernels)
        launch, device = 1e-6 * hardware.launch_microseconds, kernels.seconds + messages
        issuing = launch * launches(batch, layer) / 2  # each pass
        # The host waits for the sizes of dispatch's messages.
        refill = (layer.moe and batch.parallel.ep > 1) * REFILL_LAUNCHES * launch
        host = Passes(max(refill, issuing - device.forward), max(0, issuing - device.backward))

        def repeated(level: Recompute) -> float:
            again = compute.repeated_seconds(batch, layer, kernels, level)
            if level == Recompute.LAYER:
                again += messages.forward + refill
            else:
                again += traffic.repeated_seconds(batch, layer, hardware, level, kernels.experts.forward)
            # Each level launches a like share of the forward pass again.
            issued = issuing * (1 + level / Recompute.LAYER)
            return max(device.backward + again, issued) - max(device.backward, issuing)

        return _Layer(kernels.seconds, messages, host, list(map(repeated, Recompute)))
