"""What a layout would take: memory, work and traffic for each pipeline rank, and the time of a step."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from hdtrain.config.schema import Config
from hdtrain.method.plan import make_plan
from hdtrain.partition.flops import TRAINING_PASSES, repeated_flops, spared_flops
from hdtrain.partition.pipeline import capped_counts, layer_costs, split_layers
from hdtrain.partition.ranks import (
    clashes,
    data_parallel_size,
    larger_micro_batches,
    micro_batch_size,
    workable_layouts,
)
from hdtrain.partition.reference import ReferencePlan
from hdtrain.partition.timeline import rank_loads, step_length
from hdtrain.planner import traffic
from hdtrain.planner.activations import FLOAT32, MicroBatch
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.planner.memory import Memory, MemoryModel
from hdtrain.spec.recompute import Recomputation, Recompute
from hdtrain.spec.trainable import Trainable

USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL, fragmentation and unevenly loaded experts
INTERLEAVINGS = (1, 2, 4)
HOST_SECONDS = 0.008  # to launch one layer's forward and backward kernels, however many rows; twice with experts
GROWN_MEMORY = 2 / 3  # the share of a GPU up to which the default micro-batch may grow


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
    recomputation: Recomputation
    repeated: float  # the FLOPs of that, over those of training without it

    @property
    def peak_memory(self) -> int:
        return max(rank.memory.total for rank in self.ranks)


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
        self._flops = TRAINING_PASSES * sum(self._costs) - self._spared_flops
        self._repeated = cache(lambda index, level: repeated_flops(self.plan, self.plan.layers[index], level, lengths))
        self._host_seconds = HOST_SECONDS * sum(1 + layer.moe for layer in self.plan.layers)
        self._capped = cache(partial(capped_counts, self._costs))
        self._memory = MemoryModel(config, self.plan, reference, self.width, self._usable)
        self._splits: dict[tuple[int, int, str], list[range]] = {}
        self._busy: dict[tuple[tuple[int, ...], int, int], float] = {}
        self._sending: dict[tuple[int, ...], float] = {}

    def fitting(self, gpus: int) -> list[Estimate]:
        """The layouts that fit, fastest first."""
        return sorted((estimate for estimate in self.candidates(gpus) if estimate.fits), key=lambda e: e.seconds)

    def candidates(self, gpus: int) -> Iterator[Estimate]:
        """For each layout that works, the fastest way to make it fit, or else the smallest."""
        for parallel in workable_layouts(self.config, gpus, INTERLEAVINGS):
            if self.reference and any(clashes(self.reference.config(replace(self.config, parallel=parallel)), gpus)):
                continue
            config = replace(self.config, parallel=parallel)
            ways = [self._relieved(self.estimate(config, gpus))]
            if parallel.pp > 1 and config.train.recompute == "auto" and ways[0].recomputation:
                # A less balanced split may spare the fullest rank its recomputation.
                plain = replace(config, train=replace(config.train, recompute=False))
                ways.append(
                    self.estimate(replace(self._relieved(self.estimate(plain, gpus)).config, train=config.train), gpus)
                )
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
            if self._compute_seconds(config, estimate.micro_batch, estimate.repeated) >= 2 * self._host_seconds:
                break
            larger = self._with_micro_batch(config, gpus, size)
            if larger.peak_memory > GROWN_MEMORY * self.hardware.memory_gib * GIB:
                break
            estimate = larger
        return estimate

    def _compute_seconds(self, config: Config, sequences: int, repeated: float) -> float:
        flops = sequences * ((1 + repeated) * self._flops + self._reference_flops)
        return flops / (config.parallel.tp * config.parallel.cp * self.hardware.tflops * 1e12)

    def _with_micro_batch(self, config: Config, gpus: int, size: int) -> Estimate:
        parallel, hardware = config.parallel, self.hardware
        pp, dp = parallel.pp, data_parallel_size(parallel, gpus)
        expert_dp, count = gpus // (parallel.expert_tp * parallel.ep * pp), config.train.global_batch // (dp * size)
        batch = self._micro_batch(config, size)
        spans = self._split(config)
        footprints = self._memory.footprints(config, gpus, batch, spans, count)
        levels = tuple(level for _, level in sorted(item for each in footprints for item in each.levels.items()))
        again = [sum(self._repeated(index, levels[index]) for index in span) for span in spans]
        costs = [sum(self._costs[span.start : span.stop]) for span in spans]
        received = [batch.boundary_bytes(span.start) for span in spans] + [0]

        ranks, updates, on_hosts, transfers, copies = [], [], [], [], dp * parallel.cp
        for rank, (load, state) in enumerate(zip(rank_loads(costs, pp), footprints, strict=True)):
            held, trained, memory = state.held, state.trained, state.memory
            sent = sum(received[rank + 1 :: pp]), sum(received[rank::pp])
            ranks.append(RankEstimate(spans[rank::pp], held.total, load / sum(costs), memory, *sent))
            on_hosts.append(state.on_host)
            transfers.append(traffic.offload_seconds(state.offloaded, hardware))
            updates.append(
                traffic.update_seconds(trained.dense, copies, gpus // pp, self.width, hardware)
                + traffic.update_seconds(trained.experts, expert_dp, gpus // pp, self.width, hardware)
                + transfers[-1]
            )

        repeated = sum(again) / self._flops
        computing = self._compute_seconds(config, size, repeated)
        sending = self._layers_sending(batch, levels) + hardware.seconds(2 * sum(received), gpus)
        busy = self._busy_share(
            [cost + more // TRAINING_PASSES for cost, more in zip(costs, again, strict=True)], pp, count
        )
        seconds = count * (computing + sending) / (pp * busy) + max(updates)
        on_node = min(gpus, hardware.node_gpus)
        of_gpus = [each for each in on_hosts for _ in range(gpus // pp)]
        host_memory = max(sum(of_gpus[first : first + on_node]) for first in range(0, gpus, on_node))
        fits = all(rank.memory.total <= self._usable for rank in ranks)
        fits &= host_memory <= (hardware.host_memory_gib or math.inf) * GIB
        return Estimate(
            config,
            gpus,
            size,
            count,
            ranks,
            busy,
            seconds,
            fits,
            host_memory,
            max(transfers),
            Recomputation(levels),
            repeated,
        )

    def _micro_batch(self, config: Config, sequences: int) -> MicroBatch:
        """Under `auto` it allows for Transformer Engine: the planner cannot know what the cluster has."""
        parallel, train = config.parallel, config.train
        tokens = sequences * parallel.tokens_per_rank(config.data.seq_len)
        may_use_te = self._on_cuda and train.transformer_engine != "off"
        fp8 = train.precision == "fp8"
        return MicroBatch(self.plan, parallel, tokens, self.width, sequences, may_use_te, fp8, self.trainable)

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

    def _layers_sending(self, batch: MicroBatch, levels: Sequence[Recompute]) -> float:
        parallel = batch.parallel
        key = parallel.tp, parallel.cp, parallel.ep, parallel.expert_tp, batch.tokens, *levels
        if key not in self._sending:
            self._sending[key] = sum(
                traffic.layer_seconds(batch, layer, self.hardware, levels[layer.index]) for layer in self.plan.layers
            )
        return self._sending[key]
