"""Each arm against the control, and the streams against the arm with their FLOPs."""

import json
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hdtrain.checkpoint.manifest import newest_manifest, stage_folder
from hdtrain.config.recipe import listed_values, recipe_differences
from hdtrain.config.redaction import redacted_override
from hdtrain.errors import UserError, require
from hdtrain.training.monitoring.metrics import DETAILS, whole_lines
from hdtrain.trial import statistics
from hdtrain.trial.arms import Arm, TrialRun
from hdtrain.trial.matching import unasked_differences

VERSION = 1
# Fresh copies of a stream are above 0.99, and streams that pay have been seen at 0.7 to 0.9.
DIFFERENT_BELOW = 0.95
BETTER, WORSE, SAME, TOO_SHORT = "better", "worse", "identical", "too short to tell"
DIVERGED, NO_RIVAL = "diverged", "the other arm diverged"
_OF_THE_BUDGET = ("the steps", "the warm-up steps")


@dataclass(frozen=True)
class Curve:
    """One run's validations, after its first step."""

    shares: np.ndarray  # of the run that was done
    losses: np.ndarray  # [validations, sequences], summed over each
    targets: np.ndarray
    text: str
    similarity: float | None
    flops: float

    @classmethod
    def read(cls, run: TrialRun) -> "Curve":
        lines, done = [], max(0, run.config.chain_steps - sum(each.steps for each in run.stages))  # of deleted stages
        for config in run.stages:
            details = stage_folder(config) / DETAILS
            own = [line for line in whole_lines(details) if line["step"] > 0]
            require(own and own[-1]["step"] == config.steps, f"{details} lacks the last validation.")
            # Where an earlier stage ends, the control has no validation.
            lines += [line | {"step": done + line["step"]} for line in (own if config is run.config else own[:-1])]
            done += config.steps
        last = lines[-1]
        lines = [line for line in lines if line["text"] == last["text"] and None not in line["losses"]]
        shares, losses = np.array([line["step"] for line in lines]) / done, np.array([line["losses"] for line in lines])
        first = next(iter(whole_lines(stage_folder(run.stages[0]) / "metrics.jsonl")))
        of_the_base = first["total_flops"] - first["flops"]
        flops = newest_manifest(stage_folder(run.config)).progress.total_flops - of_the_base
        return cls(shares, losses, np.array(last["targets"]), last["text"], last["stream_similarity"], flops)

    def less(self, control: "Curve") -> np.ndarray:
        """At each validation, against the control's that is nearest in its own schedule."""
        return self.losses - control.losses[np.abs(self.shares[:, None] - control.shares).argmin(1)]


def judge(arms: Sequence[Arm]) -> dict[str, Any]:
    """The content of trial.json. Each run must be finished, or have diverged."""
    curves = {arm.name: [Curve.read(run) for run in arm.runs.values()] for arm in arms if not _divergences(arm)}
    every, control = [curve for of_arm in curves.values() for curve in of_arm], arms[0]
    require(every, "Every arm diverged, so there is no verdict. Lower optim.lr, in a new run.dir.")
    if len({curve.text for curve in every}) > 1:
        raise UserError("The arms were validated on different text. Give them one data.valid, in a new run.dir.")
    rivals = [(arm, longer) for longer in arms for arm in arms if arm.name == longer.has_flops_of]
    return {
        "version": VERSION,
        "control": control.name,
        "seeds": list(control.runs),
        "pairs": control.first.config.data.pairs,
        "held_out": {"sequences": len(every[0].targets), "tokens": int(every[0].targets.sum())},
        "arms": [_of_arm(arm, curves.get(arm.name), curves.get(control.name)) for arm in arms],
        "comparisons": [_compared(arm, control, curves) for arm in arms[1:]],
        "at_equal_flops": next((_compared(arm, longer, curves) for arm, longer in rivals), None),
    }


def _divergences(arm: Arm) -> list[str]:
    found = {seed: run.divergence for seed, run in arm.runs.items()}
    return [f"seed {seed}: {how}" for seed, how in found.items() if how]


def _flops(curves: list[Curve]) -> float:
    return float(np.mean([curve.flops for curve in curves]))


def _of_arm(arm: Arm, curves: list[Curve] | None, control: list[Curve] | None) -> dict[str, Any]:
    config = arm.first.config
    return {
        "name": arm.name,
        "overrides": list(map(redacted_override, arm.own)),
        "streams": config.stage.streams,
        "tokens": arm.first.tokens,
        "flops": curves and _flops(curves),
        "flops_over_control": curves and control and _flops(curves) / _flops(control),
        "valid_loss": curves and float(np.mean([curve.losses[-1].sum() / curve.targets.sum() for curve in curves])),
        "valid_objective": _objective_metrics(arm) if curves else {},
        "runs": [run.config.run.dir for run in arm.runs.values()],
        "diverged": _divergences(arm),
    }


def _objective_metrics(arm: Arm) -> dict[str, float]:
    """At the last validation, as the mean over the seeds."""
    lasts = [deque(whole_lines(stage_folder(run.config) / "metrics.jsonl"), 1)[0] for run in arm.runs.values()]
    finite = (key for key in lasts[0] if all(last.get(key) is not None for last in lasts))
    keys = [key for key in finite if key.startswith("valid_objective/")]
    return {key.partition("/")[2]: float(np.mean([last[key] for last in lasts])) for key in keys}


def _compared(arm: Arm, other: Arm, curves: dict[str, list[Curve]]) -> dict[str, Any]:
    names = {"arm": arm.name, "against": other.name}
    if arm.name not in curves or other.name not in curves:
        return names | {"verdict": NO_RIVAL if arm.name in curves else DIVERGED, "gap": None}

    recipes = recipe_differences([other.first.config, arm.first.config])
    if arm.has_flops_of or other.has_flops_of:
        recipes = {name: values for name, values in recipes.items() if name not in _OF_THE_BUDGET}
    pairs = [(run.config, other.runs[seed].config) for seed, run in arm.runs.items()]
    return {
        **names,
        **measured(curves[arm.name], curves[other.name], is_final=other.has_flops_of == arm.name),
        "recipe_differences": listed_values(recipes),
        "unmatched": list(dict.fromkeys(found for pair in pairs for found in unasked_differences(*pair))),
    }


def measured(curves: list[Curve], control: list[Curve], is_final: bool = False) -> dict[str, Any]:
    """`is_final`: the question is which did more with this budget, and not where more of it would lead."""
    seeds, targets = [mine.less(theirs) for mine, theirs in zip(curves, control, strict=True)], control[0].targets
    gap, growth = statistics.gap(seeds, targets), statistics.growth(seeds, targets)
    by_seed = [float(seed[-1].sum() / targets.sum()) for seed in seeds]
    similarities = [curve.similarity for curve in curves if curve.similarity is not None]
    similarity = float(np.mean(similarities)) if similarities else None
    alike = similarity is not None and similarity >= DIFFERENT_BELOW
    # An arm that lags may only be paying for its expansion.
    may_catch_up = not is_final and (alike or growth.sign < 0)
    verdict = {-1: BETTER, 0: TOO_SHORT, 1: TOO_SHORT if may_catch_up else WORSE}[gap.sign]
    return {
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
        "flops_ratio": _flops(curves) / _flops(control),
    }


def _interval(estimate: statistics.Estimate) -> list[float] | None:
    ends = [estimate.value - estimate.margin, estimate.value + estimate.margin]
    return ends if math.isfinite(estimate.margin) else None


def as_json(result: dict[str, Any]) -> str:
    return json.dumps(result, indent=1) + "\n"
