"""The disk that a stage's checkpoints take, from its configuration alone."""

from typing import NamedTuple

from hdtrain.config.durability import KEEP
from hdtrain.config.schema import Config
from hdtrain.spec.part import FLOAT32
from hdtrain.spec.tensors import tensor_specs
from hdtrain.spec.trainable import Trainable


class CheckpointSize(NamedTuple):
    """Bytes of tensors."""

    written: int  # by every save
    frozen: int  # written once, and then linked

    @property
    def total(self) -> int:
        return self.written + self.frozen


def checkpoint_size(config: Config, width: int) -> CheckpointSize:
    """Once all has thawed that ever will. `width` is the bytes of a weight: 4 in fp32, or else 2."""
    trainable, master = Trainable.of(config), FLOAT32 * (width < FLOAT32)
    written = frozen = 0
    for key, spec in trainable.with_adapters(tensor_specs(config.model, config.stage.streams)).items():
        if spec.trained and trainable.trains(key):
            moments = 1 if config.optim.name == "muon" and spec.is_linear else 2
            written += spec.size * (width + master + moments * FLOAT32)
        else:
            frozen += spec.size * width
    return CheckpointSize(written, frozen)


def kept_checkpoints(config: Config) -> int:
    """The most that the stage keeps: the newest, and the milestones. One more exists while it is written."""
    policy, steps = config.checkpoint, config.steps
    regular = (steps - 1) // policy.milestone_every if policy.milestone_every and steps else 0
    named = {step for step in policy.milestones if step < steps and step % (policy.milestone_every or steps)}
    return min(max(1, steps), (policy.keep or KEEP) + regular + len(named))


def kept_size(config: Config, width: int) -> int:
    size = checkpoint_size(config, width)
    return kept_checkpoints(config) * size.written + size.frozen
