"""What a step cost, over all ranks, and how evenly it used the experts."""

import logging
import socket
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from hdtrain.config.schema import Config
from hdtrain.data.sample import Sample
from hdtrain.distributed import speed, world
from hdtrain.distributed.settings import execution_of
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.partition.pipeline import layer_costs
from hdtrain.partition.reference import ReferencePlan, step_flops
from hdtrain.spec.trainable import Trainable
from hdtrain.step.timers import Lap, Phase, Timers
from hdtrain.step.trainer import StepResult
from hdtrain.training.monitoring.stragglers import RankStep, Stragglers

log = logging.getLogger(__name__)


def _of_all_ranks(*parts: Sequence[float]) -> list[list[list[float]]]:
    """[part, rank, ·], by one collective between the hosts."""
    table = torch.zeros(dist.get_world_size(), sum(map(len, parts)), dtype=torch.float64)
    table[dist.get_rank()] = torch.tensor([value for part in parts for value in part], dtype=torch.float64)
    dist.all_reduce(table, group=world.host_group())
    return [part.tolist() for part in table.split(list(map(len, parts)), dim=1)]


class Meter:
    def __init__(
        self, config: Config, chunks: Sequence[HiddenDecodingModel], reference: ReferencePlan | None = None
    ) -> None:
        self._config, self._chunks, self._plan, self._reference = config, chunks, chunks[0].plan, reference
        costs = layer_costs(self._plan, [config.data.seq_len])
        self._layers = [layer for chunk in chunks for layer in chunk.span]
        self._share_of_flops = sum(costs[layer] for layer in self._layers) / sum(costs)
        self._trainable: Trainable | None = None
        self._trained_parameters = 0
        self._stragglers = Stragglers(world.together(socket.gethostname))
        self.timers = Timers()

    @cached_property
    def _peak_rate(self) -> float:
        peak = speed.peak_rate(self._config.train.peak_tflops, execution_of(self._config).dtype)
        if not self._config.train.peak_tflops:
            log.info("MFU is over %s.", peak)
        return sum(rate for (rate,) in _of_all_ranks([peak.flops_per_second])[0])

    def measure(self, samples: Sequence[Sample], trainable: Trainable, started: float) -> dict[str, float]:
        """Waits for the device. `samples` are this data-parallel rank's, and padding counts for nothing."""
        lap = self.timers.lap()
        seconds = time.perf_counter() - started
        lengths = [length for sample in samples for length in sample.document_lengths]
        flops = float(step_flops(self._plan, trainable, self._reference, lengths))
        pipeline_rank = parallel_state.get_pipeline_model_parallel_rank()
        work = pipeline_rank, len(self._layers), flops * self._share_of_flops, self._trained(trainable)
        costs, works, own, waiting = _of_all_ranks(
            (flops, sum(lengths), seconds, speed.peak_memory()), work, lap.own, lap.waiting
        )

        each_flops, each_tokens, each_seconds, each_memory = zip(*costs, strict=True)
        ranks_with_these_samples = dist.get_world_size() // parallel_state.get_data_parallel_world_size()
        flops, tokens = sum(each_flops) / ranks_with_these_samples, sum(each_tokens) / ranks_with_these_samples
        seconds, laps = max(each_seconds), list(map(Lap, own, waiting))
        ranks = [RankStep(lap, *work) for lap, work in zip(laps, works, strict=True)]
        return {
            "step_time": seconds,
            **_phase_times(laps),
            **({"slowest_rank": self._stragglers.slowest(ranks)} if len(ranks) > 1 else {}),
            "tokens_per_second": tokens / seconds,
            "flops": flops,
            "flops_per_second": flops / seconds,
            "memory_gib": max(each_memory) / 2**30,
            "mfu": flops / seconds / self._peak_rate,
        }

    def log_last_save(self) -> None:
        """No line of metrics follows it."""
        log.info("%s: the last save took %.1f s.", self._config.stage.name, self.timers.lap().whole(Phase.SAVE))

    def _trained(self, trainable: Trainable) -> int:
        if trainable != self._trainable:
            sizes = (each.numel() for chunk in self._chunks for each in chunk.parameters() if each.requires_grad)
            self._trainable, self._trained_parameters = trainable, sum(sizes)
        return self._trained_parameters


def _phase_times(laps: Sequence[Lap]) -> dict[str, float]:
    """All ranks meet after the data, the passes and the optimizer. So each takes as long as on its slowest rank."""
    busiest = max(laps, key=lambda lap: lap.own[Phase.FORWARD] + lap.own[Phase.BACKWARD])
    waiting = busiest.waiting[Phase.FORWARD] + busiest.waiting[Phase.BACKWARD]
    return {
        "data_time": max(lap.own[Phase.DATA] for lap in laps),
        "forward_time": busiest.own[Phase.FORWARD],
        "backward_time": busiest.own[Phase.BACKWARD],
        **({"communication_time": waiting} if len(laps) > 1 else {}),
        "optimizer_time": max(lap.whole(Phase.OPTIMIZER) for lap in laps),
        "save_time": max(lap.whole(Phase.SAVE) for lap in laps),
    }


def step_metrics(result: StepResult, lr: float) -> dict[str, Any]:
    return {
        "loss": result.loss,
        **{f"objective/{name}": value for name, value in result.metrics.items()},
        "grad_norm": result.grad_norm,
        "lr": lr,
        **expert_extremes(result.expert_load),
        **({} if result.balance_loss is None else {"balance_loss": result.balance_loss}),
        **({} if result.applied else {"skipped": True}),
    }


def expert_shares(load: Tensor) -> Tensor:
    """[MoE layers, experts]: rows routed → each expert's share of its layer."""
    return load / load.sum(1, keepdim=True).clamp(min=1)


def expert_extremes(load: Tensor) -> dict[str, float]:
    """The busiest and the idlest expert of any layer, over the mean. Empty for a dense model."""
    if not load.numel():
        return {}
    relative = expert_shares(load) * load.shape[1]
    return {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}
