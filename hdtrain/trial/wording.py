"""The content of trial.json, in words."""

from collections.abc import Iterator
from typing import Any

from hdtrain.trial import statistics
from hdtrain.trial.verdict import TOO_SHORT


def in_words(result: dict[str, Any]) -> Iterator[str]:
    held, seeds = result["held_out"], len(result["seeds"])
    yield (
        f"Validation loss in nats, on the same {held['sequences']:,} held-out sequences ({held['tokens']:,} tokens); "
        f"{seeds} seed{'s' * (seeds > 1)}."
    )
    if result["pairs"]:
        yield "That is the next-token loss of the chosen answers, which DPO may raise. Judge by the accuracy too."
    width = max(len(arm["name"]) for arm in result["arms"])
    for arm in result["arms"]:
        yield f"  {arm['name']:{width}}  {_outcome(arm)}"
    for each in result["comparisons"]:
        yield from verdict_in_words(each, result["control"])
    if each := result["at_equal_flops"]:
        yield from verdict_in_words(each, each["against"])
    if seeds == 1:
        yield "\nOne seed can mislead. Before you commit much time, confirm with --seeds 1,2,3."


def _outcome(arm: dict[str, Any]) -> str:
    if arm["diverged"]:
        return f"diverged ({'; '.join(arm['diverged'])})"
    cost = f", {arm['flops_over_control']:.2f}× the FLOPs" if arm["flops_over_control"] else ""
    of_objective = "".join(f"; {name} {value:.4f}" for name, value in arm["valid_objective"].items())
    return f"{arm['valid_loss']:.4f}  {arm['tokens']:,} tokens{cost}{of_objective}"


def verdict_in_words(each: dict[str, Any], against: str) -> Iterator[str]:
    """It begins with an empty line."""
    unmatched = each.get("unmatched")
    yield f"\n{each['arm']} against {against}: {each['verdict']}{', but the two are not matched' if unmatched else ''}."
    if unmatched:
        yield f"  Not matched: {'; '.join(unmatched)}."
    if each["gap"] is not None:
        yield from (f"  {line}" for line in _reasons(each))


def _reasons(each: dict[str, Any]) -> Iterator[str]:
    if each["interval"]:
        interval = "95% interval {:+.4f} to {:+.4f}".format(*each["interval"])
    else:
        interval = f"no interval, as that takes {statistics.FEWEST_VALIDATIONS} validations or two seeds"
    yield f"Its validation loss less the other's: {each['gap']:+.4f} ({interval})."
    if each.get("flops_ratio"):
        yield f"It used {each['flops_ratio']:.2f}× the FLOPs of the other."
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
        yield "Try again in a new run.dir with a larger budget, more data.valid_sequences or more seeds."
