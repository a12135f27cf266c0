"""A frozen head cannot learn a token whose row is like another's, as pretraining leaves those that it never saw."""

import numpy as np
import torch

from hdtrain.data.loader.stage import StageData
from hdtrain.errors import require
from hdtrain.stored import StoredModel
from hdtrain.training.initial_state import InitialState

SAMPLED_SEQUENCES = 64
LEAST_DISTANCE = 0.1  # between two rows, in units of the median row's from the mean
_ROWS_AT_ONCE = 8192


def check_frozen_head(state: InitialState, source: StoredModel | None, data: StageData) -> None:
    """Of the added tokens that the first conversations teach."""
    config, tokenizer = state.config, data.tokenizer
    key = "embedding.0" if config.model.tied_head else "head"
    if state.resumed or state.ever_trainable.trains(key) or not (source and tokenizer and config.data.chat):
        return
    targets = np.concatenate([sample.targets for sample in data.blend({}).take(SAMPLED_SEQUENCES)])
    if not (tokens := np.intersect1d(targets, tokenizer.added_ids).tolist()):
        return
    head = source.weights.read(key, (slice(0, config.model.vocab), slice(0, config.model.hidden)))
    points = torch.cat([head[tokens].float(), head.mean(0, keepdim=True, dtype=torch.float32)])
    distances = torch.cat([torch.cdist(points, rows.float()) for rows in head.split(_ROWS_AT_ONCE)], 1)
    alike = (distances[:-1] < LEAST_DISTANCE * distances[-1].median()).sum(1) - 1
    cause = f"optim.frozen={config.optim.frozen}" if config.lora.train_head else "lora.train_head=false"
    for token, count in zip(tokens, alike.tolist(), strict=True):
        require(
            count < 1,
            f"The answers have {tokenizer.token_bytes[token].decode()}, which {source.name} never trained: its head "
            f"cannot tell that token from {count:,} others. {cause} freezes the head, so take that key out, or choose "
            "a data.chat_template with tokens that the model knows.",
        )
