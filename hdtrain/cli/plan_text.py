"""The text that `hdtrain plan` prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from hdtrain.planner.hardware import GIB

Proposal = dict[str, Any]

_SHOWN_AS = {
    "configured": "The configured layout",
    "fastest": "Data parallelism alone is not enough. The fastest layout that fits",
    "smallest": "No layout fits. The one that needs the least memory",
}


def as_text(proposal: Proposal, top: int) -> str:
    sections = [section(proposal) for section in (_layers, _sizes, _serving, _stages, _ranks)]
    sections.append(_layouts(proposal, top))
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


def _layers(proposal: Proposal) -> Iterator[str]:
    layers = proposal["layers"]
    kinds = Counter(layer["kind"] for layer in layers)
    mirrored = [layer for layer in layers if layer["kv_source"] != layer["index"]]
    yield (
        f"{proposal['stage']}: n={proposal['streams']}, steps of {_plural(proposal['global_batch'], 'sequence')} of "
        f"{proposal['seq_len']:,} tokens. Layers: {', '.join(f'{kinds[kind]} {kind}' for kind in sorted(kinds))}; "
        f"{len(mirrored)} mirrored."
    )
    rows = [
        (
            *(layer["index"], layer["mixer"] if layer["recurrent"] else layer["kind"]),
            *(layer["window"] or "", "MoE" if layer["moe"] else "dense"),
            *(layer["query_streams"], layer["key_streams"], layer["kv_source"] if layer in mirrored else ""),
            _flops(layer["flops_per_token"]),
        )
        for layer in layers
    ]
    yield from _table(("layer", "kind", "window", "MLP", "Q streams", "KV streams", "KV from", "FLOPs/token"), rows)


def _sizes(proposal: Proposal) -> Iterator[str]:
    parameters, flops = proposal["parameters"], proposal["flops_per_token"]
    yield (
        f"Parameters: {parameters['total']:,} in total. Without the embedding tables and the head: "
        f"{_count(parameters['without_embeddings'])}, of which {_count(parameters['active_without_embeddings'])} "
        "are active."
    )
    if (trained := proposal["trained_parameters"]) != parameters["total"]:
        yield f"{trained:,} train, adapters included. The times and the memory below count that."
    yield ""
    yield f"Training FLOPs per token, with documents of {proposal['document_length']:,} tokens:"
    names = {"one_stream": "n=1", "planned": "this plan", "without_skip": "without the skip", "all_full": "all full"}
    rows = [(name, _flops(flops[key]), f"{flops[key] / flops['one_stream']:.2f}×") for key, name in names.items()]
    yield from _table(("", "FLOPs", "over n=1"), rows)
    if reference := proposal["frozen_model"]:
        yield (
            f"{reference['key']} runs frozen beside it: {_count(reference['parameters'])} parameters at "
            f"n={reference['streams']}, and {_flops(reference['flops_per_token'])}FLOPs per token. "
            "All below includes it."
        )


def _serving(proposal: Proposal) -> Iterator[str]:
    for costs in proposal["serving"]:
        cache, base = costs["cache_bytes_per_token"], costs["base_cache_bytes_per_token"]
        which = "Serving" if costs is proposal["serving"][0] else "If it were trained"
        yield f"{which} with hd.kv={costs['kv']}, modelled: {_bytes(cache)} of cache a token, {_bytes(base)} at n=1."
        if proposal["streams"] > 1:
            rows = [_served_at(costs, **prefill) for prefill in costs["prefill"]]
            batches = dict.fromkeys(f"decoding at batch {each['batch']}" for each in costs["decoding"])
            yield from _table(("context", "prefill over n=1", *batches), rows)


def _served_at(costs: dict[str, Any], context: int, flops_over_base: float) -> list[str]:
    decoding = [each for each in costs["decoding"] if each["context"] == context]
    speeds = [f"{each['speed_over_base']:.0%} with {_bytes(each['cache_bytes'])}" for each in decoding]
    return [f"{context:,}", f"{flops_over_base:.2f}×", *speeds]


def _stages(proposal: Proposal) -> Iterator[str]:
    gpus, peak = _plural(proposal["gpus"], "GPU"), proposal["hardware"]["peak_tflops"]
    cost = [f"cost at {price:g}"] if (price := proposal["price"]) else []
    yield f"Stages, on {gpus} at an assumed MFU of {proposal['mfu']:.1%} of {peak:g} TFLOP/s:"
    rows = [
        (
            *(stage["name"], stage["streams"], f"{stage['steps']:,}", _count(stage["tokens"])),
            *(f"{stage['flops']:.2e}", f"{stage['days']:,.1f}", f"{stage['gpu_hours']:,.0f}"),
            *([f"{stage['cost']:,.2f}"] if price else []),
        )
        for stage in proposal["stages"]
    ]
    yield from _table(("stage", "n", "steps", "tokens", "FLOPs", "days", "GPU-hours", *cost), rows)


def _ranks(proposal: Proposal) -> Iterator[str]:
    layout, hardware = proposal["layout"], proposal["hardware"]
    counted = "" if proposal["gpus_given"] else " (set the count with --gpus)"
    yield f"On {_plural(proposal['gpus'], 'GPU')} of {hardware['memory_gib']:g} GiB{counted}, modelled."
    yield f"{_SHOWN_AS[layout['shown_as']]}: {layout['overrides']}"
    yield (
        f"A step is {_plural(layout['dp'], 'data-parallel rank')} × "
        f"{_plural(layout['micro_batches'], 'micro-batch')} × {_plural(layout['micro_batch'], 'sequence')}."
    )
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
    usable = _bytes(hardware["usable_memory"] * hardware["memory_gib"] * GIB)
    verdict = "fits" if layout["fits"] else "DOES NOT FIT"
    yield f"It {verdict}: {_bytes(layout['peak_memory'])} of {usable} usable."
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
            *(layout[key] for key in ("tp", "cp", "pp", "vpp", "ep", "dp")),
            *("yes" if layout["recompute"] else "no", "balanced" if layout["split"] == "balanced" else "capped"),
            *(_bytes(layout["peak_memory"]), f"{layout['busy']:.0%}", _seconds(layout["step_seconds"])),
        )
        for layout in layouts[:top]
    ]
    yield from _table(("tp", "cp", "pp", "vpp", "ep", "dp", "recompute", "split", "memory", "busy", "step"), rows)
    yield f"For the first: {layouts[0]['overrides']}"
    if any(layout["split"] != "balanced" for layout in layouts[:top]):
        yield "A capped split limits the layers on a rank, to fit. --json gives each layout's overrides."
    yield (
        f"Step times assume {hardware['tflops']:g} TFLOP/s, {hardware['node_bandwidth']:g} GB/s within a node of "
        f"{hardware['node_gpus']} GPUs and {hardware['network_bandwidth']:g} GB/s between nodes."
    )
