"""The keys under `data`."""

from dataclasses import dataclass
from typing import Any

from hdtrain.config.fields import fraction, from_zero, verbatim


@dataclass
class DataConfig:
    train: Any = verbatim()
    valid: Any = verbatim()
    tokenizer: str | None = verbatim()  # None is that of init.checkpoint, or bytes from scratch
    text_field: str = "text"
    chat: bool = False  # records are conversations, and only the assistant's tokens have a loss
    chat_template: str | None = verbatim()  # a Jinja file, or a model to take one from; None is the tokenizer's
    skip_bad_records: bool = False  # count them, rather than stop at the first
    seq_len: int = 256
    valid_fraction: float = fraction(0.01, below_one=True)  # of the documents, held out when `valid` is not set
    valid_sequences: int = from_zero(32)
    cache_dir: str | None = verbatim()
