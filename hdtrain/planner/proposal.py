"""Everything that `hdtrain plan` says, as plain data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from hdtrain.config.schema import Config, ParallelConfig
from hdtrain.method.plan import Plan, make_plan
from hdtrain.partition.checkpoint_size import DiskUse, chain_peak, checkpoint_size, disk_use
from hdtrain.partition.flops import TRAINING_PASSES, layer_flops, training_flops
from hdtrain.partition.parameters import active_parameters, backbone_parameters, vocabulary_parameters
from hdtrain.partition.pipeline import split_layers
from hdtrain.partition.ranks import as_overrides, check_layout, clashes, data_parallel_size
from hdtrain.partition.reference import ReferencePlan, step_flops
from hdtrain.planner.estimate import USABLE_MEMORY, Estimate, Estimator
from hdtrain.planner.hardware import Hardware
from hdtrain.planner.remedies import MOST_GPUS, Remedy, find_remedies
from hdtrain.planner.serving import serving_costs
from hdtrain.spec.tensors import tensor_specs

VERSION = 1


def propose(
    stages: Sequence[Config],
    hardware: Hardware,
    gpus: int | None,
    document: int | None,
    mfu: float | None = None,
    reference_of: Callable[[Config], ReferencePlan | None] = lambda config: None,
    price: float | None = None,
) -> dict[str, Any]:
    """The plan of the last stage. `document` is the length of a document; None fills a sequence with one.

    All stages are taken to run at `mfu`, or else at what their modelled steps come to. `price` is of one GPU for an
    hour.
    """
    config = stages[-1]
    lengths = _lengths(config, document)
    reference = reference_of(config)
    estimator = Estimator(config, hardware, lengths, reference)
    plan, counted = estimator.plan, gpus is not None
    gpus = gpus or _fewest_gpus(estimator)
    for stage in stages:
        if _is_chosen(stage.parallel):
            check_layout(stage, gpus)
            if beside := reference_of(stage):
                beside.check_layout(stage, gpus)
            split_layers(make_plan(stage.model, stage.hd, stage.stage.streams), stage.parallel, stage.data.seq_len)
    fitting = estimator.fitting(gpus)
    shown, why = _shown_layout(estimator, gpus, fitting)
    even = replace(shown.config, parallel=replace(shown.config.parallel, split="even"))

    def estimator_of(changed: Config) -> Estimator:
        return Estimator(changed, hardware, _lengths(changed, document), reference_of(changed))

    def budget(stage: Config, estimate: Estimate, before: Config | None = None) -> dict[str, Any]:
        modelled = (
            estimate.config.train.global_batch * _sequence_flops(estimator_of(estimate.config)) / estimate.seconds
        )
        rate = mfu * gpus * hardware.peak_tflops * 1e12 if mfu else modelled
        return _budget(estimator_of(stage), gpus, rate, price, before)

    estimates = [*(_as_it_would_run(estimator_of(stage), shown) for stage in stages[:-1]), shown]
    budgets = list(map(budget, [*stages[:-1], config], estimates, [None, *stages]))
    base = _baseline_layout(estimator_of(_with_one_stream(config)), shown) if plan.streams > 1 and not mfu else shown
    baseline = [budget(_with_one_stream(stage), base) for stage in stages]
    remedies = [] if fitting else find_remedies(config, gpus, estimator_of)
    trained = estimator.trainable.trained(tensor_specs(plan.model, plan.streams))
    return {
        "version": VERSION,
        "stage": config.stage.name,
        "streams": plan.streams,
        "seq_len": config.data.seq_len,
        "document_length": lengths[0],
        "global_batch": config.train.global_batch,
        "layers": [
            asdict(layer)
            | {"mixer": parts.mixer.name, "recurrent": not parts.mixer.softmax}
            | {"flops_per_token": TRAINING_PASSES * layer_flops(plan, layer, lengths) / sum(lengths)}
            for layer, parts in zip(plan.layers, plan.parts, strict=True)
        ],
        "parameters": {
            "total": backbone_parameters(plan) + vocabulary_parameters(plan),
            "without_embeddings": backbone_parameters(plan),
            "active_without_embeddings": active_parameters(plan),
        },
        "trained_parameters": sum(spec.held(1) for spec in trained.values()),
        "flops_per_token": _compared_flops(plan, lengths),
        "serving": [serving_costs(each, hardware) for each in _with_either_cache(plan)],
        "frozen_model": reference and _reference_model(reference, lengths),
        "stages": budgets,
        "total": _total(budgets),
        "baseline": _total(baseline),
        "mfu": budgets[-1]["mfu"],
        "mfu_given": mfu is not None,
        "price": price,
        "gpus": gpus,
        "gpus_given": counted,
        "hardware": asdict(hardware) | {"usable_memory": USABLE_MEMORY},
        "layout": _layout(shown, config)
        | {"shown_as": why, "even_split_seconds": estimator.estimate(even, gpus).seconds, "ranks": _ranks(shown)},
        "recommended": _layout(estimator.recommended(fitting), config) if fitting else None,
        "layouts": [_layout(estimate, config) for estimate in fitting],
        "remedies": [_remedy(remedy, config) for remedy in remedies],
    }


def _with_either_cache(plan: Plan) -> list[Plan]:
    """The plan, and then what hd.kv=shared would make of it, or else hd.kv=separate."""
    other = replace(plan.hd, kv="separate" if plan.hd.kv == "shared" else "shared")
    return [plan, make_plan(plan.model, other, plan.streams)] if plan.streams > 1 else [plan]


def _lengths(config: Config, document: int | None) -> list[int]:
    whole, rest = divmod(config.data.seq_len, document or config.data.seq_len)
    return [document or config.data.seq_len] * whole + [rest] * (rest > 0)


def _is_chosen(parallel: ParallelConfig) -> bool:
    return replace(parallel, timeout_minutes=ParallelConfig.timeout_minutes) != ParallelConfig()


def _fewest_gpus(estimator: Estimator) -> int:
    """What the layout needs at least, doubled until it fits. If none was chosen, until any layout fits."""
    config, parallel = estimator.config, estimator.config.parallel
    least = parallel.pp * math.lcm(parallel.tp * parallel.cp, parallel.expert_tp * parallel.ep)
    smallest = []
    for gpus in (least << doublings for doublings in range(max(1, (MOST_GPUS // least).bit_length()))):
        if not _is_chosen(parallel):
            estimates = list(estimator.candidates(gpus))
        else:
            estimates = [] if any(clashes(config, gpus)) else [estimator.estimate(config, gpus)]
        if any(estimate.fits for estimate in estimates):
            return gpus
        smallest += [(estimate.peak_memory, gpus) for estimate in estimates]
    return min(smallest, default=(0, least))[1]


def _shown_layout(estimator: Estimator, gpus: int, fitting: list[Estimate]) -> tuple[Estimate, str]:
    config = estimator.config
    if not any(clashes(config, gpus)):
        configured = estimator.estimate(config, gpus)
        if configured.fits or _is_chosen(config.parallel):
            return configured, "configured"
    if fitting:
        return estimator.recommended(fitting), "fastest"
    candidates = list(estimator.candidates(gpus))
    if not candidates:
        check_layout(config, gpus)
    return min(candidates, key=lambda estimate: estimate.peak_memory), "smallest"


def _compared_flops(plan: Plan, lengths: list[int]) -> dict[str, float]:
    plans = {
        "planned": plan,
        "one_stream": make_plan(plan.model, plan.hd, 1),
        "all_full": make_plan(plan.model, replace(plan.hd, layout="full"), plan.streams),
        "without_skip": make_plan(plan.model, replace(plan.hd, skip=False), plan.streams),
    }
    return {name: training_flops(other, lengths) / sum(lengths) for name, other in plans.items()}


def _reference_model(reference: ReferencePlan, lengths: list[int]) -> dict[str, Any]:
    return {
        "key": reference.key,
        "streams": reference.plan.streams,
        "parameters": backbone_parameters(reference.plan) + vocabulary_parameters(reference.plan),
        "flops_per_token": reference.flops(lengths) / sum(lengths),
    }


def _with_one_stream(config: Config) -> Config:
    return replace(config, stage=replace(config.stage, streams=1))


def _as_it_would_run(estimator: Estimator, shown: Estimate) -> Estimate:
    """In the stage's own layout if it has one, or else in the shown one. Where neither works, `shown` stands in."""
    config = estimator.config
    if not _is_chosen(config.parallel):
        config = replace(config, parallel=shown.config.parallel)
        config = replace(config, train=replace(config.train, micro_batch=shown.config.train.micro_batch))
    in_reference = estimator.reference and any(clashes(estimator.reference.config(config), shown.gpus))
    return shown if in_reference or any(clashes(config, shown.gpus)) else estimator.estimate(config, shown.gpus)


def _baseline_layout(estimator: Estimator, shown: Estimate) -> Estimate:
    """Its own best: in a layout made for n times the rows, it would look dearer than it is."""
    fitting = estimator.fitting(shown.gpus)
    return estimator.recommended(fitting) if fitting else _as_it_would_run(estimator, shown)


def _sequence_flops(estimator: Estimator) -> int:
    return step_flops(estimator.plan, estimator.trainable, estimator.reference, estimator.lengths)


def _budget(
    estimator: Estimator, gpus: int, flops_per_second: float, price: float | None, before: Config | None
) -> dict[str, Any]:
    config = estimator.config
    flops = float(config.steps * config.train.global_batch * _sequence_flops(estimator))
    gpu_hours = gpus * flops / flops_per_second / 3600
    disk = disk_use(config, estimator.width, gpu_hours / gpus, before)
    return {
        "name": config.stage.name,
        "streams": config.stage.streams,
        "steps": config.steps,
        "tokens": config.steps * config.step_tokens,
        "flops": flops,
        "mfu": flops_per_second / (gpus * estimator.hardware.peak_tflops * 1e12),
        "days": flops / flops_per_second / 86400,
        "gpu_hours": gpu_hours,
        "cost": None if price is None else price * gpu_hours,
        "checkpoint_bytes": checkpoint_size(config, estimator.width).total,
        "kept_checkpoints": disk.checkpoints,
        "kept_bytes": disk.kept,
        "peak_disk_bytes": disk.peak,
    }


def _total(budgets: list[dict[str, Any]]) -> dict[str, Any]:
    keys = "steps", "tokens", "flops", "days", "gpu_hours", "cost", "kept_checkpoints", "kept_bytes"
    sums = {key: None if budgets[0][key] is None else sum(budget[key] for budget in budgets) for key in keys}
    disks = (DiskUse(each["kept_checkpoints"], each["kept_bytes"], each["peak_disk_bytes"]) for each in budgets)
    return sums | {"peak_disk_bytes": chain_peak(disks)}


def _layout(estimate: Estimate, asked: Config) -> dict[str, Any]:
    parallel = estimate.config.parallel
    return {
        **{name: getattr(parallel, name) for name in ("tp", "cp", "pp", "vpp", "ep")},
        "etp": parallel.expert_tp,
        "dp": data_parallel_size(parallel, estimate.gpus),
        "split": parallel.split,
        "recompute": bool(estimate.recomputation),
        "repeated_flops": estimate.repeated,
        "micro_batch": estimate.micro_batch,
        "micro_batches": estimate.micro_batches,
        "fits": estimate.fits,
        "peak_memory": estimate.peak_memory,
        "host_memory": estimate.host_memory,
        "busy": estimate.busy,
        "offload_seconds": estimate.offload_seconds,
        "step_seconds": estimate.seconds,
        "seconds_by_cause": asdict(estimate.time),
        "overrides": estimate.overrides(asked),
    }


def _remedy(remedy: Remedy, asked: Config) -> dict[str, Any]:
    estimate, layout = remedy.estimate, _layout(remedy.estimate, asked)
    words = [change.override for change in remedy.changes]
    if estimate.overrides(asked) != as_overrides(asked.parallel, asked.parallel):
        words.append(estimate.overrides(asked))
    tokens_per_second = estimate.config.step_tokens / estimate.seconds
    return layout | {"gpus": estimate.gpus, "overrides": " ".join(words), "tokens_per_second": tokens_per_second}


def _ranks(estimate: Estimate) -> list[dict[str, Any]]:
    return [
        {
            "chunks": [[span.start, span.stop - 1] for span in rank.spans],
            "parameters": rank.parameters,
            "work_share": rank.work_share,
            "memory": asdict(rank.memory) | {"total": rank.memory.total},
            "sent_forward": rank.sent_forward,
            "sent_backward": rank.sent_backward,
        }
        for rank in estimate.ranks
    ]
