"""Preference records to tokens. Each side is a conversation as fine-tuning reads it, or else plain text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from hdtrain.data.chat import schemas
from hdtrain.data.chat.encoder import ChatEncoder, Example, Warn, parts_of
from hdtrain.data.chat.loss_masks import Marked
from hdtrain.data.chat.schemas import BESIDE_A_PROMPT, SIDES, as_turns, prompt_field, sides, unread_field
from hdtrain.data.chat.template import shared_start
from hdtrain.data.indexed.conversations import CONTINUED
from hdtrain.data.indexed.foreign_ids import IdsBesideText
from hdtrain.data.indexed.writer import Tokens
from hdtrain.data.read import formats
from hdtrain.data.read.records import Reader
from hdtrain.data.read.values import BadRecord, excerpt

# Names of fields that hold no prompt.
_NOTE = re.compile(
    r"(.*[-_])?(uu?id|id|source|origin|split|subset|model|dataset|category|domain|lang|language|license|score|rating)"
)


class PairEncoder(ChatEncoder):
    """See `conversations.Pairs` for what it writes."""

    _kind = ("pairs", "chat")
    _fields = ("prompt", *SIDES, *schemas.FIELDS)
    _has_prompt_parts = False  # the file that is being read

    def read(self, path: Path, reader: Reader) -> Iterator[Any]:
        """If some texts of a file need the template, as for their system prompt, all get it."""
        self._has_prompt_parts = False
        with suppress(RecursionError):  # the reader names that record
            records = formats.records(path, self._fields, plain_text=False, on_read=lambda count: None)
            self._has_prompt_parts = bool(self.tokenizer.chat_template) and any(
                _has_prompt_parts(schemas.without_blanks(record)) for _, record in records
            )
        return super().read(path, reader)

    def _examples(self, record: Any, dropped: Counter[str], warn: Warn, beside: IdsBesideText) -> list[list[Example]]:
        if not isinstance(record, dict) or any(record.get(side) is None for side in SIDES):
            found = excerpt(list(record) if isinstance(record, dict) else record)
            raise BadRecord(f'a preference pair has "prompt", "chosen" and "rejected" (found {found}).')
        if side := next((side for side in SIDES if isinstance(record[side], int | float)), None):
            raise BadRecord(f'"{side}" is {excerpt(record[side])}, neither text nor messages.')  # perhaps an index
        record = schemas.without_remarks(record)
        if _is_plain_text(record) and not (self._has_prompt_parts and record.get("prompt")):
            pair = self._of_text(record)
        else:
            chats = sides(record)
            if not self.tokenizer.chat_template:
                raise BadRecord("it is a conversation, but the tokenizer has no chat template. Set data.chat_template.")
            if not all(chat.learnt for chat in chats):
                dropped["pairs left out, as a side has no answer that is learnt"] += 1
                return []
            dropped["answers marked as not learnt"] += sum(chat.unlearnt for chat in chats)
            pair = [example for chat in chats for example in self._of_conversation(chat, warn)]
            if len(pair) > 2:
                raise BadRecord(
                    "a side has several answers, and the chat template rewrites the earlier ones, so no one text "
                    "holds them. Give a pair for each answer."
                )
        if pair[0].content == pair[1].content:
            raise BadRecord('"chosen" and "rejected" are the same, so it prefers nothing.')
        return [pair]

    def _of_text(self, record: dict[str, Any]) -> list[Example]:
        """No template applies, and so a special token's name is that token."""
        prompt, stops = record.get("prompt") or "", tuple(self._template.stop_tokens)
        if not stops:
            raise BadRecord("the tokenizer has no eos_token to end an answer with. Set data.tokenizer.")
        self._marked([prompt, *(record[side] for side in SIDES)])  # for its checks
        texts = [
            self._aliased(prompt + (answer.rstrip() if answer.rstrip().endswith(stops) else answer + stops[0]))
            for answer in (record[side] for side in SIDES)
        ]
        start = len(self._aliased(prompt) if prompt.strip() else _shared_prompt(record, texts))
        return [Example(text, [start, len(text)], self._start_tokens) for text in texts]

    @cached_property
    def _start_tokens(self) -> list[int]:
        """What the tokenizer puts before any text."""
        sample = self.tokenizer.encode_prompt("a")
        return sample.ids[: len(list(takewhile(lambda sequence: sequence is None, sample.sequence_ids)))]

    def _documents(self, examples: Sequence[Marked]) -> list[Tokens]:
        (chosen, _), (rejected, _) = examples
        # Tokens may merge across the prompt's end on one side alone, and both must be scored from the same place.
        firsts = [int(learnt.argmax()) for _, learnt in examples]
        start = max(1, len(shared_start(chosen[: min(firsts)].tolist(), rejected[: min(firsts)].tolist())))
        for (_, learnt), first in zip(examples, firsts, strict=True):
            learnt[start:first] = True
        before, after = (parts_of(learnt) for _, learnt in examples)
        between = () if len(before) == len(after) == 2 else CONTINUED
        return [Tokens(np.concatenate([chosen, rejected]), [*before, *between, *after])]


def _is_text(record: dict[str, Any]) -> bool:
    """Three texts, or two that begin with the prompt."""
    values = [record.get("prompt") or "", *map(record.get, SIDES)]
    return all(isinstance(value, str) and as_turns(value, {}) == [{"content": value}] for value in values)


def _is_plain_text(record: dict[str, Any]) -> bool:
    """With nothing that only a template could add."""
    prompt = record.get("prompt")
    return _is_text(record) and not unread_field(record, [prompt]) and not (prompt_field(record) and not prompt)


def _has_prompt_parts(record: Any) -> bool:
    if not (isinstance(record, dict) and record.get("prompt") and _is_text(record)):
        return False
    return bool(unread_field({name: record.get(name) for name in BESIDE_A_PROMPT}, [record["prompt"]]))


def _shared_prompt(record: dict[str, Any], texts: list[str]) -> str:
    """Two answers may begin alike by chance, while their prompt is under a name that is not read."""
    shared = shared_start(*(text[:-1] for text in texts))
    has_word = all(re.search(r"\w\W", text[: len(shared) + 1]) for text in texts)
    others = (value for name, value in record.items() if not _NOTE.fullmatch(name) and name not in SIDES)
    if not has_word or any(
        isinstance(value, str | list | dict) and value and str(value) not in shared for value in others
    ):
        raise BadRecord(
            f'it has no "prompt" (found {excerpt(list(record))}). Give it one, or begin both answers with it and '
            "leave out the other fields."
        )
    return shared.removesuffix(" ")
