"""The text that `hdtrain plan` prints."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from hdtrain.planner.hardware import GIB

Proposal = dict[str, Any]

_SHOWN_AS = {
    "configured": "The configured layout",
    "fastest": "Data parallelism alone is not enough. The best layout that fits",
    "smallest": "No layout fits. The one that needs the least memory",
}


def as_text(proposal: Proposal, top: int) -> str:
    sections = [_answer(proposal), _stages(proposal), _layouts(proposal, top)]
    sections += [section(proposal) for section in (_ranks, _layers, _sizes, _serving)]
    return "\n\n".join("\n".join(section) for section in sections)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _scaled(value: float, units: Sequence[str], base: int) -> str:
    power = max((power for power in range(len(units)) if value >= base**power), default=0)
    scaled = value / base**power
    return f"{scaled:.{2 if scaled < 10 else 1}f}{units[power]}" if power else f"{value:.0f}{units[0]}"


def _count(value: float) -> str:
    return _scaled(value, ("", "K", "M", "B", "T"), 1000)


def _flops(value: float) -> str:
    return _scaled(value, ("", " k", " M", " G", " T"), 1000)


def _bytes(value: float) -> str:
    return _scaled(value, (" B", " KiB", " MiB", " GiB", " TiB"), 1024)


def _seconds(value: float) -> str:
    return f"{value:,.1f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def _runs(numbers: Sequence[int]) -> str:
    """Such as 0-2,4-6,…,32-34."""
    groups = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    runs = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in groups]
    return ",".join(runs if len(runs) <= 4 else [*runs[:2], "…", runs[-1]])


def _spent(total: dict[str, Any]) -> str:
    cost = "" if total["cost"] is None else f", which cost {total['cost']:,.2f}"
    return f"{total['days']:,.1f} days and {total['gpu_hours']:,.0f} GPU-hours{cost}"


def _answer(proposal: Proposal) -> Iterator[str]:
    layout, hardware, best = proposal["layout"], proposal["hardware"], proposal["recommended"]
    counted = "" if proposal["gpus_given"] else " (set the count with --gpus)"
    yield f"On {_plural(proposal['gpus'], 'GPU')} of {hardware['memory_gib']:g} GiB{counted}, modelled."
    yield f"{_SHOWN_AS[layout['shown_as']]}: {layout['overrides']}"
    usable = _bytes(hardware["usable_memory"] * hardware["memory_gib"] * GIB)
    yield (
        f"It {'fits' if layout['fits'] else 'DOES NOT FIT'}: {_bytes(layout['peak_memory'])} of {usable} usable. "
        f"A step of {proposal['stage']} takes {_seconds(layout['step_seconds'])}."
    )
    if best and best["overrides"] != layout["overrides"]:
        step, memory = _seconds(best["step_seconds"]), _bytes(best["peak_memory"])
        yield f"The best layout takes {step} and {memory}: {best['overrides']}"

    total, baseline = proposal["total"], proposal["baseline"]
    yield f"In all, {_count(total['tokens'])} tokens take {_spent(total)}."
    if proposal["streams"] > 1 and baseline["days"]:
        yield f"That is {total['days'] / baseline['days']:.2f}× the n=1 baseline, which takes {_spent(baseline)}."
    yield (
        f"A checkpoint of {proposal['stage']} takes {_bytes(proposal['stages'][-1]['checkpoint_bytes'])}. "
        f"The run keeps {total['kept_checkpoints']:,}, in {_bytes(total['kept_bytes'])}, "
        f"and needs up to {_bytes(total['peak_disk_bytes'])} on the way."
    )


def _layers(proposal: Proposal) -> Iterator[str]:
    layers = proposal["layers"]
    kinds = Counter(layer["kind"] for layer in layers)
    mirrored = [layer for layer in layers if layer["kv_source"] != layer["index"]]
    yield f"Layers: {', '.join(f'{kinds[kind]} {kind}' for kind in sorted(kinds))}; {len(mirrored)} mirrored."
    alike = defaultdict(list)
    for layer in layers:
        row = (
            *(layer["mixer"] if layer["recurrent"] else layer["kind"], layer["window"] or ""),
            *("MoE" if layer["moe"] else "dense", layer["query_streams"], layer["key_streams"]),
            *("mirror" if layer in mirrored else "", _flops(layer["flops_per_token"])),
        )
        alike[row].append(layer["index"])
    header = "layers", "count", "kind", "window", "MLP", "Q streams", "KV streams", "KV from", "FLOPs/token"
    yield from _table(header, [(_runs(indices), len(indices), *row) for row, indices in alike.items()])


def _sizes(proposal: Proposal) -> Iterator[str]:
    parameters, flops = proposal["parameters"], proposal["flops_per_token"]
    yield (
        f"Parameters: {parameters['total']:,} in total. Without the embedding tables and the head: "
        f"{_count(parameters['without_embeddings'])}, of which {_count(parameters['active_without_embeddings'])} "
        "are active."
    )
    if (trained := proposal["trained_parameters"]) != parameters["total"]:
        yield f"{trained:,} train, adapters included. The times and the memory count that."
    yield ""
    yield f"Training FLOPs per token, with documents of {proposal['document_length']:,} tokens:"
    names = {"one_stream": "n=1", "planned": "this plan", "without_skip": "without the skip", "all_full": "all full"}
    rows = [(name, _flops(flops[key]), f"{flops[key] / flops['one_stream']:.2f}×") for key, name in names.items()]
    yield from _table(("", "FLOPs", "over n=1"), rows)
    if reference := proposal["frozen_model"]:
        yield (
            f"{reference['key']} runs frozen beside it: {_count(reference['parameters'])} parameters at "
            f"n={reference['streams']}, and {_flops(reference['flops_per_token'])}FLOPs per token. "
            "The times and the memory include it."
        )


def _serving(proposal: Proposal) -> Iterator[str]:
    for costs in proposal["serving"]:
        cache, base = costs["cache_bytes_per_token"], costs["base_cache_bytes_per_token"]
        which = "Serving" if costs is proposal["serving"][0] else "If it were trained"
        yield (
            f"{which} with hd.kv={costs['kv']}, modelled on {_plural(costs['gpus'], 'GPU')}: "
            f"{_bytes(cache)} of cache a token, {_bytes(base)} at n=1."
        )
        if proposal["streams"] > 1:
            rows = [_served_at(costs, **prefill) for prefill in costs["prefill"]]
            batches = dict.fromkeys(f"decoding at batch {each['batch']}" for each in costs["decoding"])
            yield from _table(("context", "prefill over n=1", *batches), rows)


def _served_at(costs: dict[str, Any], context: int, flops_over_base: float) -> list[str]:
    decoding = [each for each in costs["decoding"] if each["context"] == context]
    speeds = [f"{each['speed_over_base']:.0%} with {_bytes(each['cache_bytes'])}" for each in decoding]
    return [f"{context:,}", f"{flops_over_base:.2f}×", *speeds]


def _stages(proposal: Proposal) -> Iterator[str]:
    kind, price = "assumed" if proposal["mfu_given"] else "modelled", proposal["price"]
    yield f"Stages, with the {kind} MFU as a share of {proposal['hardware']['peak_tflops']:g} TFLOP/s:"
    rows = [
        (
            *(stage["name"], stage["streams"], f"{stage['steps']:,}", _count(stage["tokens"])),
            *(f"{stage['flops']:.2e}", f"{stage['mfu']:.1%}", f"{stage['days']:,.1f}", f"{stage['gpu_hours']:,.0f}"),
            *([f"{stage['cost']:,.2f}"] if price else []),
            _bytes(stage["checkpoint_bytes"]),
        )
        for stage in proposal["stages"]
    ]
    cost = [f"cost at {price:g}"] if price else []
    yield from _table(("stage", "n", "steps", "tokens", "FLOPs", "MFU", "days", "GPU-hours", *cost, "checkpoint"), rows)


def _ranks(proposal: Proposal) -> Iterator[str]:
    layout, hardware = proposal["layout"], proposal["hardware"]
    yield (
        f"With {layout['overrides']}, a step is {_plural(layout['dp'], 'data-parallel rank')} × "
        f"{_plural(layout['micro_batches'], 'micro-batch')} × {_plural(layout['micro_batch'], 'sequence')} of "
        f"{proposal['seq_len']:,} tokens."
    )
    shares = {cause: seconds / layout["step_seconds"] for cause, seconds in layout["seconds_by_cause"].items()}
    yield f"Its time: {', '.join(f'{cause} {share:.0%}' for cause, share in shares.items() if share > 0.005)}."
    parts = "weights", "gradients", "optimizer", "activations", "workspace", "total"
    rows = [
        (
            index,
            ",".join(str(first) if first == last else f"{first}-{last}" for first, last in rank["chunks"]),
            f"{rank['work_share']:.1%}",
            *(_bytes(rank["memory"][part]) for part in parts),
            *(_bytes(rank[way]) for way in ("sent_forward", "sent_backward")),
        )
        for index, rank in enumerate(layout["ranks"])
    ]
    yield from _table(("rank", "layers", "work", *parts, "sends on", "sends back"), rows)
    yield "Memory is that of one GPU at its peak; bytes sent are from one GPU, for one micro-batch."
    if layout["pp"] > 1:
        ratio = layout["even_split_seconds"] / layout["step_seconds"]
        yield f"Ranks are busy {layout['busy']:.0%} of the time. An even split would take {ratio:.2f}× as long."
    limit = f" of {hardware['host_memory_gib']:g} GiB" if hardware["host_memory_gib"] else ""
    yield f"A node needs {_bytes(layout['host_memory'])}{limit} of host memory."
    if layout["offload_seconds"]:
        yield (
            f"Offloading takes {_seconds(layout['offload_seconds'])} of a step's {_seconds(layout['step_seconds'])}, "
            f"at {hardware['host_bandwidth']:g} GB/s. A larger train.global_batch spreads that over more tokens."
        )


def _remedies(proposal: Proposal) -> Iterator[str]:
    if not proposal["remedies"]:
        yield "No layout fits, nor with any change that was tried. Try a train.global_batch that more ranks divide."
        return
    yield "No layout fits. The least changes that would:"
    rows = [
        (each["gpus"], _bytes(each["peak_memory"]), _bytes(each["host_memory"]), f"{each['tokens_per_second']:,.0f}")
        for each in proposal["remedies"]
    ]
    overrides = ["add", *(each["overrides"] for each in proposal["remedies"])]
    for line, words in zip(_table(("GPUs", "memory", "host memory", "tokens/s"), rows), overrides, strict=True):
        yield f"{line}  {words}".rstrip()


def _layouts(proposal: Proposal, top: int) -> Iterator[str]:
    layouts, hardware = proposal["layouts"], proposal["hardware"]
    if not layouts:
        yield from _remedies(proposal)
        return
    yield f"Layouts that fit, fastest first ({min(top, len(layouts))} of {len(layouts)}):"
    rows = [
        (
            *(layout[key] for key in ("tp", "cp", "pp", "vpp", "ep", "dp", "micro_batch")),
            *(
                f"{layout['repeated_flops']:.0%}" if layout["recompute"] else "no",
                "balanced" if layout["split"] == "balanced" else "capped",
            ),
            *(_bytes(layout["peak_memory"]), f"{layout['busy']:.0%}", _seconds(layout["step_seconds"])),
        )
        for layout in layouts[:top]
    ]
    header = "tp", "cp", "pp", "vpp", "ep", "dp", "micro-batch", "recompute", "split", "memory", "busy", "step"
    yield from _table(header, rows)
    if any(layout["split"] != "balanced" for layout in layouts[:top]):
        yield "A capped split limits the layers on a rank, to fit. --json gives each layout's overrides."
    yield (
        f"Step times assume {hardware['tflops']:g} TFLOP/s, {hardware['launch_microseconds']:g} µs a launch, "
        f"{hardware['node_bandwidth']:g} GB/s within a node of {hardware['node_gpus']} GPUs "
        f"and {hardware['network_bandwidth']:g} GB/s between nodes."
    )
