"""Each arm against the control, as data and in words."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdtrain.checkpoint.manifest import newest_manifest
from hdtrain.config.recipe import listed_values, recipe_differences
from hdtrain.errors import UserError, require
from hdtrain.training.chain import stage_folder
from hdtrain.training.metrics import DETAILS, whole_lines
from hdtrain.trial import statistics
from hdtrain.trial.arms import Arm, TrialRun

VERSION = 1
# Fresh copies of a stream are above 0.99, and streams that pay have been seen at 0.7 to 0.9.
DIFFERENT_BELOW = 0.95
BETTER, WORSE, SAME, TOO_SHORT = "better", "worse", "identical", "too short to tell"


@dataclass(frozen=True)
class Curve:
    """One run's validations, after its first step."""

    shares: np.ndarray  # of the stage that was done
    losses: np.ndarray  # [validations, sequences], summed over each
    targets: np.ndarray
    text: str
    similarity: float | None
    flops: float

    @classmethod
    def read(cls, run: TrialRun) -> "Curve":
        folder = stage_folder(run.config)
        lines = [line for line in whole_lines(folder / DETAILS) if line["step"] > 0]
        require(lines and lines[-1]["step"] == run.config.steps, f"{folder / DETAILS} lacks the last validation.")
        last = lines[-1]
        lines = [line for line in lines if line["text"] == last["text"] and None not in line["losses"]]
        shares = np.array([line["step"] for line in lines]) / run.config.steps
        losses, flops = np.array([line["losses"] for line in lines]), newest_manifest(folder).progress.total_flops
        first = next(iter(whole_lines(folder / "metrics.jsonl")))
        flops -= first["total_flops"] - first["flops"]  # those of the base
        return cls(shares, losses, np.array(last["targets"]), last["text"], last["stream_similarity"], flops)

    def less(self, control: "Curve") -> np.ndarray:
        """At each validation, against the control's that is nearest in its own schedule."""
        return self.losses - control.losses[np.abs(self.shares[:, None] - control.shares).argmin(1)]


def judge(arms: Sequence[Arm]) -> dict[str, Any]:
    """The content of trial.json. All runs must be finished."""
    curves = {arm.name: [Curve.read(run) for run in arm.runs.values()] for arm in arms}
    control, every = curves[arms[0].name], [curve for of_arm in curves.values() for curve in of_arm]
    if len({curve.text for curve in every}) > 1:
        raise UserError("The arms were validated on different text. Give them one data.valid, in a new run.dir.")
    return {
        "version": VERSION,
        "control": arms[0].name,
        "seeds": list(arms[0].runs),
        "held_out": {"sequences": len(control[0].targets), "tokens": int(control[0].targets.sum())},
        "arms": [_of_arm(arm, curves[arm.name], control) for arm in arms],
        "comparisons": [_compared(arm, arms[0], curves[arm.name], control) for arm in arms[1:]],
    }


def _of_arm(arm: Arm, curves: list[Curve], control: list[Curve]) -> dict[str, Any]:
    config = arm.first.config
    return {
        "name": arm.name,
        "overrides": arm.own,
        "streams": config.stage.streams,
        "tokens": config.steps * config.step_tokens,
        "flops": float(np.mean([curve.flops for curve in curves])),
        "flops_over_control": sum(curve.flops for curve in curves) / sum(curve.flops for curve in control),
        "valid_loss": float(np.mean([curve.losses[-1].sum() / curve.targets.sum() for curve in curves])),
        "runs": [run.config.run.dir for run in arm.runs.values()],
    }


def _compared(arm: Arm, control_arm: Arm, curves: list[Curve], control: list[Curve]) -> dict[str, Any]:
    seeds, targets = [mine.less(theirs) for mine, theirs in zip(curves, control, strict=True)], control[0].targets
    gap, growth = statistics.gap(seeds, targets), statistics.growth(seeds, targets)
    by_seed = [float(seed[-1].sum() / targets.sum()) for seed in seeds]
    similarities = [curve.similarity for curve in curves if curve.similarity is not None]
    similarity = float(np.mean(similarities)) if similarities else None
    alike = similarity is not None and similarity >= DIFFERENT_BELOW
    # An arm that lags may only be paying for its expansion.
    may_catch_up = alike or growth.sign < 0
    verdict = {-1: BETTER, 0: TOO_SHORT, 1: TOO_SHORT if may_catch_up else WORSE}[gap.sign]
    return {
        "arm": arm.name,
        "verdict": verdict if any(seed.any() for seed in seeds) else SAME,
        "gap": gap.value,
        "interval": _interval(gap),
        "gap_by_seed": by_seed,
        "spread_over_seeds": float(np.std(by_seed, ddof=1)) if len(by_seed) > 1 else None,
        "change_in_second_half": growth.value,
        "change_interval": _interval(growth),
        "trend": "unclear" if not growth.sign else "growing" if growth.value * gap.value > 0 else "shrinking",
        "stream_similarity": similarity,
        "streams_differ": None if similarity is None else not alike,
        "recipe_differences": listed_values(recipe_differences([control_arm.first.config, arm.first.config])),
    }


def _interval(estimate: statistics.Estimate) -> list[float] | None:
    ends = [estimate.value - estimate.margin, estimate.value + estimate.margin]
    return ends if math.isfinite(estimate.margin) else None


def as_json(result: dict[str, Any]) -> str:
    return json.dumps(result, indent=1) + "\n"


def in_words(result: dict[str, Any]) -> Iterator[str]:
    held, seeds = result["held_out"], len(result["seeds"])
    yield (
        f"Validation loss in nats, on the same {held['sequences']:,} held-out sequences ({held['tokens']:,} tokens); "
        f"{seeds} seed{'s' * (seeds > 1)}."
    )
    width = max(len(arm["name"]) for arm in result["arms"])
    for arm in result["arms"]:
        cost = f"{arm['tokens']:,} tokens, {arm['flops_over_control']:.2f}× the FLOPs"
        yield f"  {arm['name']:{width}}  {arm['valid_loss']:.4f}  {cost}"
    for each in result["comparisons"]:
        yield f"\n{each['arm']} against {result['control']}: {each['verdict']}."
        yield from (f"  {line}" for line in _reasons(each))
    if seeds == 1:
        yield "\nOne seed can mislead. Before you commit much time, confirm with --seeds 1,2,3."


def _reasons(each: dict[str, Any]) -> Iterator[str]:
    if each["interval"]:
        interval = "95% interval {:+.4f} to {:+.4f}".format(*each["interval"])
    else:
        interval = f"no interval, as that takes {statistics.FEWEST_VALIDATIONS} validations or two seeds"
    yield f"Its loss less the control's: {each['gap']:+.4f} ({interval})."
    if each["spread_over_seeds"] is not None:
        by_seed = ", ".join(f"{gap:+.4f}" for gap in each["gap_by_seed"])
        yield f"By seed: {by_seed}; standard deviation {each['spread_over_seeds']:.4f}."
    trend = {"growing": "is still growing", "shrinking": "is shrinking", "unclear": "shows no clear trend"}
    yield f"The gap {trend[each['trend']]}: {each['change_in_second_half']:+.4f} over the second half."
    if each["stream_similarity"] is not None:
        state = "have begun to differ" if each["streams_differ"] else "have not begun to differ"
        yield f"The streams {state}: their lowest similarity in any layer is {each['stream_similarity']:.3f}."
    if each["recipe_differences"]:
        yield f"Their recipes differ in {each['recipe_differences']}."
    if each["verdict"] == TOO_SHORT:
        yield "Try again in a new run.dir with a larger stage.tokens, more data.valid_sequences or more seeds."
