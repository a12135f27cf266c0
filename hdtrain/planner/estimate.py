"""What a layout would take: memory, work and traffic for each pipeline rank, and the time of a step."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from hdtrain.config.schema import Config
from hdtrain.method.plan import make_plan
from hdtrain.partition.flops import TRAINING_PASSES, spared_flops
from hdtrain.partition.parameters import Held, Select, end_parameters, layer_parameters, muon_workspace, vocab_per_rank
from hdtrain.partition.pipeline import capped_counts, layer_costs, split_layers
from hdtrain.partition.ranks import (
    clashes,
    data_parallel_size,
    larger_micro_batches,
    micro_batch_size,
    workable_layouts,
)
from hdtrain.partition.reference import ReferencePlan
from hdtrain.partition.timeline import most_held, rank_loads, step_length
from hdtrain.planner import activations, traffic
from hdtrain.planner.activations import FLOAT32, MicroBatch
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.planner.reference import kept_bytes, weight_bytes, workspace_bytes
from hdtrain.spec.trainable import Trainable

USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL, fragmentation and unevenly loaded experts
INTERLEAVINGS = (1, 2, 4)
HOST_SECONDS = 0.008  # to launch one layer's forward and backward kernels, however many rows; twice with experts
GROWN_MEMORY = 2 / 3  # the share of a GPU up to which the default micro-batch may grow
PROCESS_BYTES = 4 * GIB  # of the host's memory for a rank's libraries and data


@dataclass(frozen=True)
class Memory:
    """Bytes on one GPU at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class RankEstimate:
    spans: list[range]
    parameters: int  # on one GPU
    work_share: float
    memory: Memory
    sent_forward: int  # bytes from one GPU for one micro-batch
    sent_backward: int


@dataclass(frozen=True)
class Estimate:
    config: Config
    gpus: int
    micro_batch: int
    micro_batches: int  # in a step, for each data-parallel rank
    ranks: list[RankEstimate]
    busy: float  # the share of a step that the mean pipeline rank does not wait
    seconds: float
    fits: bool
    host_memory: int  # of the fullest node, during a save
    offload_seconds: float  # of `seconds`

    @property
    def peak_memory(self) -> int:
        return max(rank.memory.total for rank in self.ranks)


@dataclass(frozen=True)
class _Layer:
    held: Held
    trained: Held
    received: int  # by a chunk that begins here
    kept: float  # until the backward pass
    workspace: float
    seconds: float  # of communication


class _State(NamedTuple):
    """Bytes of one rank's master weights and optimizer state."""

    on_device: int
    offloaded: int
    on_host: int  # with all else that the rank has there during a save


class Estimator:
    """Estimates layouts of one stage. Many layouts share a split or their layers' sizes, so it remembers both."""

    def __init__(
        self, config: Config, hardware: Hardware, lengths: list[int], reference: ReferencePlan | None = None
    ) -> None:
        """`lengths` are the documents of one sequence."""
        self.config, self.hardware, self.reference = config, hardware, reference
        self._reference_flops = reference.flops(lengths) if reference else 0
        self.plan = make_plan(config.model, config.hd, config.stage.streams)
        self.trainable = Trainable.of(config)
        self._spared_flops = spared_flops(self.plan, self.trainable, sum(lengths))
        self._usable = USABLE_MEMORY * hardware.memory_gib * GIB
        self.width = FLOAT32 if config.train.precision == "fp32" else 2
        self._on_cuda = self.width < FLOAT32  # which takes no fp32
        self._costs = layer_costs(self.plan, lengths)
        self._host_seconds = HOST_SECONDS * sum(1 + layer.moe for layer in self.plan.layers)
        self._capped = cache(partial(capped_counts, self._costs))
        self._in_flight = cache(self.plan.in_flight)
        self._splits: dict[tuple[int, int, str], list[range]] = {}
        self._busy: dict[tuple[tuple[int, ...], int, int], float] = {}
        self._layers: dict[tuple[int, ...], list[_Layer]] = {}

    def fitting(self, gpus: int) -> list[Estimate]:
        """The layouts that fit, fastest first."""
        return sorted((estimate for estimate in self.candidates(gpus) if estimate.fits), key=lambda e: e.seconds)

    def candidates(self, gpus: int) -> Iterator[Estimate]:
        """For each layout that works, the fastest way to make it fit, or else the smallest."""
        for parallel in workable_layouts(self.config, gpus, INTERLEAVINGS):
            if self.reference and any(clashes(self.reference.config(replace(self.config, parallel=parallel)), gpus)):
                continue
            ways = []
            for recompute in (False, True):
                config = replace(self.config, parallel=parallel, train=replace(self.config.train, recompute=recompute))
                balanced = self.estimate(config, gpus)
                ways.append(self._relieved(balanced))
                if balanced.fits:
                    break
            yield min(ways, key=lambda way: (not way.fits, way.seconds if way.fits else way.peak_memory))

    def _relieved(self, balanced: Estimate) -> Estimate:
        """Where the rank with the most layers runs out of memory, the least uneven split that fits."""
        config, layers = balanced.config, len(self.plan.layers)
        fullest = max(balanced.ranks, key=lambda rank: rank.parameters)
        if config.parallel.vpp > 1 or fullest.memory.total <= self._usable:
            return balanced

        def capped(most_layers: int) -> Estimate:
            split = self._capped(config.parallel.pp, most_layers)
            return self.estimate(replace(config, parallel=replace(config.parallel, split=split)), balanced.gpus)

        caps = range(-(-layers // config.parallel.pp), len(fullest.spans[0]))
        if not caps or not capped(caps[0]).fits:
            return balanced
        first_too_large = bisect_left(caps, True, lo=1, key=lambda cap: not capped(cap).fits)
        return capped(caps[first_too_large - 1])

    def estimate(self, config: Config, gpus: int) -> Estimate:
        """`config` is this stage's, with any layout that works on `gpus`.

        On GPUs the default micro-batch grows, as memory allows, until the host needs half of the device's time.
        """
        estimate = self._with_micro_batch(config, gpus, micro_batch_size(config, gpus))
        for size in larger_micro_batches(config, gpus) if self._on_cuda else ():
            if self._compute_seconds(config, estimate.micro_batch) >= 2 * self._host_seconds:
                break
            larger = self._with_micro_batch(config, gpus, size)
            if larger.peak_memory > GROWN_MEMORY * self.hardware.memory_gib * GIB:
                break
            estimate = larger
        return estimate

    def _compute_seconds(self, config: Config, sequences: int) -> float:
        own = (TRAINING_PASSES + config.train.recompute) * sum(self._costs) - self._spared_flops
        flops = sequences * (own + self._reference_flops)
        return flops / (config.parallel.tp * config.parallel.cp * self.hardware.tflops * 1e12)

    def _with_micro_batch(self, config: Config, gpus: int, size: int) -> Estimate:
        parallel, hardware, recompute = config.parallel, self.hardware, config.train.recompute
        pp, dp = parallel.pp, data_parallel_size(parallel, gpus)
        expert_dp, count = gpus // (parallel.expert_tp * parallel.ep * pp), config.train.global_batch // (dp * size)
        batch = self._micro_batch(config, size)
        spans, layers = self._split(config), self._layers_of(batch, recompute)
        costs = [sum(self._costs[span.start : span.stop]) for span in spans]
        received = [layers[span.start].received for span in spans] + [0]
        kept = [self._kept(batch, span, layers) for span in spans]
        reference_weights = weight_bytes(self.reference, batch, config.data.seq_len) if self.reference else [0] * pp

        ranks, updates, on_hosts, transfers, copies = [], [], [], [], dp * parallel.cp
        for rank, load in enumerate(rank_loads(costs, pp)):
            own = [layers[index] for span in spans[rank::pp] for index in span]
            held = sum((layer.held for layer in own), self._ends(spans[rank::pp], parallel.tp, dict))
            in_layers = sum((layer.trained for layer in own), Held())
            trained = in_layers + self._ends(spans[rank::pp], parallel.tp, self.trainable.trained)
            workspace = max(
                *(layer.workspace for layer in own),
                (rank == 0) * activations.table_workspace(batch),
                (rank == pp - 1) * activations.head_workspace(batch),
            )
            held_activations = most_held(kept, rank, pp, count)
            # What runs while no activations are held counts only where it needs more than those.
            workspace = max(workspace, self._workspace_between_passes(batch) - held_activations)
            if self.reference and rank == pp - 1:
                held_activations += kept_bytes(self.reference, batch, count)
            owned = (each.dense / copies + each.experts / expert_dp for each in (trained, in_layers))
            state = self._optimizer_bytes(batch, *owned)
            # Where TE is installed, Megatron's linears too keep a placeholder gradient of each shape for good.
            libraries = activations.LIBRARY_BYTES + max(layer.trained.dense for layer in own) * self.width
            memory = Memory(
                weights=held.total * self.width + reference_weights[rank],
                gradients=trained.total * FLOAT32,
                optimizer=state.on_device,
                activations=round(held_activations),
                workspace=round(workspace + max(received[rank + 1 :: pp]) + self._on_cuda * libraries),
            )
            sent = sum(received[rank + 1 :: pp]), sum(received[rank::pp])
            ranks.append(RankEstimate(spans[rank::pp], held.total, load / sum(costs), memory, *sent))
            on_hosts.append(state.on_host)
            transfers.append(traffic.offload_seconds(state.offloaded, hardware))
            updates.append(
                traffic.update_seconds(trained.dense, copies, gpus // pp, self.width, hardware)
                + traffic.update_seconds(trained.experts, expert_dp, gpus // pp, self.width, hardware)
                + transfers[-1]
            )

        computing = self._compute_seconds(config, size)
        sending = sum(layer.seconds for layer in layers) + hardware.seconds(2 * sum(received), gpus)
        busy = self._busy_share(costs, pp, count)
        seconds = count * (computing + sending) / (pp * busy) + max(updates)
        on_node = min(gpus, hardware.node_gpus)
        of_gpus = [each for each in on_hosts for _ in range(gpus // pp)]
        host_memory = max(sum(of_gpus[first : first + on_node]) for first in range(0, gpus, on_node))
        fits = all(rank.memory.total <= self._usable for rank in ranks)
        fits &= host_memory <= (hardware.host_memory_gib or math.inf) * GIB
        return Estimate(config, gpus, size, count, ranks, busy, seconds, fits, host_memory, max(transfers))

    def _ends(self, spans: list[range], tp: int, select: Select) -> Held:
        return sum((end_parameters(self.plan, span, tp, select) for span in spans), Held())

    def _optimizer_bytes(self, batch: MicroBatch, owned: float, in_layers: float) -> _State:
        """Of a rank that updates `owned` parameters. Under Muon, those `in_layers` have one moment and not two."""
        optim = self.config.optim
        if optim.offload:  # a save copies one slice at a time, twice; Muon's gradients take the place of a moment
            largest = vocab_per_rank(self.plan.model, batch.parallel.tp) * self.plan.model.hidden
            offloaded = round(3 * FLOAT32 * owned)
            return _State(0, offloaded, PROCESS_BYTES + offloaded + round(2 * FLOAT32 * min(largest, owned)))
        has_master = self.width < FLOAT32
        state = round(FLOAT32 * ((2 + has_master) * owned - (optim.name == "muon") * in_layers))
        return _State(state, 0, PROCESS_BYTES + state + round(self.width * owned))

    def _workspace_between_passes(self, batch: MicroBatch) -> float:
        muon = muon_workspace(self.plan) if self.config.optim.name == "muon" else 0
        return max(muon, workspace_bytes(self.reference, batch) if self.reference else 0)

    def _micro_batch(self, config: Config, sequences: int) -> MicroBatch:
        """Under `auto` it allows for Transformer Engine: the planner cannot know what the cluster has."""
        parallel, train = config.parallel, config.train
        tokens = sequences * parallel.tokens_per_rank(config.data.seq_len)
        may_use_te = self._on_cuda and train.transformer_engine != "off"
        fp8 = train.precision == "fp8"
        return MicroBatch(self.plan, parallel, tokens, self.width, sequences, may_use_te, fp8, self.trainable)

    def _kept(self, batch: MicroBatch, span: range, layers: list[_Layer]) -> float:
        """What one pass through a chunk holds. K and V that only pass through stay too: all arrives as one tensor."""
        passing = [reader for reader in self._in_flight(span.start) if reader.index >= span.stop]
        head = activations.head_activations(batch) if span.stop == len(layers) else 0
        own = sum(layers[index].kept for index in span) + activations.rope_bytes(batch, span)
        # An interleaved schedule keeps what it has sent, unless Megatron is 0.19 or later.
        sent = layers[span.stop].received if batch.parallel.vpp > 1 and span.stop < len(layers) else 0
        return own + sum(map(batch.kv_bytes, passing)) + head + sent

    def _split(self, config: Config) -> list[range]:
        key = config.parallel.pp, config.parallel.vpp, str(config.parallel.split)
        if key not in self._splits:
            self._splits[key] = split_layers(self.plan, config.parallel, config.data.seq_len)
        return self._splits[key]

    def _busy_share(self, costs: list[int], pp: int, count: int) -> float:
        key = tuple(costs), pp, count
        if key not in self._busy:
            self._busy[key] = TRAINING_PASSES * count * sum(costs) / (pp * step_length(costs, pp, count))
        return self._busy[key]

    def _layers_of(self, batch: MicroBatch, recompute: bool) -> list[_Layer]:
        parallel = batch.parallel
        key = parallel.tp, parallel.cp, parallel.ep, parallel.expert_tp, batch.tokens, recompute
        if key not in self._layers:
            self._layers[key] = []
            for layer in self.plan.layers:
                kept = activations.layer_activations(batch, layer)
                workspace = activations.layer_workspace(batch, layer)
                if recompute:
                    workspace += kept + activations.waiting_gradients(batch, layer)
                    kept = activations.layer_inputs(batch, layer)
                held = layer_parameters(self.plan, layer, parallel, self.trainable.with_adapters)
                trained = layer_parameters(self.plan, layer, parallel, self.trainable.trained)
                seconds = traffic.layer_seconds(batch, layer, self.hardware, recompute)
                received = batch.boundary_bytes(layer.index)
                self._layers[key].append(_Layer(held, trained, received, kept, workspace, seconds))
        return self._layers[key]
