"""From a source to its tokens, as a stage reads them."""

import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path

from hdtrain.config.schema import Config
from hdtrain.data.chat.encoder import ChatEncoder
from hdtrain.data.chat.preferences import PairEncoder
from hdtrain.data.chat.template import with_template
from hdtrain.data.indexed.cache import cached_prefix, earlier_prefix
from hdtrain.data.indexed.conversations import Conversations, Pairs
from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.indexed.migrations import CutConversations, CutPairs
from hdtrain.data.indexed.prepare import Encoder, TextEncoder
from hdtrain.data.indexed.sharded_corpus import ShardedCorpus
from hdtrain.data.read.data_warnings import FEWEST_SKIPPED
from hdtrain.data.read.records import DocumentParser, Reader
from hdtrain.data.read.sources import Source
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError, printable, require

log = logging.getLogger(__name__)


def cache_folder(config: Config) -> Path:
    return Path(config.data.cache_dir or Path(config.run.dir) / ".cache").expanduser()


def _reading(config: Config, tokenizer: Tokenizer | None) -> tuple[Encoder, type[Corpus]]:
    """What tokenises the stage's records, and what reads those tokens."""
    data, vocab = config.data, config.model.vocab
    if data.chat:
        return ChatEncoder(with_template(tokenizer, data.chat_template), vocab), Conversations
    if data.pairs:
        if tokenizer is None or data.chat_template:  # pairs of plain text need no template
            tokenizer = with_template(tokenizer, data.chat_template)
        return PairEncoder(tokenizer, vocab), Pairs
    return TextEncoder(tokenizer, DocumentParser(data.text_field, vocab, "data.text_field=")), Corpus


class SourceReader:
    """Opens sources as the stage reads them. Raw ones are tokenised into `cache`, unless they are there.

    `earlier` has the fingerprints of the conversations or pairs with which a release up to 8af08a6 began the stage.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer | None, cache: Path, earlier: Collection[str] = ()) -> None:
        self._config, self._cache, self.earlier = config, cache, earlier
        self.encoder, self._corpus_type = _reading(config, tokenizer)

    def _encoder_of(self, source: Source) -> Encoder:
        encoder, train = self.encoder, self._config.data.train
        is_one_of_several = isinstance(train, list) and len(train) > 1
        if not isinstance(encoder, TextEncoder) or not (source.text_field or is_one_of_several):
            return encoder
        field, option = source.text_field or encoder.parser.text_field, "the text_field of its {path: …} entry to "
        return replace(encoder, parser=replace(encoder.parser, text_field=field, field_option=option))

    def open(self, source: Source) -> Corpus:
        config, skip = self._config, self._config.data.skip_bad_records
        if source.shards:
            return ShardedCorpus(source.shards, source.name, config.model.vocab)
        if prefix := source.indexed_prefix:
            return Corpus(prefix, source.name, config.model.vocab)
        kind = self._corpus_type
        if self.earlier and isinstance(self.encoder, ChatEncoder):
            kind = CutPairs if config.data.pairs else CutConversations
            prefix = earlier_prefix(source, self.encoder, self.encoder.first_recipe, cache_folder(config), skip=skip)
        prefix = prefix or cached_prefix(source, self._encoder_of(source), self._cache, skip_bad_records=skip)
        corpus = kind(prefix, source.label, config.model.vocab)
        require(
            not (self.earlier and source.training) or corpus.fingerprint in self.earlier,
            f"An earlier release began {config.stage.name}, and {source.name} now gives other tokens than it did then. "
            f"Put back the file and {cache_folder(config)}, or go on in a new run.dir with init.checkpoint set to the "
            "stage's last step_… folder.",
        )
        return corpus

    def check_lengths(self, source: Source, corpus: Conversations) -> None:
        """A record that is too long is a bad one. Its length is known only once data.seq_len has been chosen."""
        length, skip = self._config.data.seq_len, self._config.data.skip_bad_records
        overlong, total = corpus.overlong(length), len(corpus.bounds) - 1
        if not len(overlong):
            return
        what = f"{source.name}: {len(overlong):,} of {total:,} {corpus.unit} are longer than data.seq_len={length}"
        is_most = len(overlong) >= FEWEST_SKIPPED and 2 * len(overlong) > total
        if skip and not is_most:
            log.warning("%s, and are skipped.", what)
            return
        reader = Reader(skip, training=source.training)  # the tokens do not say where they came from
        places = (reader.place for file in source.files() for _ in self.encoder.read(file, reader))
        raise UserError(
            f"{what}. The first is {printable(next(islice(places, overlong[0], None)))}, and the longest needs "
            f"{corpus.needs.max():,} tokens. Raise data.seq_len, or shorten them."
            + " To skip bad records, add data.skip_bad_records=true."
            * (not is_most)
        )
