"""Whole training steps: forward, backward, clipping and AdamW, on random tokens."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np
import torch

from hdtrain.bench.baseline import Baseline, Export
from hdtrain.bench.megatron_peer import MegatronPeer
from hdtrain.config.lora import LoRAConfig
from hdtrain.config.schema import Config
from hdtrain.data.sample import pack
from hdtrain.distributed import speed, world
from hdtrain.distributed.settings import Execution
from hdtrain.errors import require
from hdtrain.method.plan import make_plan
from hdtrain.partition.reference import step_flops
from hdtrain.planner.remedies import LORA
from hdtrain.run.allocation import allocate
from hdtrain.spec.layer import layer_parts
from hdtrain.spec.trainable import Trainable
from hdtrain.training.start import build_trainer

WARM_UP_TOKENS = 64
MOST_STEPS_A_ROUND, ROUND_SECONDS = 3, 6.0  # a quick case is timed several times, to even out noise
OURS, NO_SKIP, ALL_FULL = "hdtrain", "without the skip", "all full"
TABLES_ALONE, WITH_LORA = "with the tables alone", "with LoRA"
EXPORT = "the export"
TRANSFORMERS, MEGATRON = PEERS = "Transformers", "Megatron"


@dataclass
class Case:
    variant: str
    config: Config
    execution: Execution
    times: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    activation_bytes: int = 0
    failure: str | None = None

    @classmethod
    def of(cls, config: Config, execution: Execution, variant: str, streams: int) -> "Case":
        model, hd = config.model, config.hd
        if variant in (ALL_FULL, *PEERS):
            hd = replace(hd, layout="full")
        if variant in (NO_SKIP, *PEERS):
            hd = replace(hd, skip=False)
        if variant in PEERS:
            model = replace(model, mirror_layers=0)
        if variant == TABLES_ALONE:
            frozen = ["backbone"] if model.tied_head else ["backbone", "head"]
            config = replace(config, optim=replace(config.optim, frozen=frozen, frozen_steps=None), lora=LoRAConfig())
        if variant == WITH_LORA:
            config = LORA.applied(config)
        stage = replace(config.stage, streams=streams)
        return cls(variant, replace(config, model=model, hd=hd, stage=stage), execution)

    @property
    def streams(self) -> int:
        return self.config.stage.streams

    @property
    def seconds(self) -> float:
        return median(self.times)

    @property
    def flops(self) -> int:
        config = self.config
        plan = make_plan(config.model, config.hd, self.streams)
        return step_flops(plan, Trainable.of(config), None, [config.data.seq_len] * config.train.global_batch)


def _stepper(case: Case) -> Callable[[int], object]:
    """A fresh model, as a function that trains it for one step on documents of a given length."""
    gc.collect()
    config = case.config

    def tokens(length: int) -> np.ndarray:
        return np.random.RandomState(0).randint(config.model.vocab, size=(config.train.global_batch, length))

    if case.variant in PEERS:
        mixers = {parts.mixer.name for parts in layer_parts(config.model)} - {"attention"}
        require(
            not mixers, f"the peers are built with grouped-query attention, and this model has {', '.join(mixers)}."
        )
        peer = Baseline(config) if case.variant == TRANSFORMERS else MegatronPeer(config, case.execution)
        return lambda length: peer.step(torch.from_numpy(tokens(length)).to(world.device()))
    if case.variant == EXPORT:
        export = Export(config)
        return lambda length: export.step(torch.from_numpy(tokens(length)).to(world.device()))
    micro_batch, recomputation = allocate(config)
    trainer = build_trainer(config, replace(case.execution, recompute=recomputation), micro_batch)
    return lambda length: trainer.step([pack([row], length) for row in tokens(length)], lr=0.0)


@contextmanager
def _kept_for_backward() -> Iterator[dict[int, int]]:
    """The size of each storage that autograd saves, weights apart."""
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        base = tensor if tensor._base is None else tensor._base
        if not isinstance(base, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def measure_memory(case: Case) -> None:
    """Activations are those of one sequence."""
    config = case.config
    step = _stepper(replace(case, config=replace(config, train=replace(config.train, global_batch=1, micro_batch=1))))
    speed.reset_peak_memory()
    with _kept_for_backward() as sizes:
        step(config.data.seq_len)
    case.activation_bytes, case.peak_bytes = sum(sizes.values()), speed.peak_memory()


def measure_time(case: Case) -> None:
    step = _stepper(case)
    step(WARM_UP_TOKENS)
    times: list[float] = []
    while len(times) < MOST_STEPS_A_ROUND and sum(times) < ROUND_SECONDS:
        times.append(speed.seconds(lambda: step(case.config.data.seq_len)))
    case.times += times


def step_cases(config: Config, execution: Execution, streams: Sequence[int]) -> list[Case]:
    """Variants at every n would take long and say little, so the dear ones run at the n of `config` alone."""
    target = config.stage.streams
    wanted = [(OURS, n) for n in sorted({1, target, *streams})]
    if target > 1:
        wanted += [*((NO_SKIP, n) for n in sorted({target, *streams} - {1})), (ALL_FULL, target)]
    wanted += [(TABLES_ALONE, target), (WITH_LORA, target), (EXPORT, target)]
    wanted += [*((TRANSFORMERS, n) for n in sorted({1, target})), (MEGATRON, 1)]
    return [Case.of(config, execution, variant, n) for variant, n in wanted]
