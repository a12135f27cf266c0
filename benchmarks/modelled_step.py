"""Models one micro-batch on an H100, forward and backward. Nothing is measured, and no GPU is needed.

    python -m benchmarks.modelled_step                          # the table of docs/performance.md
    python -m benchmarks.modelled_step model=qwen3-8b stage=hd1   # one shape, with what takes the rest of the time

hdtrain's real CUDA path runs on the tests' pretend GPU, with shapes but no values. Each kernel takes the longest of
three times: its bytes at the memory's rate, its FLOPs at a kernel's rate, and a launch. The model knows no caches, no
Python overhead, no communication and no optimizer step.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tests.pretend_gpu import ledger, pretend_gpu

BYTES_PER_SECOND, LAUNCH_SECONDS = 3e12, 5e-6
FLOPS_PER_SECOND = {"products": 700e12, "attention": 330e12, "other": float("inf")}  # attention: flash-attn 2's
DEFAULTS = {"stage": "hd4", "data.seq_len": "4096", "train.attention": "torch", "parallel.overlap": "off"}
SHAPES = {
    "Qwen3-8B": ["model=qwen3-8b"],
    "Qwen3-0.6B": [
        *("model=qwen3-8b", "model.layers=28", "model.hidden=1024", "model.heads=16", "model.ffn_hidden=3072"),
        "model.tied_head=true",
    ],
    "Qwen3-30B-A3B": ["model=qwen3-30b-a3b"],
}
HEADER = ("Shape", "n", "Modelled ms", "Products", "Attention", "Other", "Launches a layer", "Host waits")


def seconds_of(launch: Any) -> float:
    work = max(launch.bytes / BYTES_PER_SECOND, launch.flops / FLOPS_PER_SECOND[launch.kind])
    return max(work, launch.kernels * LAUNCH_SECONDS)


def record(overrides: Sequence[str]) -> tuple[Any, Any]:
    """The configuration, and the ledger of one sequence. Call on the pretend GPU."""
    from hdtrain.config.compose import compose
    from hdtrain.data.sample import pack
    from hdtrain.engine import world
    from hdtrain.engine.optimizer import Optimizer
    from hdtrain.engine.settings import execution_of
    from hdtrain.method.plan import make_plan
    from hdtrain.model.batch import Batch
    from hdtrain.model.pipeline import build_chunks

    settings = DEFAULTS | dict(override.lstrip("+").split("=", 1) for override in overrides)
    config = compose([f"{key}={value}" for key, value in settings.items()])
    plan, length = make_plan(config.model, config.hd, config.stage.streams), config.data.seq_len
    with world.layout(config.parallel):
        (model,) = Optimizer(build_chunks(plan, execution_of(config), length, None), config.optim).wrapped
        with ledger.recording() as entries:
            loss, _ = model(Batch([pack([np.zeros(length, np.int64)], length)]))
            loss.backward()
    return config, entries


def summary(name: str, config: Any, entries: Any) -> list[object]:
    by_kind = [sum(seconds_of(launch) for launch in entries.launches if launch.kind == k) for k in FLOPS_PER_SECOND]
    shares = [f"{seconds / sum(by_kind):.1%}" for seconds in by_kind]
    launches = round(entries.kernels / config.model.layers)  # with a share of the tables' and the head's
    return [name, config.stage.streams, f"{1e3 * sum(by_kind):,.0f}", *shares, launches, len(entries.waits)]


def print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main(overrides: Sequence[str]) -> None:
    print("Modelled, not measured: one micro-batch on an H100, without Transformer Engine.\n")
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    if not overrides:
        for name, shape in SHAPES.items():
            for stage in ("hd4", "hd1"):
                print_row(summary(name, *record([*shape, f"stage={stage}"])))
        return
    config, entries = record(overrides)
    print_row(summary("as given", config, entries))
    other: Counter[str] = Counter()
    for launch in entries.launches:
        if launch.kind == "other":
            other[launch.name] += round(1e6 * seconds_of(launch))
    print("\nModelled ms outside products and attention:")
    for name, microseconds in other.most_common(12):
        print(f"{microseconds / 1e3:9.1f}  {name}")


if __name__ == "__main__":
    with pretend_gpu(values=False):
        main(sys.argv[1:])
