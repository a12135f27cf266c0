"""The tokenizer and the data that a stage trains with."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from hdtrain.checkpoint.manifest import DamagedCheckpoint, checkpoints, newest_manifest, stage_folder
from hdtrain.config.schema import Config
from hdtrain.data.indexed.foreign_ids import beyond_tokenizer, foreign_end
from hdtrain.data.indexed.migrations import WHOLE_RECORDS
from hdtrain.data.loader.custom import POSITION, CustomData, DataSource, needs_tokenizer
from hdtrain.data.loader.stage import StageData, cache_folder, stage_sources
from hdtrain.data.read.data_warnings import too_doubtful
from hdtrain.data.read.records import DocumentParser
from hdtrain.data.tokenizer import BYTES, NO_TOKENIZER, Tokenizer, load_tokenizer
from hdtrain.errors import UserError, require
from hdtrain.hf.tokens import carry_generation_config, with_settings_of
from hdtrain.stored import StoredModel
from hdtrain.training.plugins import BY_KEYS, Plugins
from hdtrain.training.unused_keys import UnusedKeys

log = logging.getLogger(__name__)

MOST_SAMPLED = 30  # sources, of which a blend may have thousands


def stage_data(config: Config, source: StoredModel | None, plugins: Plugins = BY_KEYS) -> StageData:
    custom = plugins.source(config)
    tokenizer = stage_tokenizer(config, source, custom)
    if tokenizer is None and source is None and config.data.tokenizer is None:
        log.info(
            "%s: the model gets no tokenizer, as data.tokenizer does not say which made its ids.", config.stage.name
        )
    if reference := plugins.reference_model(config):
        reference.check_tokenizer(tokenizer)
    data = (
        StageData(config, tokenizer, read_earlier(config)) if custom is None else CustomData(config, tokenizer, custom)
    )
    data.check_size()
    if custom is not None:
        UnusedKeys(config, plugins.typed_keys).refuse_beside_source(custom)
    for fingerprint, problem in _problems(config, data, source):
        if problem:
            require(_has_read(config, source, fingerprint), problem)
            log.warning("%s", problem)
    return data


def read_earlier(config: Config) -> list[str]:
    """The fingerprints of the conversations or pairs with which a release up to 8af08a6 began this stage."""
    if config.data.has_examples and checkpoints(stage_folder(config)):
        with suppress(DamagedCheckpoint):
            saved = newest_manifest(stage_folder(config))
            position, is_same_text = saved.progress.data, saved.config.data.train == config.data.train
            if saved.progress.step and is_same_text and not position.get(WHOLE_RECORDS):
                return list(position.get("sources", ()))
    return []


def _problems(config: Config, data: StageData, source: StoredModel | None) -> Iterator[tuple[str, str | None]]:
    """What would give a wrong model, each with the key of its data in a checkpoint's position."""
    tokenizer = data.tokenizer
    if isinstance(data, CustomData):
        if tokenizer:
            yield POSITION, beyond_tokenizer("data.source", int(data.sample(0).tokens.max()), tokenizer)
        return
    is_text = not config.data.has_examples
    for at, (given, corpus) in enumerate(zip(data.sources, data.corpora, strict=True)):
        key = corpus.fingerprint
        if tokenizer:
            yield key, beyond_tokenizer(corpus.name, corpus.survey.largest_id, tokenizer)
        if tokenizer and is_text and at < MOST_SAMPLED:
            yield key, foreign_end(corpus, tokenizer)
        if given.indexed_prefix is None and corpus.metadata:  # `prepare` has judged its own
            given.files(is_new=not _has_read(config, source, key))
            way_out = " To take it as it stands, use hdtrain prepare --keep-doubtful." * is_text
            yield key, (problem := too_doubtful(corpus.name, corpus.metadata)) and problem + way_out


def _has_read(config: Config, source: StoredModel | None, key: str) -> bool:
    """A run goes on with the data that it began with."""
    if not (source and source.checkpoint) or source.folder.parent.parent != stage_folder(config).parent:
        return False
    position = source.checkpoint.manifest.progress.data
    return key in position or key in position.get("sources", {})


def _holds_unnamed_ids(config: Config, custom: DataSource | None) -> bool:
    if custom is not None:
        return not needs_tokenizer(config, custom)
    parser = DocumentParser(config.data.text_field, config.model.vocab)
    return any(each.begins_with_ids(parser) for each in stage_sources(config)[0][:MOST_SAMPLED])


def check_extends(old: Tokenizer, new: Tokenizer, name: str, owner: str) -> None:
    if (token := next((at for at in range(old.size) if old.names.get(at) != new.names.get(at)), None)) is not None:
        was, now = (repr(each.names[token]) if token in each.names else "unused" for each in (old, new))
        raise UserError(
            f"data.tokenizer is {name}, but {owner} was trained with another vocabulary: the id {token} is {was} "
            f"there, and {now} here. Every old token must keep its id: extend that model's tokenizer, as "
            "`hdtrain add-tokens` does, or leave data.tokenizer out."
        )


def stage_tokenizer(config: Config, source: StoredModel | None, custom: DataSource | None = None) -> Tokenizer | None:
    name, own = config.data.tokenizer, source.tokenizer if source else None
    if name == NO_TOKENIZER:
        return None
    if name is None and source is None and _holds_unnamed_ids(config, custom):
        return None
    tokenizer = load_tokenizer(name or BYTES, cache_folder(config)) if name or source is None else own
    if tokenizer is None:
        return None
    if source and own and name:
        check_extends(own, tokenizer, name, source.name)
        require(
            own.size == tokenizer.size or not source.is_of(config),
            f"data.tokenizer={name} has more tokens than {stage_folder(config)} began with, and only a stage's start "
            "can add them. Put the earlier one back, or go on from that stage as init.checkpoint, in a new run.dir.",
        )
    require(
        tokenizer.size <= config.model.vocab,
        f"The tokenizer has {tokenizer.size} tokens, but model.vocab is {config.model.vocab}."
        + (f" Set model.vocab={tokenizer.size}." if source is None else ""),
    )
    if own is None:
        return carry_generation_config(tokenizer, source.folder) if source and not source.checkpoint else tokenizer
    return with_settings_of(own, tokenizer) if name else own
