"""The tokenizer and the data that a stage trains with."""

import logging
from typing import Any

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.config.schema import Config
from hdtrain.data.custom import CustomData
from hdtrain.data.records import BUILTIN
from hdtrain.data.stage import StageData
from hdtrain.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from hdtrain.errors import require
from hdtrain.hf.tokens import carry_generation_config, with_settings_of
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.training.chain import Chain, stage_folder
from hdtrain.training.plugins import BY_KEYS, Plugins
from hdtrain.training.resume_plan import make_resume_plan

log = logging.getLogger(__name__)


def stage_data(config: Config, source: StoredModel | None, plugins: Plugins = BY_KEYS) -> StageData | None:
    tokenizer = _tokenizer(config, source)
    if frozen := plugins.frozen_model(config):
        frozen.check_tokenizer(tokenizer)
    if tokenizer is None and config.steps == 0 and config.data.train == BUILTIN and not config.data.valid:
        log.info("%s: the model has no tokenizer, so it is expanded without validation.", config.stage.name)
        return None
    return _checked_data(config, tokenizer, plugins)


def _checked_data(config: Config, tokenizer: Tokenizer | None, plugins: Plugins) -> StageData:
    custom = plugins.source(config)
    data = StageData(config, tokenizer) if custom is None else CustomData(config, tokenizer, custom)
    data.check_size()
    return data


def upcoming_data(chain: Chain) -> tuple[dict[str, StageData], dict[str, Any]]:
    """That of each stage which has steps left, or else of the last, and the position that reading goes on from."""
    saved = [path for config in chain.stages for path in checkpoints(stage_folder(config))]
    source = open_checkpoint(saved[-1]) if saved else chain.base
    configs = [config for config in make_resume_plan(chain.stages).to_run if config.steps] or chain.stages[-1:]
    stages = {config.stage.name: _checked_data(config, _tokenizer(config, source), BY_KEYS) for config in configs}
    return stages, source.checkpoint.manifest.progress.data if source and source.checkpoint else {}


def _tokenizer(config: Config, source: StoredModel | None) -> Tokenizer | None:
    name, own = config.data.tokenizer, source.tokenizer if source else None
    tokenizer = load_tokenizer(name or BYTES) if name or source is None else own
    if tokenizer is None:
        return None
    require(
        source is None or own is None or own.vocabulary_fingerprint == tokenizer.vocabulary_fingerprint,
        f"data.tokenizer is {name}, but {source and source.folder} was trained with another vocabulary.",
    )
    require(
        tokenizer.size <= config.model.vocab,
        f"The tokenizer has {tokenizer.size} tokens, but model.vocab is {config.model.vocab}."
        + (f" Set model.vocab={tokenizer.size}." if source is None else ""),
    )
    if own is None:
        return carry_generation_config(tokenizer, source.folder) if source and not source.checkpoint else tokenizer
    return with_settings_of(own, tokenizer) if name else own
