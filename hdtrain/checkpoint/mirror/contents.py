"""What of a run's folder belongs in its mirror, and how the two compare."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hdtrain.checkpoint.manifest import MANIFEST, ORIGIN, DamagedCheckpoint, checkpoint_step, checkpoints
from hdtrain.checkpoint.mirror.store import Copy, Saved, parsed
from hdtrain.checkpoint.rollbacks import FILE, Rollback, is_undone

# Beside the checkpoints. The record of rollbacks is first, as it says which of the others count.
RUN_RECORDS = (FILE, ORIGIN)
REVOCABLE = "diverged.json"  # its absence means something
STAGE_RECORDS = (
    "metrics.jsonl",
    "validation.jsonl",
    "expansion.json",
    "expert_load.json",
    "wandb/id",
    ORIGIN,
    REVOCABLE,
)


def run_checkpoints(folder: Path) -> list[Path]:
    return [path for stage in sorted(folder.glob("[!.]*/")) for path in checkpoints(stage)]


def saved_in(folder: Path) -> list[Saved]:
    """The furthest last."""
    found = []
    for path in run_checkpoints(folder):
        with suppress(DamagedCheckpoint, FileNotFoundError):  # it may have been pruned just now
            found.append(parsed(str(path.relative_to(folder)), (path / MANIFEST).read_bytes()))
    return sorted(found, key=lambda saved: saved.position)


def ahead(copies: Sequence[Copy], folder: Path, local: Sequence[Saved], rollbacks: Sequence[Rollback]) -> list[Copy]:
    """The copies of work that the folder has lost. An earlier stage that was deleted is none."""

    def is_further(copy: Copy) -> bool:
        if own := checkpoints(folder / copy.stage):
            return copy.step > checkpoint_step(own[-1])
        return not local or copy.position > local[-1].position

    return [
        copy for copy in copies if copy.is_published and not is_undone(copy.manifest, rollbacks) and is_further(copy)
    ]
