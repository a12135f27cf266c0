"""The benchmark's sections, each measured and then written as Markdown."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from hdtrain.bench.attention import time_attention
from hdtrain.bench.results import Section
from hdtrain.bench.steps import (
    ALL_FULL,
    EXPORT,
    NO_SKIP,
    OURS,
    PEERS,
    TABLES_ALONE,
    TRANSFORMERS,
    WITH_LORA,
    Case,
    measure_memory,
    measure_time,
    step_cases,
)
from hdtrain.config.schema import Config
from hdtrain.distributed import speed
from hdtrain.distributed.settings import Execution, execution_of

log = logging.getLogger(__name__)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _peak(config: Config) -> speed.PeakRate:
    return speed.peak_rate(config.train.peak_tflops, execution_of(config).dtype)


def setting_section(config: Config, execution: Execution) -> Section:
    line = (
        f"{speed.device_name()}; {execution.summary}; {config.train.global_batch} × "
        f"{config.data.seq_len:,} tokens a step; MFU is over {_peak(config)}"
    )
    measured = {
        "flops_per_second": _peak(config).flops_per_second,
        "avoided_attention": sorted(execution.avoided_attention),
    }
    return Section(line, [measured])


def _attempt(measure: Callable[[Case], None], case: Case) -> None:
    """A peer that fails, or a case that does not fit the device, must not cost the other results."""
    try:
        measure(case)
    except Exception as error:
        if case.variant not in (*PEERS, EXPORT) and not isinstance(error, torch.OutOfMemoryError):
            raise
        first_line = str(error).strip().partition("\n")[0]
        case.failure = f"{type(error).__name__}: {first_line}"
        log.warning("%s, n=%d is left out: %s", case.variant, case.streams, case.failure)


def _measured(case: Case) -> dict[str, Any]:
    return {
        "step": case.variant,
        "streams": case.streams,
        "seq_len": case.config.data.seq_len,
        "execution": None if case.variant in (*PEERS, EXPORT) else case.execution.summary,
        "seconds": case.times,
        **{name: getattr(case, name) for name in ("flops", "activation_bytes", "peak_bytes", "failure")},
    }


def steps_section(
    config: Config, execution: Execution, streams: Sequence[int], rounds: int, plot: Path | None
) -> Section:
    every_case = step_cases(config, execution, streams)
    for case in every_case:
        log.info("Warming up, and measuring memory: %s, n=%d", case.variant, case.streams)
        _attempt(measure_memory, case)
    # Cases take turns, so that a drift in the machine's speed reaches all alike.
    for number in range(rounds):
        for case in (case for case in every_case if not case.failure):
            log.info("Round %d of %d: %s, n=%d", number + 1, rounds, case.variant, case.streams)
            _attempt(measure_time, case)
    cases = [case for case in every_case if not case.failure]
    if plot is not None and cases:
        _plot(cases, plot)
    header = ("Step", "n", "Seconds", "Range", "Tokens/s", "MFU", "Activations, MiB", "Peak, MiB")
    rows = [
        (
            *(case.variant, case.streams, f"{case.seconds:.3g}", f"{min(case.times):.3g}–{max(case.times):.3g}"),
            f"{config.step_tokens / case.seconds:,.0f}",
            f"{case.flops / case.seconds / _peak(config).flops_per_second:.0%}",
            *(f"{size / 2**20:,.0f}" for size in (case.activation_bytes, case.peak_bytes)),
        )
        for case in cases
    ]
    markdown = f"{_table(header, rows)}\n\n{_comparisons(cases, config.stage.streams)}"
    return Section(markdown, [_measured(case) for case in every_case])


def _comparisons(cases: Sequence[Case], n: int) -> str:
    by_name = {(case.variant, case.streams): case for case in cases}

    def ratios(above: tuple[str, int], below: tuple[str, int]) -> tuple[float, float]:
        return by_name[above].seconds / by_name[below].seconds, by_name[above].flops / by_name[below].flops

    pairs = {f"n=1 speed over {peer}": ((peer, 1), (OURS, 1)) for peer in PEERS}
    if n > 1:
        pairs[f"n={n} speed over Transformers"] = (TRANSFORMERS, n), (OURS, n)
        pairs[f"n={n} speed of the export over Transformers"] = (TRANSFORMERS, n), (EXPORT, n)
        pairs[f"n={n} speed over all full"] = (ALL_FULL, n), (OURS, n)
        pairs[f"n={n} time over n=1"] = (OURS, n), (OURS, 1)
    pairs |= {
        f"n={n} time {variant}, over all weights": ((variant, n), (OURS, n)) for variant in (TABLES_ALONE, WITH_LORA)
    }
    pairs = {name: pair for name, pair in pairs.items() if by_name.keys() >= set(pair)}
    rows = [(name, *(f"{ratio:.2f}×" for ratio in ratios(*pair))) for name, pair in pairs.items()]
    if by_name.keys() >= {(OURS, n), (NO_SKIP, n)}:
        rows.append((f"Time saved by the skip, n={n}", *(f"{1 - r:.0%}" for r in ratios((OURS, n), (NO_SKIP, n)))))
    return _table(("Whole step", "Measured", "By FLOPs alone"), rows)


def _plot(cases: Sequence[Case], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes, first = figure.subplots(), cases[0]
    for variant in dict.fromkeys(case.variant for case in cases):
        own = [case for case in cases if case.variant == variant]
        axes.plot([case.streams for case in own], [case.seconds / first.seconds for case in own], "o-", label=variant)
    ours = [case for case in cases if case.variant == OURS]
    streams = [case.streams for case in ours]
    axes.plot(streams, [case.flops / first.flops for case in ours], ":", color="C0", label=f"{OURS}, by FLOPs alone")
    axes.set(xlabel="streams, n", ylabel="step time over that of hdtrain at n=1", xticks=streams, ylim=(0, None))
    axes.set_title(speed.device_name(), fontsize="medium")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def attention_section(config: Config, rounds: int) -> Section:
    timings = list(time_attention(config, rounds))
    rows = [
        (
            timing.backend,
            timing.kind,
            f"{1e3 * timing.seconds:,.1f}" if timing.seconds else "failed",
            f"{timing.flops / timing.seconds / _peak(config).flops_per_second:.0%}" if timing.seconds else "",
        )
        for timing in timings
    ]
    header = ("Backend", f"Attention, n={config.stage.streams}", "Milliseconds", "MFU")
    return Section(_table(header, rows), [asdict(timing) for timing in timings])


def memory_section(config: Config, execution: Execution) -> Section:
    lengths = [factor * max(2, config.data.seq_len // 4) for factor in (1, 10)]
    configs = [replace(config, data=replace(config.data, seq_len=length)) for length in lengths]
    cases = [Case(OURS, at_length, execution) for at_length in configs]
    for case in cases:
        _attempt(measure_memory, case)
    rows = [
        (
            f"{case.config.data.seq_len:,}",
            f"{case.activation_bytes / 2**20:,.0f}",
            f"{case.activation_bytes / cases[0].activation_bytes:.2f}×",
            f"{case.peak_bytes / 2**20:,.0f}",
        )
        for case in cases
        if not case.failure
    ]
    header = (f"Tokens, n={config.stage.streams}", "Activations, MiB", "Growth", "Peak, MiB")
    return Section(_table(header, rows), [_measured(case) for case in cases])
