"""The model that an objective runs beside the one that trains: DPO's reference, or a teacher."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import cache_folder
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.distributed import world
from hdtrain.distributed.placement import fill_tensor, first_key, free_values, placed_buffers
from hdtrain.distributed.settings import Execution
from hdtrain.doctor.startup import checked_execution
from hdtrain.errors import UserError, require
from hdtrain.method.plan import make_plan
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.objectives.base import Objective
from hdtrain.partition.reference import ReferencePlan
from hdtrain.step.pipeline import build_chunks
from hdtrain.stored import StoredModel, open_finished


@dataclass(frozen=True)
class ReferenceModel:
    stored: StoredModel
    planned: ReferencePlan

    def __str__(self) -> str:
        return f"{self.planned.key} ({self.stored.name})"

    def check_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """One of the two may have more tokens, as a chat model often has than its base."""
        if tokenizer is None or (own := self.stored.tokenizer) is None:
            return
        for token, (ours, theirs) in enumerate(zip(tokenizer.token_bytes, own.token_bytes, strict=False)):
            require(
                ours == theirs,
                f"{self} has another vocabulary than the model that trains: the id {token} is {theirs!r} there, "
                f"and {ours!r} here. Choose one with the same tokenizer.",
            )

    def check_added_tokens(self, tokenizer: Tokenizer | None, first_size: int | None) -> None:
        """Its spare rows would take them in silence. `first_size` is the tokenizer's before any run added to it."""
        if tokenizer and first_size and tokenizer.size > first_size:
            _check_learnt(self.stored, self.planned.key, tokenizer.size - 1)

    def verified_fingerprint(self) -> str:
        """Every rank calls this."""
        world.together(lambda: self.stored.verify(dist.get_rank(), dist.get_world_size()))
        return self.stored.fingerprint(world.shared_out)

    def build(self, config: Config, execution: Execution) -> list[HiddenDecodingModel]:
        """With no weights yet: see `load`. Call inside `world.layout`. `execution` is the trained model's."""
        own, plan = self.planned.config(config), self.planned.plan
        if own.model != config.model:  # it may need other kernels
            execution = checked_execution(replace(own, stage=replace(own.stage, name=self.planned.key)))
        execution = replace(execution, parallel=own.parallel, float32=self.stored.float32)
        chunks = build_chunks(plan, execution, config.data.seq_len, None)
        for chunk in chunks:
            for parameter in chunk.eval().requires_grad_(False).parameters():
                free_values(parameter)
        return chunks

    def load(self, chunks: Sequence[HiddenDecodingModel], never_trained: Iterable[Tensor]) -> None:
        """It shares the memory of those of the trained model's weights that are equal to its own."""
        twins = {_identity(weight): weight for weight in never_trained}
        for chunk in chunks:
            for buffer in placed_buffers(chunk):
                fill_tensor(buffer, self.stored.weights)
            for parameter in chunk.parameters():
                parameter.data = parameter.new_empty(parameter.shape)
                fill_tensor(parameter, self.stored.weights_for(parameter.dtype))
                if (twin := twins.get(_identity(parameter))) is not None and torch.equal(twin, parameter):
                    parameter.data = twin.data


def _check_learnt(stored: StoredModel, key: str, token: int) -> None:
    require(
        token < (stored.tokenizer.size if stored.tokenizer else stored.model.vocab),
        f"The model that trains has new tokens, such as the id {token}, which {key} ({stored.name}) never learnt. "
        "Teach them to that model first, in a stage such as sft with the same data.tokenizer, or add none.",
    )


def _identity(weight: Tensor) -> tuple[str, torch.dtype]:
    return first_key(weight), weight.dtype


def open_reference(config: Config, objective: Objective) -> ReferenceModel | None:
    """This reads its configuration alone."""
    if (named := objective.reference_model(config)) is None:
        return None
    key, name = named
    if name is None:
        raise UserError(f"train.objective={config.train.objective} needs a reference model. Name it: {key}=MODEL.")
    stored = open_finished(name, key, cache_folder(config))
    vocab = config.model.vocab
    if first_new := config.chain.first_new_token:
        _check_learnt(stored, key, first_new)
    require(
        stored.model.vocab >= vocab,
        f"{key} has {stored.model.vocab:,} ids, but the model that trains has {vocab:,}. It needs all of those.",
    )
    # Sizes of one family pad their vocabulary differently. The ids that only the reference model has are left out.
    model = replace(stored.model, vocab=vocab)
    hd = replace(stored.hd, skip=True, supervise="final" if stored.hd.supervise == "all" else stored.hd.supervise)
    keeps_hidden_states = type(objective).keep is not Objective.keep
    is_the_base = name == config.init.checkpoint and stored.streams == config.stage.streams
    return ReferenceModel(
        stored, ReferencePlan(key, make_plan(model, hd, stored.streams), keeps_hidden_states, is_the_base)
    )
