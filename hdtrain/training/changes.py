"""A configuration against the one that a checkpoint was trained with. No change of effect is ignored."""

import logging
import math
from pathlib import Path
from typing import Any

from hdtrain.config.convert import differences
from hdtrain.config.fields import declarations
from hdtrain.config.model import ModelConfig
from hdtrain.config.recipe import recipe
from hdtrain.config.resume_rules import MayChange
from hdtrain.config.schema import Config
from hdtrain.errors import UserError
from hdtrain.extensions import is_same_class
from hdtrain.optim.schedule import learning_rate
from hdtrain.stored import StoredModel

log = logging.getLogger(__name__)

Changes = dict[str, tuple[Any, Any]]

_RULES = {key: declared.may_change for key, declared in declarations(Config).items()}
_OF_THE_MODEL = ("model.", "hd.", "init.", "stage.streams")
_BUDGET = ("train.steps", "train.tokens", "train.epochs", "stage.tokens")
_CLASSES = ("train.objective", "data.source", "optim.name")
_OPTIONAL = ("optim.z_loss", "optim.table_lr_factor", "optim.table_weight_decay", "optim.frozen", "lora.rank")


def listed(changes: Changes) -> str:
    return "; ".join(f"{key} {old} → {new}" for key, (old, new) in changes.items())


def _ruled(changes: Changes, *rules: MayChange) -> Changes:
    def rule_of(key: str) -> MayChange:  # the entries of a dictionary have its rule
        return _RULES[key] if key in _RULES else rule_of(key.rpartition(".")[0])

    return {key: change for key, change in changes.items() if rule_of(key) in rules}


def _without(changes: Changes, prefixes: tuple[str, ...]) -> Changes:
    return {key: change for key, change in changes.items() if not key.startswith(prefixes)}


def changed_keys(old: Config, new: Config) -> Changes:
    # What `stages` holds for this stage is already merged into the other keys.
    changes = _without(differences(old, new), ("stages", "run.", "chain."))
    if old.steps == new.steps:
        changes = _without(changes, _BUDGET)
    if new.train.recompute == "auto":  # it gives the values of any setting, and earlier releases stored another
        changes.pop("train.recompute", None)
    before, after = old.init.checkpoint, new.init.checkpoint
    if before and after and Path(before).expanduser().resolve() == Path(after).expanduser().resolve():
        changes.pop("init.checkpoint", None)
    return {key: change for key, change in changes.items() if not (key in _CLASSES and is_same_class(*change))}


def changed_training(old: Config, new: Config) -> Changes:
    """The changes that would have led to other weights."""
    return _ruled(changed_keys(old, new), MayChange.AT_ANY_STEP, MayChange.BETWEEN_STAGES, MayChange.NEVER)


def changed_model(old: Config, new: Config) -> Changes:
    """The changes under which the same weights would compute something else."""
    fixed = _ruled(changed_keys(old, new), MayChange.BETWEEN_STAGES, MayChange.NEVER)
    return {key: change for key, change in fixed.items() if key.startswith(("model.", "hd.", "stage.streams"))}


def check_same_backbone(old: ModelConfig, new: ModelConfig, origin: str) -> None:
    if fixed := _ruled(differences(old, new, "model."), MayChange.NEVER):
        raise UserError(
            f"The weights of {origin} do not fit this model: {listed(fixed)}. Leave these keys as they were."
        )


def check_same_run(old: Config, new: Config, *, same_stage: bool) -> None:
    """Refuses what cannot change within a run, or within a stage."""
    refused = _ruled(changed_keys(old, new), MayChange.NEVER, *[MayChange.BETWEEN_STAGES] * same_stage)
    if not old.chain_steps:  # a run that has only expanded has no schedule yet
        refused.pop("optim.schedule_over", None)
    if refused:
        how = "trains in another way" if _without(refused, _OF_THE_MODEL) == refused else "is another model"
        raise UserError(
            f"{new.run.dir} holds a {old.stage.name} that {how}: {listed(refused)}. "
            "Leave these keys as they were, or choose a new run.dir."
        )


def report_new_function(source: StoredModel, config: Config) -> None:
    """Says so when a stage starts by changing what its source computes, beyond the expansion."""
    changes = differences(source.model, config.model, "model.")
    if source.streams > 1:
        changes |= differences(source.hd, config.hd, "hd.")
    if changes := _ruled(changes, MayChange.BETWEEN_STAGES):
        mirror = " KV-Mirror rewires trained layers." if "model.mirror_layers" in changes else ""
        log.warning("This changes the model, so expect the loss to jump: %s.%s", listed(changes), mirror)


def branch_notes(parent: Config, config: Config) -> list[str]:
    """A run from a checkpoint takes its model, and not how that was trained. So the differences are named."""
    before, after = recipe(parent), recipe(config)
    own = {key: change for key, change in differences(parent, config).items() if key in _OPTIONAL}
    changes = {name: (old, after[name]) for name, old in before.items() if old != after[name]} | own
    return [f"{config.stage.name} does not inherit its parent's recipe: {listed(changes)}"] if changes else []


def learning_rate_note(old: Config, new: Config, step: int) -> str:
    """Where a changed budget or schedule moves the learning rate of a stage that has taken `step` steps.

    `new` is that stage, or the next one in its schedule.
    """
    if step == 0:
        return ""
    end = old.schedule_steps - old.schedule_offset
    last, planned = learning_rate(old, step), learning_rate(old, min(step + 1, end))
    coming = learning_rate(new, step + 1 if new.stage.name == old.stage.name else 1)
    if math.isclose(coming, planned, rel_tol=0.05):
        return ""
    return f"; the learning rate {'jumps back up' if coming > last else 'drops'} from {last:.3g} to {coming:.3g}"
