"""How much text data.train holds, before a run begins."""

import shutil
import weakref
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp

from hdtrain.config.schema import Config
from hdtrain.data.indexed.conversations import Conversations
from hdtrain.data.loader.packing import Split
from hdtrain.data.loader.source_reader import SourceReader, cache_folder
from hdtrain.data.loader.stage import epoch_tokens, source_passes, stage_sources
from hdtrain.data.read.opening import COMPRESSED_SUFFIXES
from hdtrain.data.read.sources import Source
from hdtrain.data.tokenizer import Tokenizer

QUICKLY_TOKENISED = 2**21  # tokens
MOST_SURVEYED = 30  # sources whose held-out documents are each looked up
BYTES_PER_TOKEN, COMPRESSION = 4, 3


def _estimated_tokens(source: Source) -> int:
    packed = (*COMPRESSED_SUFFIXES, ".parquet")
    sizes = (file.stat().st_size * (COMPRESSION if file.suffix.lower() in packed else 1) for file in source.files())
    return max(1, sum(sizes) // BYTES_PER_TOKEN)


class TextSize:
    """With `prepare`, raw text is tokenised into the run's cache. Else nothing is kept, and much text is estimated."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer | None, earlier: Collection[str] = (), *, prepare: bool
    ) -> None:
        self.sources, valid, named = stage_sources(config)
        self._seed, self._held_out = config.train.seed, list(chain(valid, *named.values()))
        raw = {source: _estimated_tokens(source) for source in self.sources if not source.indexed_prefix}
        self.is_exact = prepare or sum(raw.values()) <= QUICKLY_TOKENISED
        cache = cache_folder(config) if prepare else Path(mkdtemp())
        if not prepare:
            weakref.finalize(self, shutil.rmtree, cache)
        self._reader = reader = SourceReader(config, tokenizer, cache, earlier)
        fraction = 0 if config.data.valid else config.data.valid_fraction
        opened = (source for source in self.sources if self.is_exact or source not in raw)
        self._splits = {source: Split(reader.open(source), fraction) for source in opened}
        if len(self._splits) > MOST_SURVEYED:
            for split in self._splits.values():
                few = split.corpus.documents == len(split.held_documents)
                share = fraction if few else len(split.held_documents) / split.corpus.documents
                split.held_tokens = int(share * split.corpus.size)
        tokens = raw | {source: split.training_tokens for source, split in self._splits.items()}
        self.tokens = [tokens[source] for source in self.sources]

    def needed_length(self, context: int) -> int:
        """Holds every conversation or pair, also those held out. It is `context` if a document goes beyond that."""
        held_out = map(self._reader.open, self._held_out if self.is_exact else ())
        opened = [*(split.corpus for split in self._splits.values()), *held_out]
        corpora = [each for each in opened if isinstance(each, Conversations)]
        if not all(each.documents_fit(context) for each in corpora):
            return context
        return max((int(each.needs.max()) for each in corpora), default=0)

    def epochs(self, seq_len: int) -> list[int]:
        """What one pass over each source takes of the budget."""
        return [
            epoch_tokens(self._splits[source], seq_len, self._seed) if source in self._splits else tokens
            for source, tokens in zip(self.sources, self.tokens, strict=True)
        ]

    def passes(self, budget: float, seq_len: int) -> dict[str, float]:
        """How often that budget reads each source."""
        passes = source_passes(self.sources, self.epochs(seq_len), budget)
        return {source.label: count for source, count in zip(self.sources, passes, strict=True)}
