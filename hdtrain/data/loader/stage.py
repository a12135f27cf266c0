"""The training and validation data of one stage."""

import heapq
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from hdtrain.config.schema import Config
from hdtrain.data.indexed.conversations import Conversations, without_rejected
from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.indexed.migrations import WHOLE_RECORDS
from hdtrain.data.loader.blend import Blend, SampleStream
from hdtrain.data.loader.groups import named_groups
from hdtrain.data.loader.packing import HeldOut, Sequences, Split, sequences
from hdtrain.data.loader.source_reader import SourceReader, cache_folder
from hdtrain.data.read.records import BUILTIN
from hdtrain.data.read.sources import Source, parse_sources
from hdtrain.data.sample import NO_TARGET, Sample
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.distributed import world
from hdtrain.errors import require

log = logging.getLogger(__name__)

MOST_DESCRIBED = 30  # sources
NO_TEXT = f"data.train is not set. Name your text: a file, a folder or an indexed prefix. {BUILTIN} is the demo's."


def stage_sources(config: Config) -> tuple[list[Source], list[Source], dict[str, list[Source]]]:
    """The sources of training, of validation, and of each named set. Fails if one is missing."""
    data, run_dir = config.data, Path(config.run.dir).expanduser()
    held_out = partial(parse_sources, run_dir=run_dir, training=False)
    valid = held_out("data.valid", data.valid) if data.valid else []
    named = {name: held_out(f"data.valid_sets.{name}", value) for name, value in data.valid_sets.items()}
    kept_apart = _real_paths(chain(valid, *named.values()))
    has_no_text = data.source or (data.train is None and not config.steps)
    require(has_no_text or data.train is not None, NO_TEXT)
    train = [] if has_no_text else parse_sources("data.train", data.train, run_dir, held_out=kept_apart)
    kind = "preference pairs" if data.pairs else "conversations"
    form = '"prompt": …, "chosen": …, "rejected": …' if data.pairs else '"messages": […]'
    for source in chain(train, valid, *named.values()) if data.has_examples else ():
        require(
            source.name != BUILTIN and source.indexed_prefix is None,
            f"{config.stage.name} reads {kind}, but {source.name} holds plain text or tokens. "
            f"Set data.train, and data.valid if you use it, to JSONL files of {{{form}}}.",
        )
        require(not source.text_field, f"{config.stage.name} reads {kind}. Take out the text_field of {source.name}.")
    require(
        data.has_examples or not data.chat_template,
        "data.chat_template is set, but only +stage=sft and +stage=dpo read conversations.",
    )
    return train, valid, named


def _real_paths(sources: Iterable[Source]) -> set[Path]:
    return {path for source in sources for path in source.real_paths()}


def _warn_of_overlap(train: Sequence[Source], valid: Sequence[Source], key: str) -> None:
    if both := _real_paths(train) & _real_paths(valid):
        log.warning("%s is in both data.train and %s, so the validation loss will flatter.", min(both), key)


def source_shares(sources: Sequence[Source], tokens: Sequence[int]) -> list[float]:
    """The prefixes of one glob share its weight by their tokens."""
    of_glob: Counter[str | None] = Counter()
    for source, count in zip(sources, tokens, strict=True):
        of_glob[source.glob] += count
    weights = [
        source.weight * count / of_glob[source.glob] if source.weight and source.glob else source.weight or count
        for source, count in zip(sources, tokens, strict=True)
    ]
    total = sum(weights)
    return [weight / total for weight in weights]


def source_passes(sources: Sequence[Source], epochs: Sequence[int], budget: float) -> list[float]:
    """How often `budget` reads each source, of which one pass takes `epochs`."""
    return [share * budget / epoch for share, epoch in zip(source_shares(sources, epochs), epochs, strict=True)]


def apportion(total: int, shares: Sequence[float], limits: Sequence[int]) -> list[int]:
    """Whole counts in proportion to `shares`, by highest averages. They add up to `total` if `limits` allow."""
    claims = (((place + 0.5) / share, at) for at, share in enumerate(shares) for place in range(min(limits[at], total)))
    won = Counter(at for _, at in heapq.nsmallest(total, claims))
    return [won[at] for at in range(len(shares))]


def repetition(config: Config, source: str, passes: float) -> str | None:
    """What is wrong with reading a source so often, if anything. Whole steps overshoot train.epochs."""
    if passes <= max(config.data.most_epochs, 2 * (config.train.epochs or 0)):
        return None
    return (
        f"the budget would read {source} about {passes:,.0f} times. Lower the budget, or give more text. "
        f"If that is meant, raise data.most_epochs={config.data.most_epochs:g}."
    )


def epoch_tokens(split: Split, length: int, seed: int) -> int:
    """What one pass takes of the budget. For conversations that includes the padding."""
    name = split.corpus.name
    require(split.training_tokens, f"Validation takes all of {name}. Lower data.valid_fraction.")
    if not isinstance(split.corpus, Conversations):
        return split.training_tokens
    count = len(split.shard(0, length, seed))
    require(count, f"The {split.corpus.unit} of {name} are longer than data.seq_len={length}. Raise it.")
    return count * split.shards * length


class StageData:
    """Tokenises what is not yet cached. `tokenizer` is the one to save with the model: it has the chat template."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None, earlier: Collection[str] = ()) -> None:
        data = config.data
        train, valid, named = stage_sources(config)
        self._reader = SourceReader(config, tokenizer, cache_folder(config), earlier)
        self._config, self.sources, self.tokenizer = config, train, self._reader.encoder.tokenizer
        self._splits = self._surveyed(train, 0 if valid else data.valid_fraction)
        self._epochs = [epoch_tokens(split, data.seq_len, config.train.seed) for split in self._splits]
        self._shares = source_shares(train, self._epochs)
        self._passes = source_passes(train, self._epochs, config.steps * config.step_tokens)
        if valid:
            held, shares = self._given_text("data.valid", valid)
        else:
            # By size and not by weight, so that runs with other weights validate on the same text.
            held, shares = self._splits, [split.corpus.size for split in self._splits]
        self.validation = self._sample(held, shares, data.valid_sequences)
        self.source_validation = self._by_source(valid or train, held)
        given = {name: self._given_text(f"data.valid_sets.{name}", sources) for name, sources in named.items()}
        sets = {name: self._sample(*text, data.valid_sequences) for name, text in given.items()}
        self.validation_sets = {name: samples for name, samples in sets.items() if samples}

    def _given_text(self, key: str, sources: Sequence[Source]) -> tuple[list[Split], list[float]]:
        _warn_of_overlap(self.sources, sources, key)
        held = self._surveyed(sources, 1, HeldOut)
        return held, source_shares(sources, [each.corpus.size for each in held])

    def _by_source(self, sources: Sequence[Source], held: Sequence[Split]) -> dict[str, list[Sample]]:
        """As many sequences for each group, whatever its weight or size, and about twice the main set's at most."""
        data, sizes = self._config.data, [split.corpus.size for split in held]
        groups = named_groups(sources, sizes, taken=data.valid_sets)
        count = -(-2 * data.valid_sequences // max(len(groups), 4))
        found = {
            name: self._sample([held[at] for at in places], [sizes[at] for at in places], count)
            for name, places in groups.items()
        }
        return {name: samples for name, samples in found.items() if samples}

    def _surveyed(self, sources: Sequence[Source], fraction: float, kind: type[Split] = Split) -> list[Split]:
        """What takes many reads of a source is found out by one rank for all."""
        splits = [kind(self._reader.open(source), fraction) for source in sources]
        found = world.shared_out(lambda split: (split.corpus.survey, split.held_tokens), splits)
        for source, split, (survey, held_tokens) in zip(sources, splits, found, strict=True):
            split.corpus.survey, split.held_tokens = survey, held_tokens
            if isinstance(split.corpus, Conversations):
                self._reader.check_lengths(source, split.corpus)
            if source.indexed_prefix:
                split.corpus.check_tokenizer(self.tokenizer)
                if Path(source.indexed_prefix).is_dir():
                    name = source.shards.folder if source.shards else f"{source.indexed_prefix}.bin"
                    log.info("Reading %s. For the folder of the same name, write %s/", name, source.indexed_prefix)
        return splits

    def _sample(self, held: Sequence[Split], shares: Sequence[float], total: int) -> list[Sample]:
        data = self._config.data

        def packed(split: Split) -> Sequences:
            return sequences(split.corpus, split.held_spans, data.seq_len, seed=[0])

        is_whole = data.has_examples
        limits = [len(packed(split)) if is_whole else -(-split.held_tokens // data.seq_len) for split in held]
        samples: list[Sample] = []
        for split, count in zip(held, apportion(total, shares, limits), strict=True):
            samples += map(packed(split).__getitem__, range(count)) if count else ()
        return samples

    @property
    def corpora(self) -> list[Corpus]:
        """Of training, one for each source."""
        return [split.corpus for split in self._splits]

    def as_text(self, samples: list[Sample]) -> list[Sample]:
        """With the targets that the validation loss is of."""
        return list(map(without_rejected, samples)) if self._config.data.pairs else samples

    def blend(self, position: dict[str, Any]) -> SampleStream:
        if self._config.data.has_examples:
            position = position | {WHOLE_RECORDS: not self._reader.earlier}
        return Blend(self._splits, self._shares, self._config.data.seq_len, self._config.train.seed, position)

    def check_size(self) -> None:
        """Refuses text that cannot fill a sequence, and warns of what else would surprise."""
        config, data, tokens = self._config, self._config.data, sum(self._epochs)
        require(
            tokens >= data.seq_len or not config.steps,
            f"data.train has {tokens:,} tokens to train on, too few for one sequence of data.seq_len={data.seq_len:,}, "
            f"let alone a batch of {config.train.global_batch:,}. Give more text, or lower data.seq_len.",
        )
        if tokens < config.step_tokens and config.steps:
            log.warning(
                "%s: data.train makes %d sequences, too few for one batch of train.global_batch=%d, so every step "
                "repeats them. Give more text, or lower it.",
                *(config.stage.name, -(-tokens // data.seq_len), config.train.global_batch),
            )
        for split, passes in zip(self._splits, self._passes, strict=True):
            if problem := repetition(config, split.corpus.name, passes):
                log.warning("%s: %s", config.stage.name, problem)
        wants_validation = data.valid_sequences and (data.valid or (data.valid_fraction and self._splits))
        if wants_validation and not any((sample.targets != NO_TARGET).any() for sample in self.validation):
            log.warning(
                "%s: %s, so there is no validation. Give more, or set data.valid_sequences=0.",
                config.stage.name,
                "data.valid has no target" if data.valid else "data.train is too small to spare data.valid_fraction",
            )

    def describe(self, most: int | None = MOST_DESCRIBED) -> Iterator[str]:
        sources = list(zip(self._splits, self._shares, self._epochs, self._passes, strict=True))
        # Of many, those that are repeated most, and all that lost records.
        by_epochs = sorted(range(len(sources)), key=lambda at: -self._shares[at] / self._epochs[at])
        lossy = (at for at, split in enumerate(self._splits) if (meta := split.corpus.metadata) and meta.losses())
        described = sorted({*by_epochs[:most], *lossy})
        if len(described) < len(sources):
            tokens = sum(split.training_tokens for split in self._splits)
            yield f"{len(sources):,} sources have {tokens:,} tokens. Those with the most epochs or with losses follow."
        for split, share, epoch, passes in (sources[at] for at in described):
            corpus, units = split.corpus, f"{split.corpus.documents:,} documents"
            if isinstance(corpus, Conversations):
                count = len(corpus.bounds) - 1
                units = f"{count:,} {corpus.unit}" + f" ({corpus.documents:,} examples)" * (count < corpus.documents)
            yield (
                f"{corpus.name}: {split.training_tokens:,} tokens in {units}, "
                f"{share:.1%} of the stage, {passes:.3g} epochs" + (corpus.metadata.losses() if corpus.metadata else "")
            )
            if isinstance(corpus, Conversations):
                yield f"{corpus.name}: packed and padded, an epoch is about {epoch:,} tokens"
        wanted = self._config.data.valid_sequences
        for name, samples in {"validation": self.validation, **self.validation_sets}.items():
            if 0 < len(samples) < wanted:
                yield f"{name}: the held-out text makes {len(samples):,} sequences, not data.valid_sequences={wanted:,}"
        if curves := [f"{name} ({len(samples):,})" for name, samples in self.source_validation.items()]:
            yield f"validation by source, with the sequences of each: {', '.join(curves)}"
        elif (
            self.validation and self._config.data.valid and len({each.glob or each.label for each in self.sources}) > 1
        ):
            yield "data.valid takes the place of each source's held-out text. For a curve each, make it a list too"
