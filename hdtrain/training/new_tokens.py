"""The tokens that a stage's tokenizer has beyond those of the model that it takes over."""

from hdtrain.config.schema import Config
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.model.initial_weights import NewRows
from hdtrain.spec.tensors import head_key
from hdtrain.stored import StoredModel


def new_rows(config: Config, source: StoredModel | None, tokenizer: Tokenizer | None) -> NewRows:
    """There are none on a resume, or once an earlier stage has made them: the source then has their tokenizer."""
    if not (source and tokenizer and (old := source.tokenizer)):
        return NewRows()
    rows = source.model.vocab
    pieces = {token: old.pieces(tokenizer.token_bytes[token]) for token in range(min(old.size, rows), tokenizer.size)}
    return NewRows(
        rows, {token: [each for each in ids if each < rows] for token, ids in pieces.items()}, head_key(config.model)
    )
