"""What a checkpoint says of itself, and where the checkpoints of a stage are."""

import json
import os
import re
import zlib
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from hdtrain.checkpoint.migrations import stored_config, stored_progress
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require

# 1 has no adapters, and has optimizer state for all weights. 2 knows nothing of its chain, its text or its base.
FORMAT_VERSION = 3
MANIFEST = "hdtrain.json"
TOKENIZER = "tokenizer"
ORIGIN = ".origin.json"  # beside stages or their checkpoints: see run/origin.py
FROZEN = "frozen_"  # begins the name of a file that checkpoints share
PARTIAL = ".partial"  # in a stage's folder: the checkpoint being written, restored or removed
BEGUN = ".copy.json"  # in a mirror: the manifest, written first, which says whose the files of an unfinished copy are
PIN = ".mirroring"  # a file that keeps a checkpoint from being pruned while it is copied


class DamagedCheckpoint(UserError):
    pass


@dataclass(frozen=True)
class Progress:
    step: int = 0  # within the stage
    tokens: int = 0  # within the stage
    total_tokens: int = 0  # over all stages
    optimizer_steps: int = 0
    data: dict[str, Any] = field(default_factory=dict)  # the position of the blend
    total_flops: float = 0.0  # over all stages
    non_finite_in_a_row: int = 0
    recent_norms: list[float] = field(default_factory=list)  # of the stage's gradients, to tell spikes by
    missed_steps: dict[str, int] = field(default_factory=dict)  # of optimizer_steps, by the part that was frozen
    changes: list[str] = field(default_factory=list)  # of the settings that steer training, within the stage
    reference: str | None = None  # the fingerprint of the stage's teacher or reference
    base: str | None = None  # that of the chain's init.checkpoint
    text: list[str] | None = None  # those of the sources in data.train, as the stage last read them
    skipped: list[int] = field(default_factory=list)  # the stage's recent steps that were
    seconds: float = field(default=0.0, compare=False)  # that the stage had trained at the save
    rollbacks: int = 0  # that the run had had
    readings: list[dict[str, Any]] = field(default_factory=list)  # how the stage read its data: see training/batches.py
    lineage: dict[str, Any] | None = field(default=None, compare=False)  # before the stage: see training/lineage.py

    def at_new_stage(self) -> "Progress":
        return replace(
            self, step=0, tokens=0, recent_norms=[], changes=[], reference=None, skipped=[], seconds=0.0, readings=[]
        )


@dataclass(frozen=True)
class Manifest:
    config: Config
    precision: str
    progress: Progress
    files: dict[str, str] = field(default_factory=dict)  # path → checksum
    float32: list[str] = field(default_factory=list)  # patterns of the tensors that were published so
    frozen: list[str] = field(default_factory=list)  # the parts whose files it shares with other checkpoints

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.config.steps

    def write(self, folder: Path) -> None:
        values = {"format": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(values | {"checksum": _own_checksum(values)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return cls.parse(_text(folder), folder)

    @classmethod
    def parse(cls, text: bytes, folder: Path) -> "Manifest":
        values = _checked_values(text, folder)
        try:
            config = deepcopy(_parsed_config(json.dumps(values["config"])))
            progress = Progress(**stored_progress(values["progress"], config))
            later = {name: values[name] for name in ("float32", "frozen") if name in values}
            return cls(config, values["precision"], progress, values["files"], **later)
        except (OmegaConfBaseException, TypeError) as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"{folder} has a setting that this hdtrain lacks ({reason}). Upgrade hdtrain.") from error


@lru_cache(maxsize=32)
def _parsed_config(text: str) -> Config:
    """That is slow, and each pruning reads all manifests of a stage, which mostly have the same."""
    return stored_config(json.loads(text))


def _text(folder: Path) -> bytes:
    try:
        return (folder / MANIFEST).read_bytes()
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{folder / MANIFEST} is missing.") from error


def _checked_values(text: bytes, folder: Path) -> dict[str, Any]:
    try:
        values: dict[str, Any] = json.loads(text)
        if values.pop("checksum") != _own_checksum(values):
            raise ValueError("it does not match its checksum")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedCheckpoint(f"{folder / MANIFEST} is damaged: {error}.") from error
    require(
        values["format"] <= FORMAT_VERSION,
        f"{folder} has checkpoint format {values['format']}, but this hdtrain reads up to {FORMAT_VERSION}. "
        "Upgrade hdtrain.",
    )
    return values


def _own_checksum(values: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(values, sort_keys=True).encode()):08x}"


def checksum(path: Path) -> str:
    """CRC-32 and size: this guards against damage, at the speed of the disk, not against forgery."""
    crc = size = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            crc, size = zlib.crc32(block, crc), size + len(block)
    return f"{crc:08x}:{size}"


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with this rank's share of a checkpoint's files, if anything."""
    try:
        files = _checked_values(_text(folder), folder)["files"]
    except DamagedCheckpoint as error:
        return str(error)
    for name in sorted(files)[rank::ranks]:
        if not (folder / name).is_file():
            return f"{folder / name} is missing."
        if checksum(folder / name) != files[name]:
            return f"{folder / name} is damaged: it does not match its checksum."
    return None


def none_whole(folder: Path, problems: list[str]) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{folder} has no intact checkpoint. {' '.join(problems)} Restore one from a copy, "
        "or move that folder away to train the stage again from its start."
    )


def newest_manifest(folder: Path) -> Manifest:
    """Of a stage that has checkpoints. It passes over damaged manifests, as a resume would."""
    problems = []
    for checkpoint in reversed(checkpoints(folder)):
        try:
            return Manifest.read(checkpoint)
        except DamagedCheckpoint as error:
            problems.append(str(error))
    raise none_whole(folder, problems)


def stage_folder(config: Config) -> Path:
    return Path(config.run.dir).expanduser() / config.stage.name


def checkpoint_name(step: int) -> str:
    return f"step_{step:07d}"


def checkpoint_step(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))


def checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint takes such a name only when it is complete, but its copy in a mirror at once."""
    found = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    whole = (path for path in found if os.path.exists(path / MANIFEST) or not os.path.exists(path / BEGUN))
    return sorted(whole, key=checkpoint_step)
