"""What a layout would take: memory, work and traffic for each pipeline rank, and the time of a step."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from hdtrain.config.schema import Config
from hdtrain.method.plan import make_plan
from hdtrain.partition.flops import repeated_flops
from hdtrain.partition.pipeline import capped_counts, layer_costs, split_layers
from hdtrain.partition.ranks import (
    as_overrides,
    clashes,
    data_parallel_size,
    larger_micro_batches,
    micro_batch_size,
    workable_layouts,
)
from hdtrain.partition.reference import ReferencePlan, step_flops
from hdtrain.partition.timeline import rank_loads
from hdtrain.planner import traffic
from hdtrain.planner.activations import FLOAT32, MicroBatch
from hdtrain.planner.hardware import GIB, Hardware
from hdtrain.planner.memory import Memory, MemoryModel
from hdtrain.planner.timing import StepTime, TimeModel
from hdtrain.spec.recompute import Recomputation
from hdtrain.spec.trainable import Trainable

USABLE_MEMORY = 0.9  # the rest is for the CUDA context, NCCL, fragmentation and unevenly loaded experts
INTERLEAVINGS = (1, 2, 4)
HOST_MARGIN = 6  # the default micro-batch grows until the GPU's time is this many times the host's
GROWN_MEMORY = 2 / 3  # the share of a GPU up to which the default micro-batch may grow
ROOMY, MARGIN_WORTH = 0.85, 0.03  # the share of the usable memory that is safe; of a step, to stay within that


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
    timed: Callable[[], StepTime]  # most layouts do not fit, and need no time
    fits: bool
    host_memory: int  # of the fullest node, during a save
    offload_seconds: float  # of `seconds`
    recomputation: Recomputation
    repeated: float  # the FLOPs of that, over those of training without it

    @cached_property
    def time(self) -> StepTime:
        return self.timed()

    @property
    def seconds(self) -> float:
        return self.time.total

    @property
    def busy(self) -> float:
        """The share of the passes' time in which the mean pipeline rank does not wait for another."""
        return 1 - self.time.bubble / (self.seconds - self.time.update)

    @property
    def peak_memory(self) -> int:
        return max(rank.memory.total for rank in self.ranks)

    def overrides(self, asked: Config) -> str:
        """What to add to a command line that asks for `asked`, to get this."""
        words = as_overrides(self.config.parallel, asked.parallel)
        is_added = self.config.train.micro_batch and not asked.train.micro_batch
        return f"{words} train.micro_batch={self.micro_batch}" if is_added else words


class Estimator:
    """Estimates layouts of one stage. Many layouts share a split or their layers' sizes, so it remembers both."""

    def __init__(
        self, config: Config, hardware: Hardware, lengths: list[int], reference: ReferencePlan | None = None
    ) -> None:
        """`lengths` are the documents of one sequence."""
        self.config, self.hardware, self.lengths, self.reference = config, hardware, lengths, reference
        self.plan = make_plan(config.model, config.hd, config.stage.streams)
        self.trainable = Trainable.of(config)
        self._usable = USABLE_MEMORY * hardware.memory_gib * GIB
        self.width = FLOAT32 if config.train.precision == "fp32" else 2
        self._on_cuda = self.width < FLOAT32  # which takes no fp32
        self._costs = layer_costs(self.plan, lengths)
        self._flops = step_flops(self.plan, self.trainable, None, lengths)
        self._repeated = cache(lambda index, level: repeated_flops(self.plan, self.plan.layers[index], level, lengths))
        self._time = TimeModel(self.plan, hardware, lengths, reference)
        self._capped = cache(partial(capped_counts, self._costs))
        self._memory = MemoryModel(config, self.plan, reference, self.width, self._usable)
        self._splits: dict[tuple[int, int, str], list[range]] = {}

    def fitting(self, gpus: int) -> list[Estimate]:
        """The layouts that fit, fastest first."""
        fitting = [estimate for estimate in self.candidates(gpus) if estimate.fits]
        fastest = min((estimate.seconds for estimate in fitting), default=0)
        return sorted((self._with_less_host(estimate, fastest) for estimate in fitting), key=lambda each: each.seconds)

    def _with_less_host(self, estimate: Estimate, fastest: float) -> Estimate:
        """Doubles a default micro-batch while that pays, in a layout that only its host keeps from being `fastest`."""
        while not self.config.train.micro_batch:
            config, idle = estimate.config, estimate.time.host / estimate.busy
            config = replace(config, train=replace(config.train, micro_batch=2 * estimate.micro_batch))
            if (
                idle < MARGIN_WORTH * fastest
                or estimate.seconds - idle > fastest
                or any(clashes(config, estimate.gpus))
            ):
                break
            larger = self.estimate(config, estimate.gpus)
            if not larger.fits or larger.seconds >= estimate.seconds:
                break
            estimate = larger
        return estimate

    def recommended(self, fitting: list[Estimate]) -> Estimate:
        """The fastest of these, unless one that is hardly slower leaves a margin of memory."""

        def with_risk(estimate: Estimate) -> float:
            tightness = max(0, estimate.peak_memory / self._usable - ROOMY) / (1 - ROOMY)
            return estimate.seconds * (1 + MARGIN_WORTH * tightness)

        return min(fitting, key=with_risk)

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
                if (relieved := self._relieved(self.estimate(plain, gpus))).fits:
                    ways.append(replace(relieved, config=replace(relieved.config, train=config.train)))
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

        On GPUs the default micro-batch grows, as memory allows, until even a slow host keeps well ahead.
        """
        estimate = self._with_micro_batch(config, gpus, micro_batch_size(config, gpus))
        for size in larger_micro_batches(config, gpus) if self._on_cuda else ():
            if self._time.host_share(self._micro_batch(config, estimate.micro_batch)) <= 1 / HOST_MARGIN:
                break
            larger = self._with_micro_batch(config, gpus, size)
            if larger.peak_memory > GROWN_MEMORY * self.hardware.memory_gib * GIB:
                break
            estimate = larger
        return estimate

    def _with_micro_batch(self, config: Config, gpus: int, size: int) -> Estimate:
        parallel, hardware, pp = config.parallel, self.hardware, config.parallel.pp
        count = config.train.global_batch // (data_parallel_size(parallel, gpus) * size)
        batch = self._micro_batch(config, size)
        spans = self._split(config)
        footprints = self._memory.footprints(config, gpus, batch, spans, count)
        costs = [sum(self._costs[span.start : span.stop]) for span in spans]
        received = [batch.boundary_bytes(span.start) for span in spans] + [0]

        ranks = []
        for rank, (load, own) in enumerate(zip(rank_loads(costs, pp), footprints, strict=True)):
            sent = sum(received[rank + 1 :: pp]), sum(received[rank::pp])
            ranks.append(RankEstimate(spans[rank::pp], own.held.total, load / sum(costs), own.memory, *sent))

        levels = tuple(level for _, level in sorted(item for each in footprints for item in each.levels.items()))
        repeated = sum(map(self._repeated, range(len(levels)), levels)) / self._flops
        timed = partial(self._time.step, batch, gpus, spans, count, footprints, levels)
        offloading = traffic.offload_seconds(max(own.offloaded for own in footprints), hardware)
        on_node = min(gpus, hardware.node_gpus)
        of_gpus = [own.on_host for own in footprints for _ in range(gpus // pp)]
        host_memory = max(sum(of_gpus[first : first + on_node]) for first in range(0, gpus, on_node))
        fits = all(rank.memory.total <= self._usable for rank in ranks)
        fits &= host_memory <= (hardware.host_memory_gib or math.inf) * GIB
        return Estimate(
            config, gpus, size, count, ranks, timed, fits, host_memory, offloading, Recomputation(levels), repeated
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
