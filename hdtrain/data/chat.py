"""Conversations to tokens. A document's parts take turns: context, answer, context, answer."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from hdtrain.data.chat_template import LITERAL, ChatTemplate, Message, any_of
from hdtrain.data.indexed import Tokens
from hdtrain.data.opening import NOT_TEXT
from hdtrain.data.records import BadRecord, Reader, excerpt
from hdtrain.data.tokenizer import Tokenizer

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")

# Only the template may write a special token. So a name that comes from a message is marked before rendering,
# and the unmarked ones then become aliases, which alone the tokenizer knows. Unicode reserves these characters
# for such internal use.
_ALIAS = "\ufdd1{}\ufdd2"
_RESERVED = re.compile("[\ufdd0-\ufdd3]")


@dataclass(frozen=True)
class _Example:
    text: str
    bounds: list[int]  # where each answer starts and ends

    def __len__(self) -> int:
        return len(self.text)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self.tokenizer, self.vocab = tokenizer, vocab
        self.recipe: list[Any] = ["chat", tokenizer.chat_template, tokenizer.named_tokens, vocab]
        self._template = ChatTemplate(tokenizer)
        self._special = re.compile(f"({LITERAL}?)({any_of(tokenizer.special_tokens)})")
        self._backend, self._real_ids = _with_aliases(tokenizer)

    def read(self, path: Path, reader: Reader) -> Iterator[_Example]:
        for examples in reader.read(path, ("messages", "tools"), self._parse, plain_text=False):
            yield from examples

    def prompt_ids(self, messages: Sequence[Any]) -> list[int]:
        """The tokens that ask for the next answer, as fine-tuning has them. Raises BadRecord."""
        checked = self._marked([_message(number, message) for number, message in enumerate(messages, 1)])
        text = self._aliased(self._template.prompt(checked))
        return self._real_ids[self._backend.encode(text, add_special_tokens=False).ids].tolist()

    def _parse(self, record: Any) -> list[_Example]:
        try:
            messages, tools = self._marked([_messages(record), _tools(record)])
        except RecursionError as error:
            raise BadRecord("the JSON is nested too deeply.") from error
        examples = []
        for text, spans in self._template.examples(messages, tools):
            if not any(start < end for start, end in spans):
                raise BadRecord("the chat template marks none of it as the assistant's.")
            cuts = accumulate((bound for span in spans for bound in span), max, initial=0)  # spans may overlap
            parts = [self._aliased(text[start:end]) for start, end in pairwise([*cuts, len(text)])]
            examples.append(_Example("".join(parts), np.cumsum([len(part) for part in parts[:-1]]).tolist()))
        return examples

    def _marked(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._marked(item) for item in value]
        if isinstance(value, dict):
            return {self._marked(key): self._marked(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if found := NOT_TEXT.search(value) or _RESERVED.search(value):
            raise BadRecord(f"it holds U+{ord(found[0]):04X}, which is not a character.")
        return self._special.sub(LITERAL + r"\2", value)

    def _aliased(self, text: str) -> str:
        ids = self.tokenizer.special_tokens
        aliased = self._special.sub(lambda found: found[2] if found[1] else _ALIAS.format(ids[found[2]]), text)
        return aliased.replace(LITERAL, "")

    def encode(self, batch: Sequence[_Example]) -> list[Tokens]:
        encodings = self._backend.encode_batch([example.text for example in batch], add_special_tokens=False)
        documents = []
        for example, encoding in zip(batch, encodings, strict=True):
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            answer = np.zeros(len(starts), bool)
            for start, end in zip(example.bounds[::2], example.bounds[1::2], strict=True):
                answer |= (ends > start) & (starts < end)
            answer[:1] = False  # nothing predicts the first token
            if answer.any():
                length = np.flatnonzero(answer)[-1] + 1  # what follows the last answer teaches nothing
                turns = np.flatnonzero(np.diff(answer[:length])) + 1
                documents.append(Tokens(self._real_ids[encoding.ids[:length]], np.diff([0, *turns, length]).tolist()))
        return documents


def _with_aliases(tokenizer: Tokenizer) -> tuple[tokenizers.Tokenizer, np.ndarray]:
    """A tokenizer that reads special tokens by their aliases alone, and the real id for each of its ids."""
    # Post-processing would trim the offsets of tokens that are all spaces.
    settings = json.loads(tokenizer.files["tokenizer.json"]) | dict.fromkeys(
        ("post_processor", "truncation", "padding")
    )
    backend = tokenizers.Tokenizer.from_str(json.dumps(settings))
    backend.encode_special_tokens = True
    special = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                _ALIAS.format(index), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for index, token in special.items()
        ]
    )
    real_ids = np.arange(tokenizer.size + len(special), dtype=np.int32)
    for index in special:
        real_ids[backend.token_to_id(_ALIAS.format(index))] = index
    return backend, real_ids


def _messages(record: Any) -> list[Message]:
    example = '{"messages": [{"role": "user", "content": "…"}, {"role": "assistant", "content": "…"}]}'
    if not isinstance(record, dict) or "messages" not in record:
        found = excerpt(list(record) if isinstance(record, dict) else record)
        raise BadRecord(f'no "messages" field (found {found}); a conversation is {example}.')
    if not isinstance(record["messages"], list):
        raise BadRecord(f'"messages" is {excerpt(record["messages"])}, not a list.')
    messages = [_message(number, message) for number, message in enumerate(record["messages"], 1)]
    if all(message["role"] != "assistant" for message in messages):
        raise BadRecord('no message has the role "assistant", so there is nothing to learn.')
    return messages


def _message(number: int, value: Any) -> Message:
    if not isinstance(value, dict):
        raise BadRecord(f'message {number} is {excerpt(value)}, not an object with "role" and "content".')
    # Parquet gives every message every field, and a template would print the nulls.
    message = {key: item for key, item in value.items() if item is not None}
    if message.get("role") not in ROLES:
        raise BadRecord(f"message {number} has the role {excerpt(message.get('role'))}. Use: {', '.join(ROLES)}.")
    if message.get("weight", 1) != 1:
        raise BadRecord(f'message {number} has a "weight", but all answers weigh the same here. Remove it.')
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecord(f"the content of message {number} is {excerpt(content)}, not text.")
    return message | {"content": content}


def _tools(record: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = record.get("tools") or None
    if isinstance(tools, str):  # as datasets keep them, where their schemas differ
        with suppress(ValueError):
            tools = json.loads(tools) or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRecord(f'"tools" is {excerpt(tools)}, not a list of objects.')
    return tools
