"""The trainer that a stage starts with."""

import logging

import torch

from hdtrain.backbone.tensors import pattern_of
from hdtrain.checkpoint.manifest import Manifest
from hdtrain.checkpoint.reader import MASTER
from hdtrain.checkpoint.state import restore, set_masters
from hdtrain.config.schema import Config
from hdtrain.engine import world
from hdtrain.engine.settings import Execution
from hdtrain.extensions import is_same_class
from hdtrain.method.growth import noisy_streams, source_key
from hdtrain.method.plan import make_plan
from hdtrain.model.freezing import frozen_counters
from hdtrain.model.objective import NEXT_TOKEN, Objective
from hdtrain.model.pipeline import build_chunks
from hdtrain.model.placement import TensorSource
from hdtrain.model.sources import RandomWeights, Replicated, WithNoise
from hdtrain.model.trainer import Trainer
from hdtrain.objectives.frozen import FrozenModel
from hdtrain.stored import StoredModel
from hdtrain.training.allocation import device_micro_batch

log = logging.getLogger(__name__)


def build_trainer(
    config: Config,
    execution: Execution,
    source: StoredModel | None,
    objective: Objective = NEXT_TOKEN,
    frozen: FrozenModel | None = None,
) -> Trainer:
    """The stage's model, grown from `source` or else from the seed. Call inside `world.layout`."""
    plan = make_plan(config.model, config.hd, config.stage.streams)
    streams, checkpoint = source.streams if source else 1, source.checkpoint if source else None

    def grown(weights: TensorSource) -> TensorSource:
        noisy = noisy_streams(streams, plan.streams, config.model.tied_head) if config.train.table_noise else ()
        return WithNoise(Replicated(weights, streams), noisy, config.train.table_noise, config.train.seed, config.model)

    frozen_chunks = frozen.build(config, execution) if frozen else []
    weights = grown(source.weights if source else RandomWeights(config.model, config.train.seed, world.device()))
    chunks = build_chunks(plan, execution, config.data.seq_len, None if checkpoint else weights)
    micro_batch = device_micro_batch(config, frozen.planned if frozen else None)
    trainer = Trainer(chunks, config.optim, micro_batch, objective, frozen_chunks)
    if checkpoint:
        earlier = checkpoint.manifest.config.optim.name
        if with_state := is_same_class(earlier, config.optim.name):
            trainer.missed_steps.update(_missed_steps(checkpoint.manifest, plan.streams))
        else:
            log.info("%s: the optimizer starts without state, as the one before was %s.", config.stage.name, earlier)
        restore(chunks, trainer.optimizer, checkpoint, grown(checkpoint.section(MASTER)), with_state=with_state)
    elif source and execution.dtype != torch.float32:
        whole, some = source.precision == "fp32", source.float32
        set_masters(trainer.optimizer, weights, lambda key: whole or pattern_of(key) in some)
    return trainer


def _missed_steps(manifest: Manifest, streams: int) -> dict[str, int]:
    """A new embedding table has its source's moments, and so its count."""
    config, progress = manifest.config, manifest.progress
    missed = progress.missed_steps
    if missed is None:  # release 53c2618 kept none, but its last stage's follow from the settings
        thaw = progress.step if config.optim.frozen_steps is None else config.optim.frozen_steps
        frozen = frozen_counters(config.optim.frozen, config.model, config.stage.streams)
        missed = dict.fromkeys(frozen, min(thaw, progress.step, progress.optimizer_steps))
    tables = (f"embedding.{stream}" for stream in range(streams))
    return missed | {key: missed.get(source_key(key, config.stage.streams), 0) for key in tables}
