"""Pretraining leaves the head's rows of all tokens that it never saw alike, often a chat template's among them.

At a fine-tuning's learning rate, such a row needs hundreds of steps to part from the others, and answers do not stop.
"""

import logging

import numpy as np
import torch
from torch import Tensor

from hdtrain.config.schema import Config
from hdtrain.data.loader.stage import StageData
from hdtrain.errors import require
from hdtrain.model.initial_weights import generator_of
from hdtrain.spec.tensors import head_key
from hdtrain.spec.trainable import Trainable
from hdtrain.stored import StoredModel

log = logging.getLogger(__name__)

SAMPLED_SEQUENCES = 64
# Both are in units of the median row's distance from the mean.
LEAST_DISTANCE = 0.1  # between two rows
SHIFT = 0.5  # enough for the layers to aim at within ten steps
_ROWS_AT_ONCE = 8192


def distinguishing_shifts(config: Config, source: StoredModel, data: StageData) -> dict[int, Tensor]:
    """What to add to the head's row of each such added token that the first conversations teach."""
    key, tokenizer = head_key(config.model), data.tokenizer
    if not (tokenizer and config.data.chat and config.steps) or config.data.source:
        return {}
    targets = np.concatenate([sample.targets for sample in data.blend({}).take(SAMPLED_SEQUENCES)])
    known = source.tokenizer or tokenizer  # a new token gets a row of its own anyway
    if not (tokens := np.intersect1d(targets[targets < known.size], tokenizer.added_ids).tolist()):
        return {}
    head = source.weights.read(key, (slice(0, source.model.vocab), slice(0, config.model.hidden)))
    points = torch.cat([head[tokens].float(), head.mean(0, keepdim=True, dtype=torch.float32)])
    distances = torch.cat([torch.cdist(points, rows.float()) for rows in head.split(_ROWS_AT_ONCE)], 1)
    unit = distances[-1].median()
    alike = (distances[:-1] < LEAST_DISTANCE * unit).sum(1) - 1

    cause = f"optim.frozen={config.optim.frozen}" if config.lora.train_head else "lora.train_head=false"
    shifts = {}
    for token, count in zip(tokens, alike.tolist(), strict=True):
        name = tokenizer.token_bytes[token].decode(errors="replace")
        require(
            count < 1 or Trainable.of(config).trains_row(key, token),
            f"The answers have {name}, which {source.name} never trained: its head cannot tell that token from "
            f"{count:,} others. {cause} freezes the head, so take that key out, or choose a data.chat_template with "
            "tokens that the model knows.",
        )
        if count > 0 and Trainable.of(config, step=1).trains_row(key, token):
            log.info(
                "%s: the model never trained %s, so the head gets a row of its own for it.", config.stage.name, name
            )
            direction = torch.randn(config.model.hidden, generator=generator_of(f"{config.train.seed}/{key}/{token}"))
            shifts[token] = SHIFT * unit * direction / direction.norm()
    return shifts
