"""The keys under `data`."""

from dataclasses import dataclass
from typing import Any

from hdtrain.config.fields import fraction, from_zero, path_or_url, paths_or_urls, verbatim
from hdtrain.config.resume_rules import Incidental, PerStage


@dataclass
class DataConfig:
    train: Any = path_or_url()  # files, folders, globs, their URLs or prefixes, or a blend of them
    valid: Any = path_or_url()  # held-out text; None takes valid_fraction of the training text
    valid_sets: Incidental[dict[str, Any]] = paths_or_urls()  # name → more held-out text, on its own curve
    tokenizer: str | None = path_or_url()  # None is that of init.checkpoint, or else bytes for text and none for ids
    text_field: str = "text"  # the field of a record that holds its text, unless its source names another
    chat: bool = False  # records are conversations, and only the assistant's tokens have a loss
    chat_template: str | None = verbatim()  # a Jinja file, or a model to take one from; None is the tokenizer's
    skip_bad_records: bool = False  # count them, rather than stop at the first
    seq_len: int = 256  # tokens in a sequence
    valid_fraction: float = fraction(0.01, below_one=True)  # of the documents, held out when `valid` is not set
    valid_sequences: Incidental[int] = from_zero(32)  # sequences in a validation; 0 is none
    cache_dir: Incidental[str | None] = verbatim()  # for tokenised data; None is .cache in run.dir
    pairs: bool = False  # records are preference pairs, with `prompt`, `chosen` and `rejected`
    most_epochs: Incidental[float] = 100.0  # `submit` refuses to read a source more often, unless train.epochs asks
    source: PerStage[str | None] = verbatim()  # a DataSource in place of data.train, as FILE.py:CLASS or MODULE:CLASS

    @property
    def has_examples(self) -> bool:
        """Conversations or pairs, which are kept whole, and not running text."""
        return self.chat or self.pairs
