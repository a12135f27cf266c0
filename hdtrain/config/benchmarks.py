"""The keys under `eval`."""

from dataclasses import dataclass, field

from hdtrain.config.fields import from_zero, verbatim


@dataclass
class EvalConfig:
    tasks: list[str] = field(default_factory=list)  # lm-evaluation-harness's tasks, groups or tags; none may generate
    every: int | None = from_zero(None)  # steps; 0 is only at a stage's start and end; None goes by their cost
    limit: int | None = None  # only the first so many items of each task
    include_path: str | None = verbatim()  # a folder of your own task files
