"""The one way in which training starts, whether afresh, after growth, on a resume or when frozen parts thaw."""

from collections.abc import Sequence

import torch

from hdtrain.checkpoint.state import frozen_slices, restore
from hdtrain.checkpoint.writer import CheckpointWriter
from hdtrain.config.schema import Config
from hdtrain.distributed.placement import first_key, free_values
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import make_plan
from hdtrain.model.model import HiddenDecodingModel
from hdtrain.objectives.base import NEXT_TOKEN, Objective
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from hdtrain.training.initial_state import InitialState
from hdtrain.training.reference import ReferenceModel


class Modules:
    """A stage's model and its reference, with no values yet. Use them inside `world.layout`."""

    def __init__(self, config: Config, execution: Execution, reference: ReferenceModel | None = None) -> None:
        self._reference = reference
        self._reference_chunks = reference.build(config, execution) if reference else []
        plan = make_plan(config.model, config.hd, config.stage.streams)
        self.chunks = build_chunks(plan, execution, config.data.seq_len, None, config.lora)

    def start(self, state: InitialState, micro_batch: int, objective: Objective = NEXT_TOKEN) -> Trainer:
        """Fills them. They may start again once that trainer's optimizer is released, and keep a user's hooks."""
        parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        for parameter in parameters:
            if state.trainable.trains(first_key(parameter)):
                free_values(parameter)  # else the device would hold it twice, while DDP moves it into its buffer
        torch.cuda.empty_cache()
        optim = state.config.optim
        trainer = Trainer(
            self.chunks, optim, micro_batch, objective, self._reference_chunks, state.trainable, state.steps
        )
        restore(self.chunks, trainer.optimizer, state.masters, state.state_of)
        if self._reference:
            never_trained = [each for each in parameters if not state.ever_trainable.trains(first_key(each))]
            self._reference.load(self._reference_chunks, never_trained)
        return trainer


def save_frozen(state: InitialState, chunks: Sequence[HiddenDecodingModel], writer: CheckpointWriter) -> None:
    """Once for each start: all its checkpoints share those files."""
    if checkpoint := state.with_the_same_frozen:
        writer.take_frozen_from(checkpoint)
    else:
        writer.write_frozen(frozen_slices(chunks, state.kept_on_disk))


def build_trainer(config: Config, execution: Execution, micro_batch: int) -> Trainer:
    """From scratch, for the next-token loss."""
    return Modules(config, execution).start(InitialState(config, execution, None), micro_batch)
