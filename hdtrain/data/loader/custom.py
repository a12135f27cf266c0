"""Data from the user's own code."""

import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import StageData
from hdtrain.data.sample import NO_TARGET, Sample
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError, require
from hdtrain.files import require_local

POSITION = "custom"  # the key, in a checkpoint's data position, of the next index
MOST_TRIED = 16  # samples


@dataclass(frozen=True)
class DataContext:
    config: Config  # of the stage
    tokenizer: Tokenizer | None

    @property
    def seq_len(self) -> int:
        return self.config.data.seq_len

    def rng(self, index: int) -> np.random.RandomState:
        """The same for an index on every rank, and after every resume."""
        return np.random.RandomState([self.config.train.seed, *divmod(index, 2**32)])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each as a document, with its end token."""
        if self.tokenizer is None:
            raise UserError("The model has no tokenizer, so it cannot read text. Set data.tokenizer.")
        return self.tokenizer.encode(texts, end=True)


class DataSource:
    """Subclass it, and write `sample`. hdtrain shares the indices out, and keeps the position in its checkpoints."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Called for each stage, where data.source names the class."""
        return cls()

    def sample(self, index: int, context: DataContext) -> Sample:
        """The run's `index`th sequence, from 0. It must follow from its arguments alone, or a resume is not exact."""
        raise NotImplementedError(f"{type(self).__name__} must define sample(self, index, context).")

    def validation(self, context: DataContext) -> Iterable[Sample]:
        """Held-out sequences, where data.valid is not set."""
        return ()


class CustomData(StageData):
    def __init__(self, config: Config, tokenizer: Tokenizer | None, source: DataSource) -> None:
        super().__init__(config, tokenizer)
        self._source, self._context, self.name = source, DataContext(config, self.tokenizer), type(source).__name__
        if not config.data.valid:
            held_out = zip(range(config.data.valid_sequences), source.validation(self._context), strict=False)
            self.validation = [self._checked(sample, f"validation, at {at},") for at, sample in held_out]

    def sample(self, index: int) -> Sample:
        return self._checked(self._source.sample(index, self._context), f"sample({index})")

    def blend(self, position: dict[str, Any]) -> "_Indices":
        return _Indices(self, position)

    def check_size(self) -> None:
        """A source has no end. Its first sample shows most mistakes before a model is built."""
        self.sample(0)

    def describe(self, most: int | None = None) -> Iterator[str]:
        yield f"{self.name} makes the data, with {len(self.validation):,} sequences for validation"

    def _checked(self, sample: Sample, call: str) -> Sample:
        where, length, vocab = f"{self.name}.{call}", self._context.seq_len, self._config.model.vocab
        require(isinstance(sample, Sample), f"{where} gave {type(sample).__name__}, not a Sample. Use hdtrain.pack.")
        arrays = {"tokens": sample.tokens, "targets": sample.targets, "real": sample.real, **sample.fields}
        for name, values in arrays.items():
            require(
                isinstance(values, np.ndarray) and values.shape == (length,),
                f"{where} gave {name} of shape {np.shape(values)}, not a NumPy array of data.seq_len={length}.",
            )
        require(
            (sample.tokens.dtype, sample.targets.dtype, sample.real.dtype) == (np.int64, np.int64, bool),
            f"{where} must give tokens and targets as int64, and real as bool.",
        )
        require(
            sum(sample.lengths) == length and min(sample.lengths) > 0,
            f"{where} gave the lengths {sample.lengths}. They must be above 0, and add up to data.seq_len={length}.",
        )
        ids = np.concatenate([sample.tokens, sample.targets[sample.targets != NO_TARGET]])
        for token in (ids.min(), ids.max()):
            require(0 <= token < vocab, f"{where} gave the id {token}, outside the vocabulary of {vocab}.")
        return sample


def needs_tokenizer(config: Config, source: DataSource) -> bool:
    """A source that can make its first samples without one has ids of its own."""
    try:
        data = CustomData(config, None, source)
        for index in range(min(config.train.global_batch, MOST_TRIED)):
            data.sample(index)
    except Exception:  # one with another cause comes again, with the tokenizer
        return True
    return False


class _Indices:
    def __init__(self, data: CustomData, position: dict[str, Any]) -> None:
        self._data, self._start, self._next = data, position, position.get(POSITION, 0)

    def position(self) -> dict[str, Any]:
        return {"drawn": 0, "sources": {}} | self._start | {POSITION: self._next}

    def take(self, count: int, rank: int = 0, ranks: int = 1) -> list[Sample]:
        first, self._next = self._next, self._next + count
        return [self._data.sample(index) for index in range(first + rank, self._next, ranks)]

    def skip(self, count: int) -> None:
        self._next += count

    def next_source(self) -> str:
        return f"{self._data.name}.sample({self._next})"


def write_records(records: Iterable[Any], folder: Path) -> Path:
    """As a JSONL file that is named by its content, so that the same records resume a run. A string is a text."""
    require_local("data.cache_dir, which is in run.dir unless it is set,", folder)
    folder.mkdir(parents=True, exist_ok=True)
    partial, digest = folder / f".records-{uuid.uuid4().hex}.partial", hashlib.sha256()
    try:
        with open(partial, "wb") as file:
            for number, record in enumerate(records, 1):
                try:
                    line = json.dumps({"text": record} if isinstance(record, str) else record, default=_as_list)
                except (TypeError, ValueError) as error:
                    raise UserError(f"Record {number} of `data` cannot be written as JSON: {error}.") from error
                digest.update(encoded := f"{line}\n".encode())
                file.write(encoded)
        path = folder / f"records-{digest.hexdigest()[:16]}.jsonl"
        return path if path.exists() else partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
