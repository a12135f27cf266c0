"""All that serves only the run folders of earlier releases, so that their runs go on as they began."""

from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from hdtrain.checkpoint.manifest import DamagedCheckpoint, Manifest, checkpoints, newest_manifest, stage_folder
from hdtrain.config.compose import Draft
from hdtrain.config.convert import differences, flatten
from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import ChainConfig, Config
from hdtrain.hf.config import read_json
from hdtrain.run.origin import Origin
from hdtrain.stored import open_checkpoint

_SAME_LOSS = 1e-3  # of one model on one text, whatever the layout and the kernels
# The values that presets had in release 8af08a6, and their corrections.
_CORRECTED = {
    "model.mirror_layers": (31, 30),
    "model.rope.theta": (1e6, 5e5),
    "model.moe.balance_over": ("sequence", "batch"),
}


def as_the_preset_was(target: Draft) -> list[str]:
    """The overrides with which a run from scratch goes on as it began, if its preset has been corrected since."""
    stages = Path(target.config.run.dir).expanduser().glob("hd*") if target.config.init.checkpoint is None else ()
    for folder in filter(checkpoints, stages):
        with suppress(DamagedCheckpoint):
            changes = differences(newest_manifest(folder).config.model, target.config.model, "model.")
            corrected = (key for key in _CORRECTED.keys() - target.typed_keys if changes.get(key) == _CORRECTED[key])
            return [f"{key}={_CORRECTED[key][0]}" for key in corrected]
    return []


def stored_chain(saved: dict[str, Manifest]) -> ChainConfig:
    """That of the last of a run's stages. Up to 8af08a6 a checkpoint had none, so the stages themselves tell."""
    configs = {name: manifest.config for name, manifest in saved.items()}
    newest = next(reversed(configs.values()))
    if newest.chain.steps:
        return newest.chain
    kept = ("data.seq_len", "train.global_batch", "data.valid_sequences", "train.valid_every", "optim.schedule_over")
    return ChainConfig(
        steps={name: config.steps for name, config in configs.items()},
        tokens={name: config.steps * config.step_tokens for name, config in configs.items()},
        defaults={key: attrgetter(key)(newest) for key in (*kept, "lora.train_head")},
    )


class _OriginVersion1(Origin):
    """Its runs keep the RoPE scales that release 53c2618 gave them."""

    def extended_to(self, length: int) -> Origin:
        model, context = self.model, self.context or length
        if length <= context:
            return self
        rope = model.rope
        if rope.scaling == "none":
            rope = replace(rope, scaling="yarn", original_length=context, factor=1.0)
        rope = replace(rope, factor=rope.factor * length / context)
        return self.with_model(replace(model, rope=rope, max_length=length))

    def overridden(self, model: ModelConfig) -> ModelConfig:
        return model


def as_its_release_read_it(recorded: Origin) -> Origin:
    return _OriginVersion1(**vars(recorded)) if recorded.version == 1 else recorded


def origin_from_checkpoints(target: Config, name: str) -> Origin | None:
    """For a run that began before origins were recorded: its first stage stands in, if no key was for that alone."""
    saved = []
    for found in filter(None, map(checkpoints, stage_folder(target).parent.glob("*"))):
        with suppress(DamagedCheckpoint):
            saved.append(open_checkpoint(found[-1]))
    first = min(saved, key=lambda stored: stored.streams, default=None)
    if first is None or first.checkpoint is None:
        return None
    config = first.checkpoint.manifest.config
    own_keys = flatten(config.stages.get(config.stage.name, {}))
    if config.init.checkpoint != name or any(key.startswith(("model.", "hd.", "optim.base_lr")) for key in own_keys):
        return None
    # Any n that divides the first stage's gives the same stages from there on.
    return replace(Origin.of(name, first), streams=first.streams if target.stage.keep_streams else 1)


def with_balance_as_begun(origin: Origin, base: ModelConfig, target: Config) -> Origin:
    """Such a run keeps the balance loss that its release imported from `base`."""
    if (begun := origin_from_checkpoints(target, origin.name)) is None:
        return origin
    moe = replace(base.moe, balance_loss=begun.model.moe.balance_loss, balance_over=begun.model.moe.balance_over)
    return origin.with_model(replace(base, moe=moe))


def have_one_base_by_its_loss(*configs: Config) -> bool:
    """A run of release 53c2618 has no fingerprint of its base, but it has that model's validation loss."""
    files = [stage_folder(config) / "expansion.json" for config in configs]
    measured = (read_json(file)["before"] for file in files if file.is_file())
    losses = [each["valid_loss"] for each in measured if "valid_loss" in each]
    return not losses or max(losses) - min(losses) < _SAME_LOSS


def completed_verdict(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of a trial.json, with the keys that one of release 53c2618 lacks."""
    arms = [{"diverged": [], "valid_objective": {}} | arm for arm in stored["arms"]]
    return {"pairs": False, "at_equal_flops": None} | stored | {"arms": arms}
