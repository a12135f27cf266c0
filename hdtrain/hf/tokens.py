"""Our tokenizer as Transformers', and the ids at which generation starts and stops."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hdtrain.data.chat.template import stop_ids
from hdtrain.data.tokenizer import GENERATION_CONFIG, Tokenizer, auto_tokenizer
from hdtrain.hf.config import read_json, text_config

_SETTINGS = "tokenizer_config.json"
_UNLIMITED = 1e20  # above it, Transformers takes model_max_length as not stated
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Before there was a generation_config.json, these stood in config.json.
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size")


@contextmanager
def quietly() -> Iterator[None]:
    """Loading the tokenizer of an export without running its code, Transformers warns of the model's type."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def carry_generation_config(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Adds that of a Hugging Face folder to the tokenizer's files, which go from checkpoint to checkpoint."""
    config = read_json(folder / "config.json")
    has_file = (folder / GENERATION_CONFIG).is_file()
    names = SPECIAL_IDS if has_file else SPECIAL_IDS + _SAMPLING
    values = {name: own[name] for own in (text_config(config), config) for name in names if own.get(name) is not None}
    if has_file:
        values |= read_json(folder / GENERATION_CONFIG)
    values = {
        name: value for name, value in values.items() if name not in ("_from_model_config", "cache_implementation")
    }
    tokenizer.files[GENERATION_CONFIG] = json.dumps(values, indent=2).encode()
    return tokenizer


def with_settings_of(base: Tokenizer, tokenizer: Tokenizer) -> Tokenizer:
    """Replacing the model's tokenizer, its end tokens, sampling and, failing others, templates stay."""
    values = json.loads(base.files.get(GENERATION_CONFIG, b"{}"))
    if ends := _end_tokens(values.get("eos_token_id"), base.eos_id):
        values["eos_token_id"] = ends
    has_own = tokenizer.chat_template is not None
    templates = {name: content for name, content in base.files.items() if name.endswith(".jinja") and not has_own}
    return Tokenizer(templates | tokenizer.files | {GENERATION_CONFIG: json.dumps(values, indent=2).encode()})


def with_context(tokenizer: Tokenizer, context: int) -> Tokenizer:
    """Tools cut their input at the tokenizer's `model_max_length`, and their output at generation's `max_length`."""
    settings, generation = (json.loads(tokenizer.files.get(name, b"{}")) for name in (_SETTINGS, GENERATION_CONFIG))
    earlier = settings.get("model_max_length") or context
    if earlier == context or earlier > _UNLIMITED:
        return tokenizer
    changed = {_SETTINGS: settings | {"model_max_length": context}}
    if generation.get("max_length") == earlier:
        changed[GENERATION_CONFIG] = generation | {"max_length": context}
    return Tokenizer(tokenizer.files | {name: json.dumps(each, indent=2).encode() for name, each in changed.items()})


def _end_tokens(given: int | list[int] | None, *further: int | None) -> list[int]:
    ends = [*given, *further] if isinstance(given, list) else [given, *further]
    return [end for end in dict.fromkeys(ends) if end is not None]


def transformers_tokenizer(tokenizer: Tokenizer) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        return auto_tokenizer(Path(folder))


def generation_settings(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The base model's, completed from the tokenizer. Generation stops wherever a document or a reply may end."""
    if tokenizer is None:
        return dict.fromkeys(SPECIAL_IDS)
    hf = transformers_tokenizer(tokenizer)
    carried = json.loads(tokenizer.files.get(GENERATION_CONFIG, b"{}"))
    values = {name: getattr(hf, name) for name in SPECIAL_IDS}
    values |= {name: value for name, value in carried.items() if value is not None}
    ends = _end_tokens(values["eos_token_id"], tokenizer.eos_id, *stop_ids(tokenizer))
    return values | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None}
