"""Each source, named set and benchmark of a run, against the value of its base."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from hdtrain.report.runs import Run

LOSS, BITS, BENCHMARK = PREFIXES = "valid_loss/", "valid_bpb/", "eval/"
_LOWER_IS_BETTER = re.compile(r"^valid_|(perplexity|bits_per_byte|brier_score)[^/]*$")


@dataclass(frozen=True)
class Change:
    base: float
    newest: float
    size: float
    is_worse: bool

    def __str__(self) -> str:
        return f"{self.base:.4f} → {self.newest:.4f} ({self.size:+z.4f})"


def measures(runs: Sequence[Run]) -> dict[str, str]:
    """The name and the caption of each. Text is in bits per byte where it can be, which holds across tokenizers."""
    names, found = dict.fromkeys(name for run in runs for name in run.names()), dict[str, str]()
    for name in (name for name in names if name == "valid_loss" or name.startswith(LOSS)):
        bits, text = name.replace("loss", "bpb", 1), name.partition("/")[2] or "All held-out text"
        has_bits = any(stage.validation(bits) is not None for run in runs for stage in run.stages)
        found |= {bits: f"{text}, bits per byte"} if has_bits else {name: f"{text}, loss"}
    scores = (name for name in names if name.startswith(BENCHMARK) and "stderr" not in name)
    return found | {name: "{0}, {2}".format(*name.removeprefix(BENCHMARK).rpartition("/")) for name in scores}


def change(run: Run, name: str) -> Change | None:
    has_base = run.stages and not run.lacks_its_start and (run.config is None or run.config.init.checkpoint)
    base = run.stages[0].at_expansion("before", name) if has_base else None
    stages = [stage for stage in run.stages if stage.validation(name) is not None]
    if base is None or not stages or (newest := stages[-1].validation(name)) is None:
        return None
    size = newest - base
    for earlier, later in pairwise(() if name.startswith(BENCHMARK) else stages):
        # Both are of one model, so they differ only where the later stage holds out other text.
        if (ended := earlier.validation(name)) and (began := later.at_expansion("before", name)):
            size -= began - ended
    return Change(base, newest, size, round(size if _LOWER_IS_BETTER.search(name) else -size, 4) > 0)


def in_words(runs: Sequence[Run]) -> Iterator[str]:
    """A line for each run that has its base's values."""
    captions = measures(runs)
    for run in runs:
        known = {name: found for name in captions if (found := change(run, name))}
        worse = [(*captions[name].rsplit(", ", 1), each.size) for name, each in known.items() if each.is_worse]
        if worse:
            listed = ", ".join(f"{what} ({size:+.4f} {unit})" for what, unit, size in worse)
            yield f"{run.name} is worse than its base on {listed}."
        elif any(name.startswith(PREFIXES) for name in known):
            yield f"{run.name} is no worse than its base in anything that was measured."
        elif known:
            yield (
                f"{run.name} measured only its own kind of text. To see forgetting, blend in other text, or set "
                "data.valid_sets or eval.tasks."
            )
