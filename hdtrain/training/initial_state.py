"""What a stage's weights and optimizer state start from: the seed, a base, the stage before, or its own checkpoint."""

import logging
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from hdtrain.checkpoint.reader import MASTER, Checkpoint, state_prefix
from hdtrain.config.schema import Config
from hdtrain.distributed import world
from hdtrain.distributed.placement import TensorSource
from hdtrain.distributed.settings import Execution
from hdtrain.extensions import is_same_class
from hdtrain.hf.export import Cast
from hdtrain.hf.small_update import Rounded
from hdtrain.method.growth import noisy_streams, source_key
from hdtrain.model.initial_weights import (
    NewRows,
    RandomWeights,
    Replicated,
    WithNewAdapters,
    WithNoise,
    WithShiftedRows,
)
from hdtrain.optim.optimizer import ADAM_STATE, NO_STEPS, StepCounts
from hdtrain.spec.lora import adapter_specs, have_same_adapters, is_adapter
from hdtrain.spec.tensors import head_key, is_among_patterns, pattern_of, tensor_specs
from hdtrain.spec.trainable import ADAPTERS, NEW_ROWS, Trainable
from hdtrain.step.trainer import update_rule
from hdtrain.stored import StoredModel

log = logging.getLogger(__name__)


class InitialState:
    """Sources of unsharded tensors, so no layout matters here. `is_reference`: the objective runs `source` too."""

    def __init__(
        self,
        config: Config,
        execution: Execution,
        source: StoredModel | None,
        *,
        is_reference: bool = False,
        new_rows: NewRows | None = None,
        shifts: Mapping[int, Tensor] | None = None,  # of the head's rows
    ) -> None:
        self.config, self._execution, self._source = config, execution, source
        self._checkpoint = checkpoint = source.checkpoint if source else None
        self._new_rows, self._head_shifts = new_rows or NewRows(), shifts or {}
        self._streams = source.streams if source else 1
        self.resumed = checkpoint.manifest if source and checkpoint and source.is_of(config) else None
        self.trainable = Trainable.of(config, step=1 + (self.resumed.progress.step if self.resumed else 0))
        self.ever_trainable = Trainable.of(config)

        self._earlier = earlier = checkpoint.manifest.config if checkpoint else Config()
        self._with_state = checkpoint if is_same_class(earlier.optim.name, config.optim.name) else None
        # A reference can share the frozen weights only if its own adapters are merged into them.
        is_reference = is_reference and not self.resumed
        self._keeps_adapters = have_same_adapters(config.model, earlier.lora, config.lora) and not is_reference
        self._merges = earlier.lora.rank > 0 and not self._keeps_adapters
        # Then it starts with the weights that any other reader gets, and not from master copies.
        self._starts_as_read = (is_reference or self._merges) and source is not None and source.has_small_update

    def describe(self) -> None:
        name = self.config.stage.name
        if count := len(self._new_rows.pieces):
            rows = self.config.model.vocab
            log.info(
                "%s: %s new tokens start from their pieces. Each table has %s rows.", name, f"{count:,}", f"{rows:,}"
            )
        if self._merges:
            log.info("%s: the adapters that it starts from are merged into their weights.", name)
        if self._checkpoint and not self._with_state:
            log.info(
                "%s: the optimizer starts without state, as the one before was %s.", name, self._earlier.optim.name
            )

    @cached_property
    def masters(self) -> TensorSource:
        config, source, seed = self.config, self._source, self.config.train.seed
        weights = self._weights_of(source) if source else RandomWeights(config.model, seed, world.device())
        noisy = noisy_streams(self._streams, config.stage.streams, config.model.tied_head)
        noise = config.train.table_noise
        weights = Replicated(self._new_rows.of_weights(weights), self._streams)
        weights = WithNoise(weights, noisy if noise else (), noise, seed, config.model)
        weights = WithShiftedRows(weights, head_key(config.model), self._head_shifts)
        if not self._checkpoint and not (source and source.precision == "fp32"):
            weights = Cast(weights, self._execution.dtype, self._execution.float32)
        if self._keeps_adapters:
            return weights
        return WithNewAdapters(weights, adapter_specs(tensor_specs(config.model, 1), config.lora), seed)

    def _weights_of(self, source: StoredModel) -> TensorSource:
        """A small update stays in master weights, but for frozen ones and those that must equal a reference."""
        dtype = self._execution.dtype
        if self._starts_as_read or not source.checkpoint:
            return source.weights_for(dtype)
        masters = source.checkpoint.section(MASTER, merged=self._merges)
        if dtype == torch.float32 or self.resumed or self.with_the_same_frozen or not source.has_small_update:
            return masters
        return Rounded(masters, lambda key: self.ever_trainable.trains(key) or pattern_of(key) in source.float32)

    @cached_property
    def _state_prefixes(self) -> list[str]:
        rule = update_rule(self.config.optim)
        return list(map(state_prefix, dict.fromkeys([*ADAM_STATE, *(rule.state_names if rule else ())])))

    def state_of(self, key: str) -> dict[str, TensorSource]:
        """A new embedding table takes its source's state. New adapters, and weights that never trained, have none."""
        checkpoint = self._with_state
        if not checkpoint or (is_adapter(key) and not self._keeps_adapters):
            return {}
        present = (prefix for prefix in self._state_prefixes if checkpoint.has(prefix + source_key(key, self._streams)))
        return {each: Replicated(self._new_rows.of_state(checkpoint.section(each)), self._streams) for each in present}

    @property
    def steps(self) -> StepCounts:
        """A new embedding table has its source's moments, and so its count. What has no moments has missed all."""
        if not self._with_state:
            return NO_STEPS
        progress = self._with_state.manifest.progress
        taken, missed = progress.optimizer_steps, progress.missed_steps
        tables = (f"embedding.{stream}" for stream in range(self.config.stage.streams))
        of_tables = {key: missed.get(source_key(key, self._streams), 0) for key in tables}
        has_new_adapters = self.config.lora.rank > 0 and not self._keeps_adapters
        stateless = self.ever_trainable.frozen_counters + [ADAPTERS] * has_new_adapters
        stateless += [NEW_ROWS] * bool(self._new_rows.pieces)
        return StepCounts(taken, missed | of_tables | dict.fromkeys(stateless, taken))

    @property
    def with_the_same_frozen(self) -> Checkpoint | None:
        """The source, if its files of frozen weights can be this stage's too."""
        if not self._with_state or self._merges or self._starts_as_read:
            return None
        saved = self._with_state.manifest
        is_same = (
            saved.frozen
            and saved.frozen == self.trainable.frozen_counters
            and Trainable.of(saved.config).frozen == self.ever_trainable.frozen
            and saved.precision == self._execution.precision
        )
        return self._with_state if is_same else None

    def kept_on_disk(self, key: str) -> dict[str, TensorSource]:
        """Beside a frozen weight: its state if it will thaw, and the digits that bf16 would lose."""
        thaws, source = self.ever_trainable.trains(key), self._source
        has_master = self._checkpoint and self._checkpoint.has(MASTER + source_key(key, self._streams))
        is_finer = has_master or (source and source.precision == "fp32")
        was_published_in_float32 = is_among_patterns(key, self._execution.float32)
        needs_digits = was_published_in_float32 or (thaws and is_finer)
        kept = self.state_of(key) if thaws else {}
        if needs_digits and self._execution.dtype != torch.float32:
            return {MASTER: self.masters} | kept
        return kept
