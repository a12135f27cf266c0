"""Weights that come from no file: seeded random ones, and those of a model with fewer streams or tokens."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.distributed.placement import SliceIndex, TensorSource
from hdtrain.method.growth import source_key
from hdtrain.spec.lora import A, is_adapter
from hdtrain.spec.part import Specs
from hdtrain.spec.tensors import has_token_rows, tensor_specs

NOISE_ROWS = 1024  # of a table, drawn at a time
_ROWS_AT_ONCE = 8192
# A new row of the head goes this far from its pieces to the average row. Else thousands would take real probability.
TOWARDS_AVERAGE = 0.25
DECAY_RATES = 0.01, 16  # of a fresh recurrent layer's heads, as in Transformers' DeltaNet


class RandomWeights:
    """A fresh model of one stream. Each tensor depends on the seed and its own name, never on the layout.

    It is drawn on `device`, as a host takes minutes for billions of weights. So it also depends on the kind of device.
    """

    def __init__(self, model: ModelConfig, seed: int, device: torch.device) -> None:
        self._model, self._seed, self._device = model, seed, device
        self._specs = tensor_specs(model, streams=1)

    def read(self, key: str, index: SliceIndex) -> Tensor:
        spec, std = self._specs[key], self._model.init_std
        whole = torch.empty(spec.shape, device=self._device)
        if spec.init in ("zeros", "ones"):
            return whole.fill_(spec.init == "ones")[index]
        generator = torch.Generator(self._device).manual_seed(_seed_of(f"{self._seed}/{key}"))
        if spec.init == "decay":
            return whole.uniform_(*DECAY_RATES, generator=generator).log_()[index]
        if spec.init == "residual":
            std /= (2 * self._model.layers) ** 0.5  # keeps the residual's variance independent of the depth
        return whole.normal_(std=std, generator=generator)[index]


@dataclass(frozen=True)
class Replicated:
    """`source`, which has `streams` embedding tables, with those repeated in a cycle."""

    source: TensorSource
    streams: int

    def read(self, key: str, index: SliceIndex) -> Tensor:
        return self.source.read(source_key(key, self.streams), index)


@dataclass(frozen=True)
class NewRows:
    """Of each table and the head: a new token's is the mean of its pieces' rows there."""

    old_rows: int = 0  # that the source has, with any spare ones
    pieces: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by new token, the old ones that spell it
    head: str = "head"  # its key

    def of_weights(self, source: TensorSource) -> TensorSource:
        return _WithNewRows(source, self) if self.pieces else source

    def of_state(self, source: TensorSource) -> TensorSource:
        """They have no moments yet."""
        return NewRows(self.old_rows, dict.fromkeys(self.pieces, ())).of_weights(source)


@dataclass(frozen=True)
class _WithNewRows:
    source: TensorSource
    new: NewRows

    def read(self, key: str, index: SliceIndex) -> Tensor:
        span = range(index[0].start, index[0].stop) if has_token_rows(key) else ()
        if not (tokens := [token for token in self.new.pieces if token in span]):
            return self.source.read(key, index)
        rows, columns = index
        values = torch.zeros(rows.stop - rows.start, columns.stop - columns.start)
        if (kept := min(rows.stop, self.new.old_rows) - rows.start) > 0:
            values[:kept] = self.source.read(key, (slice(rows.start, rows.start + kept), columns))
        if any(self.new.pieces.values()):
            values[[token - rows.start for token in tokens]] = self._from_pieces(key, tokens, columns)
        return values

    def _from_pieces(self, key: str, tokens: list[int], columns: slice) -> Tensor:
        """In float64, so that the result does not depend on how the table is sliced."""
        old = self.source.read(key, (slice(0, min(self.new.pieces)), columns))  # at once: a read loads whole chunks
        spellings = (list(self.new.pieces[token]) for token in tokens)
        means = torch.stack([old[each].double().sum(0) / max(1, len(each)) for each in spellings])
        if key == self.new.head:
            sums = torch.stack([block.double().sum(0) for block in old.split(_ROWS_AT_ONCE)])
            means.lerp_(sums.sum(0) / len(old), TOWARDS_AVERAGE)
        return means.float()


@dataclass(frozen=True)
class WithNoise:
    """`source`, with Gaussian noise on the embeddings of `streams`. It depends on the seed, never on the layout."""

    source: TensorSource
    streams: Collection[int]
    scale: float  # in units of the table's own deviation
    seed: int
    model: ModelConfig
    _deviations: dict[str, float] = field(default_factory=dict)

    def read(self, key: str, index: SliceIndex) -> Tensor:
        values = self.source.read(key, index)
        if key not in {f"embedding.{stream}" for stream in self.streams} or not values.numel():
            return values
        rows, columns = index
        first, shape = rows.start // NOISE_ROWS, (NOISE_ROWS, self.model.hidden)
        runs = range(first, -(-rows.stop // NOISE_ROWS))
        # With the number of noisy tables in the seed, a table that gets noise at two expansions gets new noise.
        generators = (generator_of(f"{self.seed}/{len(self.streams)}/{key}/{run}") for run in runs)
        noise = torch.cat([torch.randn(shape, generator=generator) for generator in generators])
        noise = noise[rows.start - first * NOISE_ROWS :][: len(values), columns]
        return values.float() + self.scale * self._deviation(key) * noise.to(values.device)

    def _deviation(self, key: str) -> float:
        """Of the first rows, which are the commonest tokens'. Every rank can afford to read those."""
        if key not in self._deviations:
            first = self.source.read(key, (slice(0, min(self.model.vocab, 8192)), slice(0, self.model.hidden)))
            self._deviations[key] = first.double().std().item()
        return self._deviations[key]


@dataclass(frozen=True)
class WithShiftedRows:
    source: TensorSource
    key: str
    shifts: Mapping[int, Tensor]  # by row

    def read(self, key: str, index: SliceIndex) -> Tensor:
        values = self.source.read(key, index)
        if key != self.key or not self.shifts:
            return values
        (rows, columns), values = index, values.to(torch.float32, copy=True)
        for row, shift in self.shifts.items():
            if rows.start <= row < rows.stop:
                values[row - rows.start] += shift[columns].to(values.device)
        return values


@dataclass(frozen=True)
class WithNewAdapters:
    """`source`, and adapters that change nothing yet: B is zero, and A is drawn as in PEFT."""

    source: TensorSource
    specs: Specs  # of the adapters
    seed: int

    def read(self, key: str, index: SliceIndex) -> Tensor:
        if not is_adapter(key):
            return self.source.read(key, index)
        whole = torch.zeros(self.specs[key].shape)
        if key.endswith(A):
            bound = whole.shape[1] ** -0.5
            whole.uniform_(-bound, bound, generator=generator_of(f"{self.seed}/{key}"))
        return whole[index]


def generator_of(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(_seed_of(name))


def _seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
