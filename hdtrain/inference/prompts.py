"""What a user gives a model, as token ids."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from hdtrain.data.opening import NOT_TEXT
from hdtrain.data.prepare import token_ids
from hdtrain.errors import UserError, require
from hdtrain.stored import StoredModel

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]  # the last is a conversation


def document_ids(document: Any, stored: StoredModel) -> list[int]:
    """Text gets the tokens that `hdtrain score` gives it, and ids get none."""
    if isinstance(document, str):
        require(not NOT_TEXT.search(document), f"{document[:40]!r} holds bytes that are not text.")
        (document,) = token_ids([document], stored.tokenizer, end=False)
    try:
        ids = [operator.index(token) for token in document]
    except TypeError as error:
        raise UserError(f"{repr(document)[:60]} is neither a text nor a list of token ids.") from error
    for token in (min(ids, default=0), max(ids, default=0)):
        require(0 <= token < stored.model.vocab, f"The id {token} is outside the vocabulary of {stored.model.vocab}.")
    return ids


def require_chat_template(stored: StoredModel, tokenizer: Any) -> None:
    require(
        tokenizer is not None and tokenizer.chat_template,
        f"{stored.name} has no chat template, so it cannot read a conversation. Give it plain text.",
    )


def prompt_ids(prompt: Prompt, index: int, stored: StoredModel, tokenizer: Any) -> list[int]:
    """`tokenizer` is Transformers' for `stored`."""
    from jinja2 import TemplateError

    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        require_chat_template(stored, tokenizer)
        try:
            prompt = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The chat template refuses prompt {index + 1}: {error}") from error
    ids = document_ids(prompt, stored)
    require(ids, f"Prompt {index + 1} is empty. The model needs at least one token to continue.")
    return ids
