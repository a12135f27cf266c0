"""Bringing a run folder to the end of a stage."""

import logging
import os
from collections.abc import Sequence

import torch.distributed as dist

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.config.schema import Config
from hdtrain.data.records import BUILTIN
from hdtrain.data.stage import StageData, stage_sources
from hdtrain.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from hdtrain.engine import world
from hdtrain.engine.settings import execution_of
from hdtrain.errors import require
from hdtrain.method.pipeline import split_layers
from hdtrain.method.plan import make_plan
from hdtrain.method.ranks import check_layout
from hdtrain.stored import StoredModel, open_checkpoint
from hdtrain.training.agenda import make_agenda
from hdtrain.training.chain import Chain, stage_folder
from hdtrain.training.stage import Stage

log = logging.getLogger(__name__)


def check_stage(config: Config, ranks: int) -> None:
    """All that can be found wrong without building a model or reading the data."""
    check_layout(config, ranks)
    split_layers(make_plan(config.model, config.hd, config.stage.streams), config.parallel, config.data.seq_len)
    execution_of(config)
    stage_sources(config)


def train(chain: Chain) -> None:
    """Every rank calls this. It is safe to call again: finished work is not repeated."""
    agenda = make_agenda(chain.stages)
    for config in agenda.to_run:
        check_stage(config, int(os.environ.get("WORLD_SIZE", 1)))
    world.start(chain.stages[-1].parallel.timeout_minutes)
    for note in agenda.notes:
        log.info("%s", note)

    source = _newest(chain.stages) or chain.base
    if agenda.to_run and source is not None:
        world.together(lambda: source.verify(dist.get_rank(), dist.get_world_size()))
    # All stages' data first: a bad line must not surface days into the run.
    datasets = [_data(config, source) for config in agenda.to_run]
    for config, data in zip(agenda.to_run, datasets, strict=True):
        with world.layout(config.parallel):
            Stage(config, _newest(chain.stages) or chain.base, data).run()
    log.info("Done: the model is in %s", stage_folder(chain.stages[-1]))


def _newest(stages: Sequence[Config]) -> StoredModel | None:
    saved = [folder for config in stages for folder in checkpoints(stage_folder(config))]
    return open_checkpoint(saved[-1]) if saved else None


def _data(config: Config, source: StoredModel | None) -> StageData | None:
    tokenizer = _tokenizer(config, source)
    if tokenizer is None and config.steps == 0 and config.data.train == BUILTIN and not config.data.valid:
        log.info("%s: the model has no tokenizer, so it is expanded without validation.", config.stage.name)
        return None
    return StageData(config, tokenizer)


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
    return tokenizer
