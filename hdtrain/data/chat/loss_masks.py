"""The usual ways to say that tokens, a turn or a record are not to be learnt."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from hdtrain.data.read.values import BadRecord, decoded, excerpt, whole_numbers

IGNORED_LABEL = -100
LOSS_MASKS = (
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "completion_mask", "response_mask"),
    *("assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_weights", "loss_scale"),
)
TOKEN_FIELDS = ("input_ids", "attention_mask", "position_ids", "seq_lengths", "labels", "mask", *LOSS_MASKS)
RECORD_MARKS = ("label", "kto_tag", "weight")

_LEARNT = (
    *("weight", "loss_weight", "loss_scale", "train", "training", "trainable", "train_on", "learn"),
    *("loss", "compute_loss", "loss_mask", "step_loss_mask"),
)
_NOT_LEARNT = ("masked", "ignore", "no_loss")
# Trainers disagree on what `mask` means, and the others mark ranges of characters.
_UNREAD = ("mask", "train_detail", "training_detail", "train_details")
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

Marked = tuple[np.ndarray, np.ndarray]  # [tokens]: the ids, and whether each is learnt


def turn_mark(message: dict[str, Any], where: str) -> bool | None:
    """Whether the message asks to be learnt, if it says."""
    for name in _UNREAD:
        if name in message:
            raise BadRecord(f'{where} has "{name}", a mark that is not read. Use "weight": 0 or 1 on whole messages.')
    flags = [
        _flag(message[name], name, where) == (name in _LEARNT) for name in _LEARNT + _NOT_LEARNT if name in message
    ]
    return all(flags) if flags else None


def _flag(value: Any, name: str, where: str) -> bool:
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise BadRecord(f'{where} has "{name}": {excerpt(value)}, but an answer is learnt or not. Use 0 or 1.')
    return flag


def turn_masks(record: dict[str, Any], turns: int) -> list[bool | None]:
    """Masks beside the messages must have an entry for each."""
    learnt: list[bool | None] = [None] * turns
    for name in ("mask", *LOSS_MASKS):
        if (mask := decoded(record.get(name))) in (None, "", "User"):  # NeMo names the role that has no loss
            continue
        if name == "mask" or not isinstance(mask, list) or len(mask) != turns:
            raise BadRecord(f'"{name}" cannot be matched to its {turns} messages. Put "weight": 0 or 1 on each.')
        learnt = [_flag(entry, name, "it") and before is not False for before, entry in zip(learnt, mask, strict=True)]
    return learnt


def is_rejected(record: dict[str, Any]) -> bool:
    """KTO's data has bad answers, labelled false."""
    labelled = any(str(record.get(name)).lower() == "false" for name in ("label", "kto_tag"))
    return labelled or (record.get("weight") not in (None, "") and not _flag(record["weight"], "weight", "it"))


def loss_mask_fields(record: dict[str, Any]) -> list[str]:
    """The fields that say which tokens are learnt. A label that is one number is a class, and says nothing."""
    return [name for name in ("labels", "mask", *LOSS_MASKS) if isinstance(decoded(record.get(name)), list)]


def masked_documents(record: dict[str, Any], token_ids: list[int], dropped: Counter[str]) -> list[Marked]:
    """A row of ids without its padding, and in its documents if it is packed."""
    ids, learnt = np.array(token_ids, np.int64), np.ones(len(token_ids), bool)
    attention = _per_token(record, "attention_mask", len(ids))
    attention = np.ones_like(ids) if attention is None else attention
    starts = np.diff(attention, prepend=0) != 0  # some packers number the documents here
    if (positions := _per_token(record, "position_ids", len(ids))) is not None:
        starts |= positions == 0
    if (lengths := decoded(record.get("seq_lengths"))) not in (None, ""):
        starts[[end for end in np.cumsum(whole_numbers(lengths, "seq_lengths"), dtype=int) if 0 < end < len(ids)]] = (
            True
        )
    marks = {name: _per_token(record, name, len(ids)) for name in loss_mask_fields(record)}
    for name, values in marks.items():
        learnt &= values >= 0 if name == "labels" else _loss_mask(values, name)
    if "labels" in marks and _are_shifted(marks["labels"], ids):
        learnt = np.append(False, learnt[:-1])

    documents = []
    for start, end in pairwise([*np.flatnonzero(starts), len(ids)]):
        if attention[start] and len(kept := start + np.flatnonzero(learnt[start:end])):
            if record.get("attention_mask") is None:  # left padding is then known by its labels alone
                repeats = np.argmax(ids[start:end] != ids[start])
                start += repeats if 1 < repeats <= kept[0] - start else 0
            documents.append((ids[start : kept[-1] + 1], learnt[start : kept[-1] + 1]))
    dropped["tokens of padding or with no loss left out"] += len(ids) - sum(len(each) for each, _ in documents)
    return documents


def _per_token(record: dict[str, Any], name: str, count: int) -> Any:
    if record.get(name) in (None, ""):
        return None
    values = whole_numbers(record[name], name)
    if len(values) != count:
        raise BadRecord(f'"{name}" has {len(values):,} entries, but "input_ids" has {count:,}.')
    return np.array(values, np.int64)


def _are_shifted(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Transformers has each label at its token. Megatron has it, and its mask, at the token before."""
    if ((labels < 0) | (labels == ids)).all():
        return False
    if ((labels[:-1] < 0) | (labels[:-1] == ids[1:])).all():
        return True
    raise BadRecord(f'"labels" has other tokens than "input_ids". Each must be its id, or {IGNORED_LABEL}.')


def _loss_mask(values: np.ndarray, name: str) -> np.ndarray:
    if name == "mask" and not values.all():
        raise BadRecord('"mask" may mean either thing. Name it "loss_mask" or "attention_mask"; 0 is skipped.')
    if not np.isin(values, (0, 1)).all():
        raise BadRecord(f'"{name}" has other values than 0 and 1, but a token is learnt or not.')
    return values == 1
