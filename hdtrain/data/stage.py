"""The training and validation data of one stage."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hdtrain.config.schema import Config
from hdtrain.data.blend import Blend
from hdtrain.data.cache import cached_prefix
from hdtrain.data.corpus import Corpus
from hdtrain.data.packing import MOST_HELD_OUT, Packed, Split
from hdtrain.data.prepare import TextEncoder
from hdtrain.data.records import DocumentParser
from hdtrain.data.sample import Sample
from hdtrain.data.sources import Source, parse_sources
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import require

log = logging.getLogger(__name__)


def stage_sources(config: Config) -> tuple[list[Source], list[Source]]:
    """The training and validation sources. Fails if one is missing."""
    data, run_dir = config.data, Path(config.run.dir).expanduser()
    train = parse_sources("data.train", data.train, run_dir)
    return train, parse_sources("data.valid", data.valid, run_dir) if data.valid else []


def _warn_of_overlap(train: Sequence[Source], valid: Sequence[Source]) -> None:
    def paths(source: Source) -> list[Path]:
        return [Path(source.indexed_prefix + ".bin")] if source.indexed_prefix else source.files()

    trained, held = ({path.resolve() for source in sources for path in paths(source)} for sources in (train, valid))
    if both := trained & held:
        log.warning("%s is in both data.train and data.valid, so the validation loss will flatter.", min(both))


def _shares(sources: Sequence[Source], tokens: Sequence[int]) -> list[float]:
    weights = [source.weight or count for source, count in zip(sources, tokens, strict=True)]
    return [weight / sum(weights) for weight in weights]


class StageData:
    """Tokenises what is not yet cached."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None) -> None:
        self._config, self.tokenizer = config, tokenizer
        train, valid = stage_sources(config)
        self._splits = [Split.of(self._open(source), 0 if valid else config.data.valid_fraction) for source in train]
        for split in self._splits:
            require(split.training_tokens, f"Validation takes all of {split.corpus.name}. Lower data.valid_fraction.")
        self._shares = _shares(train, [split.training_tokens for split in self._splits])
        if valid:
            _warn_of_overlap(train, valid)
            corpora = [self._open(source) for source in valid]
            every = [np.arange(0, corpus.documents, -(-corpus.documents // MOST_HELD_OUT)) for corpus in corpora]
            held = [(corpus, corpus.spans(documents)) for corpus, documents in zip(corpora, every, strict=True)]
            self.validation = self._sample(held, _shares(valid, [corpus.size for corpus in corpora]))
        else:
            self.validation = self._sample([(split.corpus, split.held_spans) for split in self._splits], self._shares)

    def _open(self, source: Source) -> Corpus:
        data, vocab = self._config.data, self._config.model.vocab
        if prefix := source.indexed_prefix:
            if Path(prefix).is_dir():
                log.info("Reading %s.bin. For the folder of the same name, write %s/", prefix, source.name)
            corpus = Corpus(prefix, source.name, vocab)
            corpus.check_tokenizer(self.tokenizer)
            return corpus
        cache = Path(data.cache_dir or Path(self._config.run.dir) / ".cache").expanduser()
        encoder = TextEncoder(self.tokenizer, DocumentParser(data.text_field, vocab, "data.text_field="))
        return Corpus(cached_prefix(source, encoder, cache, skip_bad_records=data.skip_bad_records), source.name, vocab)

    def _sample(self, held: Sequence[tuple[Corpus, np.ndarray]], shares: Sequence[float]) -> list[Sample]:
        data, samples = self._config.data, []
        for (corpus, spans), share in zip(held, shares, strict=True):
            packed = Packed(corpus, spans, data.seq_len, seed=[0])
            count = math.ceil(round(share * data.valid_sequences, 6))
            samples += [packed[index] for index in range(min(count, len(packed)))]
        return samples

    def blend(self, position: dict[str, Any]) -> Blend:
        return Blend(self._splits, self._shares, self._config.data.seq_len, self._config.train.seed, position)

    def describe(self) -> Iterator[str]:
        budget = self._config.steps * self._config.step_tokens
        for split, share in zip(self._splits, self._shares, strict=True):
            yield (
                f"{split.corpus.name}: {split.training_tokens:,} tokens in {split.corpus.documents:,} documents, "
                f"{share:.1%} of the stage, {share * budget / split.training_tokens:.3g} epochs"
                + (split.corpus.metadata.losses() if split.corpus.metadata else "")
            )
