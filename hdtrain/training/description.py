"""The first lines of a stage's log."""

import logging
from collections import Counter

import torch.distributed as dist

from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import StageData
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import make_plan
from hdtrain.spec.tensors import parameter_count, tensor_specs
from hdtrain.spec.trainable import Trainable
from hdtrain.training.reference import ReferenceModel

log = logging.getLogger(__name__)


def describe_stage(config: Config, execution: Execution, reference: ReferenceModel | None, data: StageData) -> None:
    plan = make_plan(config.model, config.hd, config.stage.streams)
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(layer.kind for layer in plan.layers).items())
    log.info(
        "%s: %s parameters; layers: %s; %d mirrored; %s on %d × %s",
        config.stage.name,
        f"{parameter_count(config.model, plan.streams):,}",
        kinds,
        config.model.mirror_layers,
        execution.precision,
        dist.get_world_size(),
        world.device().type,
    )
    if (trainable := Trainable.of(config)).frozen:
        trained = trainable.trained(tensor_specs(config.model, plan.streams))
        adapters = f", with adapters of rank {config.lora.rank}" * (config.lora.rank > 0)
        count = sum(spec.held(1) - trainable.held_rows(key) * config.model.hidden for key, spec in trained.items())
        log.info("%s: %s parameters train%s", config.stage.name, f"{count:,}", adapters)
    if reference:
        log.info("%s: %s runs frozen beside it, at n=%d", config.stage.name, reference, reference.stored.streams)
    for line in data.describe():
        log.info("%s: %s", config.stage.name, line)
