"""The mean of a stage's last checkpoints, as a model to export."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from hdtrain.checkpoint.manifest import Manifest, checkpoint_step, checkpoints, newest_manifest
from hdtrain.checkpoint.reader import MASTER, WEIGHTS, Checkpoint
from hdtrain.distributed.placement import SliceIndex, TensorSource
from hdtrain.errors import UserError, require
from hdtrain.spec.lora import A, B
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.training.changes import changed_model, listed

log = logging.getLogger(__name__)

_UNLIKE = "{} and {} cannot be averaged: {}. Move the stray one out of the stage."


@dataclass(frozen=True)
class Mean:
    """Of master weights with their adapters merged. It is a running mean, so a frozen tensor keeps its bits."""

    members: Sequence[Checkpoint]

    def read(self, key: str, index: SliceIndex) -> Tensor:
        first, *others = (member.section(MASTER) for member in self.members)
        mean = first.read(key, index).float()
        for count, other in enumerate(others, 2):
            mean -= other.read(key, index).float().neg_().add_(mean).div_(count)
        return mean


@dataclass(frozen=True)
class MeanByDefinition:
    """For the export's check: it shares neither the averaging nor the merging with `Mean`."""

    members: Sequence[Checkpoint]

    def read(self, key: str, index: SliceIndex) -> Tensor:
        total = torch.zeros([part.stop - part.start for part in index])
        for member in self.members:
            stored, lora = member.section(MASTER, merged=False), member.manifest.config.lora
            total += stored.read(key, index)
            if member.has(WEIGHTS + key + A):
                (rows, columns), ranks = index, slice(0, lora.rank)
                b, a = stored.read(key + B, (rows, ranks)), stored.read(key + A, (ranks, columns))
                total += lora.scale * b.float() @ a.float()
        return total.div_(len(self.members))


@dataclass(frozen=True, kw_only=True)
class AveragedModel(StoredModel):
    """In all but its values it is the newest of `members`."""

    members: Sequence[Checkpoint]

    @property
    def steps(self) -> list[int]:
        return [member.manifest.progress.step for member in self.members]

    @property
    def masters(self) -> TensorSource:
        return Mean(self.members)

    def weights_for(self, dtype: torch.dtype) -> TensorSource:
        return super().weights_for(dtype) if dtype != torch.float32 and self.has_small_update else self.masters

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        super().verify(rank, ranks)
        for other in (open_checkpoint(member.folder) for member in self.members[:-1]):
            other.verify(rank, ranks)
            vocabularies = {each.tokenizer and each.tokenizer.vocabulary_fingerprint for each in (other, self)}
            require(len(vocabularies) == 1, _UNLIKE.format(other.name, self.name, "their vocabularies differ"))


def averaged(newest: StoredModel, count: int) -> StoredModel:
    """`newest` was named by its stage, or is a step of an unfinished one: then the average ends there."""
    require(isinstance(count, int) and count >= 1, f"--average is {count!r}. Give a number of checkpoints from 1 up.")
    no_stage = f"--average takes a stage's folder, such as runs/default/hd4, and {newest.name} is none."
    if newest.checkpoint is None:
        raise UserError(no_stage)
    stage, saved = newest.folder.parent, newest.checkpoint.manifest
    is_in_stage = stage.resolve().name == saved.config.stage.name and newest.folder in checkpoints(stage)
    require(newest.named_by_stage or (is_in_stage and not newest_manifest(stage).finished), no_stage)
    earlier = [folder for folder in checkpoints(stage) if checkpoint_step(folder) < checkpoint_step(newest.folder)]
    require(
        count <= len(earlier) + 1,
        f"--average is {count}, but {stage} has only {', '.join(each.name for each in [*earlier, newest.folder])}. "
        f"To keep more, train with checkpoint.keep={count}; checkpoint.every sets the steps between them.",
    )
    if count == 1:
        return newest
    members = [*map(Checkpoint, earlier[1 - count :]), newest.checkpoint]
    for other in members[:-1]:
        unlike = _difference(other.manifest, saved)
        require(not unlike, _UNLIKE.format(other.folder, newest.name, unlike))
    model = AveragedModel(**{each.name: getattr(newest, each.name) for each in fields(StoredModel)}, members=members)
    log.info("Averaging steps %s of %s", ", ".join(map(str, model.steps)), stage)
    return model


def _difference(old: Manifest, new: Manifest) -> str | None:
    if changes := changed_model(old.config, new.config):
        return listed(changes)
    # Earlier releases recorded neither.
    starts = [(old.progress.base, new.progress.base), (old.progress.lineage, new.progress.lineage)]
    return "they began from different weights" if any(one and other and one != other for one, other in starts) else None
