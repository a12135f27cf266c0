"""What a run took from init.checkpoint. The run keeps it, and so goes on if that model moves or changes."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.config.schema import Config
from hdtrain.errors import UserError, require
from hdtrain.stored import StoredModel

VERSION = 1
FILE = ".origin.json"
TRAINED_MODEL_LR = 5e-5  # a rate for training from scratch would undo what a model has learnt


@dataclass(frozen=True)
class Origin:
    name: str  # as init.checkpoint gave it
    streams: int
    inherited: dict[str, Any]  # keys, still open to overrides
    context: int | None = None  # that the model was made for, or else trained at

    @classmethod
    def of(cls, name: str, base: StoredModel) -> "Origin":
        base_lr = base.checkpoint.manifest.config.optim.base_lr if base.checkpoint else TRAINED_MODEL_LR
        hd = {key: value for key, value in asdict(base.hd).items() if key != "skip"}
        inherited = {"model": asdict(base.model), "hd": hd, "optim": {"base_lr": base_lr}}
        return cls(name, base.streams, inherited, max(base.model.max_length or 0, base.trained_length or 0) or None)

    def extended_to(self, length: int) -> dict[str, Any]:
        """`inherited`, for a longer context. A model with a rule of scaling keeps it, and any other gets YaRN."""
        model, context = self.inherited["model"], self.context or length
        if length <= context:
            return self.inherited
        rope = model["rope"]
        if rope["scaling"] == "none":
            rope = rope | {"scaling": "yarn", "original_length": context, "factor": 1.0}
        rope = rope | {"factor": rope["factor"] * length / context}
        return self.inherited | {"model": model | {"rope": rope, "max_length": length}}

    def write(self, run_dir: Path) -> None:
        partial = run_dir / f"{FILE}.partial"
        partial.write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=1) + "\n")
        partial.replace(run_dir / FILE)


def recorded_origin(config: Config) -> Origin | None:
    """That of the run which `config` continues, if the run has a checkpoint of its own to go on from."""
    path = Path(config.run.dir).expanduser() / FILE
    if not path.is_file() or not any(map(checkpoints, path.parent.iterdir())):
        return None
    try:
        values = json.loads(path.read_bytes())
        require(values.pop("version") <= VERSION, f"{path} is from a later release. Upgrade hdtrain.")
        origin = Origin(**values)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. Delete it, and init.checkpoint is read again.") from error
    return origin if origin.name == config.init.checkpoint else None
