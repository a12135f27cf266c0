"""What training minimises."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hdtrain.config.schema import Config
from hdtrain.data.sample import NO_TARGET, Sample, count_targets
from hdtrain.errors import require
from hdtrain.model.batch import Batch, on_device
from hdtrain.model.loss import Logits
from hdtrain.torch_state import torch_restored


class PackedBatch:
    """A micro-batch as an objective sees it: unsharded in every layout, and on the device.

    Tensors are [sequences, length]. Position t is about the token after it, `targets[:, t]`.
    """

    def __init__(self, samples: Sequence[Sample], reference_logprobs: Tensor | None = None) -> None:
        self.samples = samples
        self.reference_logprobs = reference_logprobs  # the reference model's, if the objective `uses_reference`

    @cached_property
    def tokens(self) -> Tensor:
        return on_device(np.stack([sample.tokens for sample in self.samples]))

    @cached_property
    def targets(self) -> Tensor:
        return on_device(np.stack([sample.targets for sample in self.samples]))

    @cached_property
    def loss_mask(self) -> Tensor:
        return self.targets != NO_TARGET

    @cached_property
    def fields(self) -> dict[str, Tensor]:
        """Those of the samples. All samples have the same."""
        names = self.samples[0].fields
        return {name: on_device(np.stack([sample.fields[name] for sample in self.samples])) for name in names}

    def document_sums(self, values: Tensor) -> Tensor:
        """[sequences, length] → [documents] in float64, in order. Padding is no document."""
        index, count = self._document_index
        sums = values.new_zeros(count + 1, dtype=torch.float64)
        return sums.index_add(0, index, values.flatten().double())[:count]

    @cached_property
    def _document_index(self) -> tuple[Tensor, int]:
        lengths = np.concatenate([sample.lengths for sample in self.samples])
        is_real = np.concatenate([sample.real for sample in self.samples])[np.cumsum(lengths) - lengths]
        count = int(is_real.sum())
        return on_device(np.repeat(np.where(is_real, np.cumsum(is_real) - 1, count), lengths)), count


class HeadResult(NamedTuple):
    loss: Tensor  # only its gradient is used
    sums: Tensor  # float64: this context-parallel rank's part of the loss and of each of the `metrics`
    logprobs: Tensor  # [tokens]: of the targets, or 0


class Objective:
    """Subclass it, and write `loss`. A step divides the sum over all its sequences by the sum of their `count`."""

    metrics: Sequence[str] = ()  # further keys of what `loss` returns. They are summed and divided like the loss
    uses_reference = False  # run train.reference too, for `batch.reference_logprobs`
    updates_expert_bias = True

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Called for each stage, where train.objective names the class. `config.custom` holds your own keys."""
        return cls()

    def loss(self, logprobs: Tensor, batch: PackedBatch) -> Tensor | dict[str, Tensor]:
        """The sum over the batch's sequences, or a dict of it as "loss" and of the `metrics`.

        `logprobs` is [sequences, length]: the final stream's log-probability of each target, and 0 where there is none.
        """
        raise NotImplementedError(f"{type(self).__name__} must define loss(self, logprobs, batch).")

    def count(self, sample: Sample) -> int:
        return count_targets(sample)

    def check(self, config: Config) -> None:
        """Raises UserError for keys that this objective cannot train with, before anything is built."""
        require(
            not config.optim.z_loss,
            f"optim.z_loss is for the next-token loss, but train.objective is {config.train.objective}. Set it to 0.",
        )

    def reference_model(self, config: Config) -> tuple[str, str | None] | None:
        """The key and the name of the model that sees each batch first, if there is one."""
        return ("train.reference", config.train.reference or config.init.checkpoint) if self.uses_reference else None

    def keep(self, logits: Logits, batch: Batch) -> Any:
        """What `at_head` needs of the reference model's logits. It becomes `batch.of_reference`."""
        return batch.unsharded(logits.logprobs())

    def at_head(self, logits: Logits, batch: Batch) -> HeadResult:
        """The head runs twice, as no logits are kept: for the log-probabilities, then with the weight of each."""
        logprobs, with_grad = logits.logprobs(), torch.is_grad_enabled()
        unsharded = batch.unsharded(logprobs).detach().requires_grad_(with_grad)
        with torch_restored():
            values = self._values(self.loss(unsharded, PackedBatch(batch.samples, batch.of_reference)))
        sums = torch.stack([value.detach().double() for value in values]) * batch.is_first_shard
        if not with_grad:
            return HeadResult(values[0], sums, logprobs)
        require(values[0].requires_grad, f"The loss of {type(self).__name__} does not depend on `logprobs`.")
        (gradient,) = torch.autograd.grad(values[0], unsharded)
        weights = torch.where(batch.supervised, -batch.own_shard(gradient), 0)
        return HeadResult(logits.weighted_loss(weights), sums, logprobs)

    def _values(self, returned: Tensor | dict[str, Tensor]) -> list[Tensor]:
        named, names = returned if isinstance(returned, dict) else {"loss": returned}, ["loss", *self.metrics]
        method = f"{type(self).__name__}.loss"
        require(
            named.keys() == set(names),
            f"{method} returned {list(named)}, but must return {names}: the loss, and what `metrics` lists.",
        )
        for name, value in named.items():
            is_scalar = isinstance(value, Tensor) and value.dim() == 0
            require(is_scalar, f"The {name} from {method} must be one tensor of shape []: the sum over the batch.")
        return [named[name] for name in names]


class NextToken(Objective):
    """Every target has the same weight, so the head needs one pass."""

    def check(self, config: Config) -> None:
        require(
            not config.data.pairs,
            "data.pairs is true, so the next-token loss would learn the rejected answers too. Use +stage=dpo.",
        )

    def at_head(self, logits: Logits, batch: Batch) -> HeadResult:
        loss, logprobs = logits.next_token_loss()
        return HeadResult(loss, -logprobs.sum(0, keepdim=True, dtype=torch.float64), logprobs)


NEXT_TOKEN = NextToken()
