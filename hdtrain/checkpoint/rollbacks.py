"""A run's record of its rollbacks: which checkpoints each undid, and which sequences training leaves out.

Sequences are named by their place in the run's stream of data. So they stay out whichever step would read them: after
a rollback to an earlier step, with another batch size, or in a later stage.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from hdtrain.checkpoint.manifest import Manifest
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.files import sync, write_whole

FILE, VERSION = "rollbacks.json", 1  # in run.dir
ASIDE = "rolled-back-"


@dataclass(frozen=True)
class Rollback:
    number: int  # from 1, within the run
    stage: str
    step: int
    later: list[str]  # the stages that it undid whole
    start: int  # the sequences that the run had passed at that step
    batches: int | None = None  # that it leaves out; None changes nothing in that
    end: int | None = None  # of their sequences
    done: bool = False  # whether all that it undid has been set aside

    @property
    def aside(self) -> str:
        """The folder, in that of each stage, of what it undid."""
        return f"{ASIDE}{self.number}"

    @property
    def skipped(self) -> str:
        return f"the {self.batches:,} batch{'es' * (self.batches != 1)} that followed step {self.step} of {self.stage}"

    @property
    def point(self) -> tuple[str, int, int]:
        return self.stage, self.step, self.start

    def covers(self, stage: str, step: int) -> bool:
        return stage in self.later or (stage == self.stage and step > self.step)


def is_undone(saved: Manifest, rollbacks: Sequence[Rollback]) -> bool:
    """Whether a checkpoint, or any copy of it, was rolled back. One that was saved at that step since then was not."""
    stage, progress = saved.config.stage.name, saved.progress
    return any(each.number > progress.rollbacks and each.covers(stage, progress.step) for each in rollbacks)


def skips(rollbacks: Sequence[Rollback], config: Config) -> list[Rollback]:
    """Those that hold for the chain of `config`. Of several from one checkpoint, that is the last."""
    stages = {config.stage.name, *config.chain.steps}
    last = {each.point: each for each in rollbacks if each.batches is not None}
    return [each for each in last.values() if each.batches and not stages.isdisjoint([each.stage, *each.later])]


def left_out(held: Sequence[Rollback]) -> list[range]:
    """The sequences of `skips`."""
    return [range(each.start, each.end or each.start) for each in held]


def parse_rollbacks(content: bytes, name: object) -> list[Rollback]:
    try:
        values = json.loads(content)
        require(values["version"] <= VERSION, f"{name} is from a later release. Upgrade hdtrain.")
        return [Rollback(**each) for each in values["rollbacks"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{name} is damaged. Restore it, such as from the mirror. Without one, delete it and repeat each "
            "`hdtrain rollback --skip` that lies ahead."
        ) from error


def read_rollbacks(run_dir: Path) -> list[Rollback]:
    path = run_dir / FILE
    return parse_rollbacks(path.read_bytes(), path) if path.is_file() else []


def write_rollbacks(run_dir: Path, rollbacks: Sequence[Rollback]) -> None:
    values = {"version": VERSION, "rollbacks": [asdict(each) for each in rollbacks]}
    write_whole(run_dir / FILE, json.dumps(values, indent=1) + "\n")
    sync(run_dir)


def require_settled(run_dir: Path) -> None:
    for each in read_rollbacks(run_dir):
        require(
            each.done,
            f"A rollback of {run_dir} was cut short. Complete it: hdtrain rollback {run_dir / each.stage} "
            f"--to {each.step}",
        )
