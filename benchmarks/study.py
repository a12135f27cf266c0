"""A small study of Hidden Decoding: python benchmarks/study.py FOLDER [--figure PNG]

For each seed, one base model is trained, and every arm continues it on the same text in the same order.
The command is safe to repeat: it goes on where it stopped. It prints a Markdown table.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from hdtrain.config.compose import compose
from hdtrain.method.plan import make_plan
from hdtrain.planner.flops import training_flops

SEEDS = (1, 2, 3)
BASE_STEPS, STEPS = 1000, 200
SETTING = [
    *("data.seq_len=128", "train.global_batch=16", "data.valid_fraction=0.05", "data.valid_sequences=256"),
    *("train.valid_every=0", "checkpoint.every=100", "optim.warmup=0.1"),
]
REFERENCE = "n=1"
TWO_HALVES = "n=1, in two halves"  # the rate schedule of the progressive arm, without its expansions


def _flops(stage: str) -> int:
    config = compose([f"stage={stage}", "model=study", *SETTING])
    return training_flops(make_plan(config.model, config.hd, config.stage.streams), [config.data.seq_len])


def arms() -> dict[str, tuple[str, list[str]]]:
    """Name → target stage and overrides. Unless an arm says otherwise, it expands straight to its n."""
    return {
        REFERENCE: ("hd1", []),
        "n=2": ("hd2", []),
        "n=4": ("hd4", []),
        "n=8": ("hd8", []),
        "n=1 at the FLOPs of n=4": ("hd1", [f"train.steps={round(STEPS * _flops('hd4') / _flops('hd1'))}"]),
        "n=4, physical positions": ("hd4", ["hd.positions=physical"]),
        "n=4, progressive": ("hd4", ["train.progressive=true", f"train.steps={STEPS // 2}"]),
        TWO_HALVES: ("hd1", [f"train.steps={STEPS // 2}"]),
        "n=4, supervise=all": ("hd4", ["hd.supervise=all"]),
        "n=4, supervise=sum": ("hd4", ["hd.supervise=sum"]),
        "n=4, kv=shared": ("hd4", ["hd.kv=shared"]),
    }


def _folder(root: Path, seed: int, arm: str) -> Path:
    return root / f"seed{seed}" / "-".join(arm.replace("=", "").replace(",", "").split())


def _train(overrides: list[str]) -> None:
    from hdtrain.training.chain import resolve_chain
    from hdtrain.training.run import train

    train(resolve_chain(overrides))


def run_all(root: Path, workers: int) -> None:
    def common(seed: int, arm: str) -> list[str]:
        return [
            *SETTING,
            f"train.seed={seed}",
            f"run.dir={_folder(root, seed, arm)}",
            f"data.cache_dir={root / 'cache'}",
        ]

    def continued(seed: int, arm: str, start: str, stage: str, overrides: list[str]) -> list[str]:
        return [
            *(f"stage={stage}", f"init.checkpoint={_folder(root, seed, start) / 'hd1'}", *common(seed, arm)),
            *(f"train.steps={STEPS}", "train.progressive=false", "optim.lr=2e-3", *overrides),
        ]

    phases = {
        "bases": [["stage=hd1", "model=study", f"train.steps={BASE_STEPS}", *common(seed, "base")] for seed in SEEDS],
        "first halves": [continued(seed, "first half", "base", *arms()[TWO_HALVES]) for seed in SEEDS],
        "arms": [
            continued(seed, arm, "first half" if arm == TWO_HALVES else "base", *settings)
            for arm, settings in arms().items()
            for seed in SEEDS
        ],
    }
    os.environ["OMP_NUM_THREADS"] = "1"  # a model this small keeps one core busier than two
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for phase, runs in phases.items():
            for done, _ in enumerate(pool.map(_train, runs), 1):
                print(f"{done} of {len(runs)} {phase} done", file=sys.stderr)


def _last_line(stage_folder: Path) -> dict[str, float]:
    return json.loads((stage_folder / "metrics.jsonl").read_text().splitlines()[-1])


def _spread(values: list[float], sign: str = "") -> str:
    return f"{statistics.mean(values):{sign}.4f} ± {statistics.stdev(values):.4f}"


def summarise(root: Path, figure: Path | None) -> str:
    bases = [_last_line(_folder(root, seed, "base") / "hd1") for seed in SEEDS]
    ends = {arm: [_last_line(_folder(root, seed, arm) / stage) for seed in SEEDS] for arm, (stage, _) in arms().items()}

    def against(arm: str, other: str) -> list[float]:
        return [mine["valid_loss"] - theirs["valid_loss"] for mine, theirs in zip(ends[arm], ends[other], strict=True)]

    def spent(arm: str, key: str) -> float:
        return statistics.mean(end[key] - base[key] for end, base in zip(ends[arm], bases, strict=True))

    rows = [
        "| Arm | Tokens | FLOPs | Validation loss | Against n=1 | Against n=4 |",
        "|---|---|---|---|---|---|",
        f"| base | | | {_spread([base['valid_loss'] for base in bases])} | | |",
    ]
    for arm, lines in ends.items():
        costs = [f"{spent(arm, key) / spent(REFERENCE, key):.1f}×" for key in ("total_tokens", "total_flops")]
        gaps = ["" if arm == other else _spread(against(arm, other), "+") for other in (REFERENCE, "n=4")]
        rows.append(f"| {' | '.join([arm, *costs, _spread([line['valid_loss'] for line in lines]), *gaps])} |")
    if figure is not None:
        _draw({arm: against(arm, REFERENCE) for arm in ends if arm != REFERENCE}, figure)
    return "\n".join(rows)


def _draw(gaps: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for at, seed in enumerate(SEEDS):
        axes.plot([values[at] for values in gaps.values()], list(gaps), "o", alpha=0.7, label=f"seed {seed}")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("validation loss minus that of n=1, same seed (left is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--figure", type=Path, metavar="PNG")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, one core each (default: 2)")
    options = parser.parse_args()
    run_all(options.folder, options.workers)
    print(summarise(options.folder, options.figure))
