"""The study of docs/results.md: python benchmarks/study.py FOLDER [--figure PNG]

It trains one base, and runs trials from it that share their runs. The same command goes on where it stopped.
It prints Markdown tables, and leaves each trial's verdict and the probes in FOLDER.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from study_text import write_start, write_text

from hdtrain.config.sweep import path_override
from hdtrain.run.sweep import is_finished
from hdtrain.trial.arms import Design, make_arms
from hdtrain.trial.verdict import as_json, judge

SEEDS = (1, 2, 3)
SETTING = [
    *("data.seq_len=64", "train.global_batch=32", "train.micro_batch=32", "data.valid_sequences=2048"),
    *("optim.lr=4e-3", "optim.schedule=wsd", "optim.warmup_steps=100", "optim.weight_decay=0.05"),
    *("train.fuse=on", "train.log_every=500"),
]
BASE = ["+stage=hd1", "model=narrow", "train.steps=8000", "train.valid_every=1000", "optim.decay=0"]
ARMS = ["optim.decay=0.3", "optim.final_lr_factor=0"]
STEPS = {"arms": 4000, "short-arms": 1000, "repeats": 2000}  # by folder

CHAINS = {
    "chain": ["train.progressive=true", "optim.schedule_over=chain"],
    "chain-by-stage": ["train.progressive=true", "optim.schedule_over=stage"],
}
REPEATS = 16  # of the short text, by n=1 at the FLOPs of n=4
NOISE, FAST_TABLES = ["train.table_noise=1"], ["optim.table_lr_factor=5", "optim.table_weight_decay=0"]
FASTER_TABLES = ["optim.table_lr_factor=15", "optim.table_weight_decay=0"]
RECIPES = {
    "noise": NOISE,
    "noise-tables": [*NOISE, *FAST_TABLES],
    "noise-tables-full": [*NOISE, *FAST_TABLES, "hd.layout=full"],
    "noise-faster-tables-full": [*NOISE, *FASTER_TABLES, "hd.layout=full"],
}
WINNING_GAIN = 1.5  # over that of plain n=4
# What the embeddings' learning rate gains without streams.
CONTROLS = {"n1-tables": ["stage.streams=1", *FAST_TABLES], "n1-faster-tables": ["stage.streams=1", *FASTER_TABLES]}
ABLATIONS = {
    "supervise-all": ["hd.supervise=all"],
    "supervise-sum": ["hd.supervise=sum"],
    "shared-kv": ["hd.kv=shared"],
    "physical": ["hd.positions=physical"],
}
LORA, TABLES_ALONE = ["lora.rank=4", "lora.train_head=false"], ["optim.frozen=[backbone,head]"]
FEWER_WEIGHTS = {
    **{"lora": LORA, "n1-lora": ["stage.streams=1", *LORA]},
    **{"tables-alone": TABLES_ALONE, "n1-tables-alone": ["stage.streams=1", *TABLES_ALONE]},
}
SHARED = {
    "shared": ["hd.kv=shared"],
    "shared-tables": ["hd.kv=shared", *FASTER_TABLES],
    "shared-tables-full": ["hd.kv=shared", *FASTER_TABLES, "hd.layout=full"],
}


class Study:
    def __init__(self, root: Path, workers: int) -> None:
        self.root, self.workers, self.text = root, workers, root / "text"
        self.common = [
            *SETTING,
            path_override("data.valid", self.text / "valid.jsonl"),
            path_override("data.cache_dir", root / "cache"),
        ]

    def hdtrain(self, *words: str | Path) -> None:
        # A model this small keeps one core busier than two.
        one_core = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-m", "hdtrain", *words], env=one_core, stdout=sys.stderr, check=True)

    def train_base(self) -> None:
        paths = {"run.dir": self.root / "base", "data.train": self.text / "base.jsonl"}
        paths["data.tokenizer"] = self.text / "tokenizer"
        self.hdtrain("train", *BASE, *self.common, *(path_override(*pair) for pair in paths.items()))

    def design(self, seeds: Sequence[int], named: dict[str, list[str]], folder: str = "arms", **choices: Any) -> Design:
        paths = {"run.dir": self.root / folder, "data.train": self.text / "arms.jsonl"}
        paths["init.checkpoint"] = self.root / "base" / "hd1"
        overrides = [f"train.steps={STEPS[folder]}", *ARMS, *self.common]
        overrides += [path_override(*pair) for pair in paths.items()]
        return Design(overrides, named=[[name, *keys] for name, keys in named.items()], seeds=seeds, **choices)

    def trials(self, **designs: Design) -> dict[str, Any]:
        """What `hdtrain trial` does for each, but with several runs at a time."""
        arms = {name: make_arms(design) for name, design in designs.items()}
        runs = {run.config.run.dir: run for each in arms.values() for arm in each for run in arm.runs.values()}
        unfinished = [run for run in runs.values() if not is_finished(run.config)]
        with ThreadPoolExecutor(self.workers) as pool:
            longest_first = sorted(unfinished, key=lambda run: -run.flops)
            list(pool.map(lambda run: self.hdtrain("train", *run.overrides), longest_first))
        verdicts = {name: judge(each) for name, each in arms.items()}
        for name, verdict in verdicts.items():
            (self.root / f"{name}.json").write_text(as_json(verdict))
        return verdicts

    def repetition(self, seed: int) -> Design:
        """On so little text that n=1 must read it `REPEATS` times to use the FLOPs of n=4."""
        whole = self.design([seed], {}, "repeats", equal_flops=True)
        write_start(self.text, make_arms(whole)[-1].first.tokens / REPEATS)
        return replace(whole, overrides=[*whole.overrides, path_override("data.train", self.text / "short.jsonl")])

    def distillation(self, seed: int) -> Design:
        """n=1 learns from the finished n=4 of its seed, for as many steps as n=1 trains alone."""
        teacher = path_override("distill.teacher", self.root / "arms" / f"n4-seed{seed}" / "hd4")
        return self.design([seed], {"student": ["stage.streams=1", "train.objective=distill", teacher]})

    def probe(self, arm: str, seed: int) -> None:
        model, output = self.root / "arms" / f"{arm}-seed{seed}" / "hd4", self.root / "probes" / arm
        # No longer than the sequences that the model has seen.
        starts = [json.loads(line)["text"][:130] for line in (self.text / "valid.jsonl").read_text().splitlines()]
        (self.root / "probed.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in starts))
        self.hdtrain("probe", model, self.root / "probed.jsonl", "--output", output)

    def run(self) -> dict[str, Any]:
        write_text(self.text)
        self.train_base()
        first, others = SEEDS[:1], SEEDS[1:]
        verdicts = self.trials(
            main=self.design(SEEDS, CHAINS),
            repetition=self.repetition(first[0]),
            search=self.design(first, RECIPES | CONTROLS, equal_flops=True),
            shared=self.design(first, SHARED),
            fewer_weights=self.design(first, FEWER_WEIGHTS),
            streams=self.design(first, {}, "short-arms", streams=(1, 2, 4, 8)),
            ablations=self.design(first, ABLATIONS, "short-arms"),
        )
        verdicts |= self.trials(distillation=self.distillation(first[0]))
        gaps = {each["arm"]: each["gap"] for each in verdicts["search"]["comparisons"]}
        best = min(RECIPES, key=lambda recipe: gaps[recipe])
        if gaps[best] <= WINNING_GAIN * gaps["n4"]:
            verdicts |= self.trials(confirmation=self.design(others, {best: RECIPES[best]}))
            self.probe(best, others[0])
        best = min(SHARED, key={each["arm"]: each["gap"] for each in verdicts["shared"]["comparisons"]}.__getitem__)
        arm = {best: ["stage.streams=4", *SHARED[best]]}
        verdicts |= self.trials(shared_confirmation=self.design(others, arm, streams=(1,), equal_flops=True))
        self.probe("n4", others[0])
        return verdicts


def table(name: str, verdict: dict[str, Any]) -> Iterator[str]:
    yield f"\n{name}, seeds {', '.join(map(str, verdict['seeds']))}\n"
    yield "| Arm | FLOPs | Loss | Against n=1 | 95% interval | By seed | Trend | Similarity |"
    yield "|---|---:|---:|---:|---|---|---|---:|"
    yield f"| {verdict['control']} | 1.0× | {verdict['arms'][0]['valid_loss']:.4f} | | | | | |"
    for arm, each in zip(verdict["arms"][1:], verdict["comparisons"], strict=True):
        cells = [
            *(arm["name"], f"{arm['flops_over_control']:.1f}×", f"{arm['valid_loss']:.4f}", f"{each['gap']:+.4f}"),
            "{:+.4f} to {:+.4f}".format(*each["interval"]),
            ", ".join(f"{gap:+.4f}" for gap in each["gap_by_seed"]),
            each["trend"],
            "" if each["stream_similarity"] is None else f"{each['stream_similarity']:.2f}",
        ]
        yield f"| {' | '.join(cells)} |"


def draw(verdicts: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    gaps: dict[int, dict[str, float]] = {seed: {} for seed in SEEDS}
    for verdict in (verdicts[name] for name in ("main", "search", "confirmation") if name in verdicts):
        for each in verdict["comparisons"]:
            for seed, gap in zip(verdict["seeds"], each["gap_by_seed"], strict=True):
                gaps[seed][each["arm"]] = gap
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for seed, of_arm in gaps.items():
        axes.plot(list(of_arm.values()), list(of_arm), "o", alpha=0.7, label=f"seed {seed}")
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
    results = Study(options.folder.resolve(), options.workers).run()
    print("\n".join(line for name, result in results.items() for line in table(name, result)))
    if options.figure:
        draw(results, options.figure)
