"""Conversations to tokens. A document's parts take turns: context, answer, context, answer."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tokenizers

from hdtrain.data import long_text
from hdtrain.data.chat.dropped import dropped_content, dropped_in_prompt
from hdtrain.data.chat.loss_masks import Marked, is_rejected, loss_mask_fields, masked_documents
from hdtrain.data.chat.schemas import FIELDS, Conversation, Message, conversation, message, without_blanks
from hdtrain.data.chat.template import LITERAL, THOUGHT_TAGS, ChatTemplate, Transcript, any_of
from hdtrain.data.indexed.conversations import CONTINUED
from hdtrain.data.indexed.foreign_ids import IdsBesideText
from hdtrain.data.indexed.writer import Tokens
from hdtrain.data.read.data_warnings import TextChecks
from hdtrain.data.read.opening import NOT_TEXT
from hdtrain.data.read.records import Reader, checked_ids
from hdtrain.data.read.values import BadRecord
from hdtrain.data.tokenizer import Tokenizer

# Only the template may write a special token. So a name that comes from a message is marked before rendering,
# and the unmarked ones then become aliases, which alone the tokenizer knows. Unicode reserves these characters
# for such internal use.
_ALIAS = "\ufdd1{}\ufdd2"
_RESERVED = re.compile("[\ufdd0-\ufdd3]")
_THOUGHT_TAG = re.compile(f"{LITERAL}(?={any_of([*THOUGHT_TAGS, *THOUGHT_TAGS.values()])})")
READING = 2  # raise it when the same record gives other tokens

Warn = Callable[[str], None]  # is shown each text that is read


@dataclass(frozen=True)
class Example:
    content: str | np.ndarray  # text, or ids
    bounds: list[int]  # where each answer starts and ends
    start_tokens: Sequence[int] = ()  # go before it, unless it has them


@dataclass(frozen=True)
class _Record:
    examples: list[Example]

    def __len__(self) -> int:
        return sum(len(example.content) for example in self.examples)


def _text_beside(record: dict[str, Any]) -> str | None:
    try:
        return "\n".join(each["content"] for each in conversation(record).messages)
    except BadRecord:
        return record.get("text")


class ChatEncoder:
    _kind: ClassVar[tuple[str, ...]] = ("chat",)
    _fields: ClassVar[tuple[str, ...]] = FIELDS

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self.tokenizer, self.vocab = tokenizer, vocab
        sources = tokenizer.chat_template or "", tokenizer.tool_template or ""
        self.first_recipe = [*self._kind, *sources, tokenizer.named_tokens, vocab]  # as up to 8af08a6
        self.recipe: list[Any] = [*self.first_recipe, READING, sorted(tokenizer.stop_tokens)]
        self._template, self._tool_template = (ChatTemplate(source, tokenizer) for source in sources)
        self._special = re.compile(f"({LITERAL}?)({any_of(tokenizer.special_tokens)})")
        self._backend, self._real_ids = _with_aliases(tokenizer)
        self._text_checks = TextChecks(tokenizer.special_tokens.keys() - {*THOUGHT_TAGS, *THOUGHT_TAGS.values()})

    def read(self, path: Path, reader: Reader) -> Iterator[_Record]:
        beside = IdsBesideText(path, self.tokenizer)

        def warn(text: str) -> None:
            for warning, times in self._text_checks.of_markers(text, "Only the chat template writes such tokens."):
                reader.count(warning, str(path), times)

        def parse(record: Any) -> list[_Record]:
            if isinstance(record := without_blanks(record), dict) and is_rejected(record):
                reader.dropped["records left out, as they are labelled false or weigh 0"] += 1
                return []
            return [_Record(examples) for examples in self._examples(record, reader.dropped, warn, beside)]

        yield from chain.from_iterable(reader.read(path, self._fields, parse, plain_text=False))
        beside.check()

    def template(self, tools: Any, variables: dict[str, Any] | None = None) -> ChatTemplate:
        """Raises BadRecord."""
        return (self._tool_template if tools else self._template).with_variables(self._marked(variables or {}))

    def prompt_ids(
        self, messages: Sequence[Any], tools: Any = None, variables: dict[str, Any] | None = None
    ) -> list[int]:
        """The tokens that ask for the next answer, as fine-tuning has them. Raises BadRecord."""
        checked = self._marked_messages([message(number, each) for number, each in enumerate(messages, 1)])
        template, tools = self.template(tools, variables), self._marked(tools)
        checked = _as_it_writes(checked, lambda messages: dropped_in_prompt(template, messages, tools))
        rendered = self._aliased(template.prompt(checked, tools))
        return self._real_ids[self._backend.encode(rendered, add_special_tokens=False).ids].tolist()

    def _examples(self, record: Any, dropped: Counter[str], warn: Warn, beside: IdsBesideText) -> list[list[Example]]:
        """Of each conversation in a record."""
        if isinstance(record, dict) and record.get("input_ids") is not None and loss_mask_fields(record):
            given_ids = checked_ids(record["input_ids"], self.vocab)
            beside.add(given_ids, _text_beside(record))
            documents = masked_documents(record, given_ids, dropped)
            edges = (np.flatnonzero(np.diff(learnt, prepend=False, append=False)).tolist() for _, learnt in documents)
            return [[Example(ids, bounds)] for (ids, _), bounds in zip(documents, edges, strict=True)]
        chat = conversation(record)
        dropped["answers marked as not learnt"] += chat.unlearnt
        dropped["conversations left out, as no answer is learnt"] += not chat.learnt
        return [self._of_conversation(chat, warn)] if chat.learnt else []

    def _of_conversation(self, given: Conversation, warn: Warn) -> list[Example]:
        template = self.template(given.tools, given.variables)
        chat = replace(given, tools=self._marked(given.tools), variables=self._marked(given.variables))
        transcripts: list[Transcript] = []

        def dropped(messages: list[Message]) -> set[str]:
            transcripts[:] = template.transcripts(tried := replace(chat, messages=messages))
            return dropped_content(template, tried, [each.last_answer for each in transcripts])

        _as_it_writes(self._marked_messages(given.messages), dropped)
        for each in given.messages:
            warn(each["content"])
        examples = []
        for text, spans, _ in transcripts:
            cuts = accumulate((bound for span in spans for bound in span), max, initial=0)  # spans may overlap
            parts = [self._aliased(text[start:end]) for start, end in pairwise(cuts)]
            examples.append(Example("".join(parts), list(accumulate(map(len, parts)))))
        return examples

    def _marked_messages(self, messages: list[Message]) -> list[Message]:
        """The tags around an answer's reasoning are the model's to write, also where they are special tokens."""
        return [
            each | {"content": _THOUGHT_TAG.sub("", each["content"])} if each["role"] == "assistant" else each
            for each in self._marked(messages)
        ]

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

    def encode(self, batch: Sequence[_Record]) -> list[Tokens]:
        short = [each.content for record in batch for each in record.examples if _is_short_text(each.content)]
        encodings, documents = iter(self._backend.encode_batch(short, add_special_tokens=False)), []
        for record in batch:
            examples = []
            for example in record.examples:
                ids, answer = self._tokens(example, encodings)
                if (start := list(example.start_tokens)) != ids[: len(start)].tolist():
                    ids, answer = np.append(start, ids), np.pad(answer, (len(start), 0))
                answer[:1] = False  # nothing predicts the first token
                examples.append((ids, answer))
            documents += self._documents(examples)
        return documents

    def _documents(self, examples: Sequence[Marked]) -> list[Tokens]:
        found = [Tokens(ids, parts_of(learnt)) for ids, learnt in examples if learnt.any()]
        return [Tokens(ids, [*parts, *CONTINUED]) for ids, parts in found[:-1]] + found[-1:]

    def _tokens(self, example: Example, encodings: Iterator[tokenizers.Encoding]) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and whether each is of an answer. A short text takes the next of `encodings`."""
        content, bounds = example.content, np.array(example.bounds, np.int64).reshape(-1, 2)
        if not isinstance(content, str):
            return content, _overlaps(np.arange(len(content))[:, None] + [0, 1], bounds)
        if _is_short_text(content):
            return self._marked_ids(next(encodings), bounds)
        parts = []
        for start, end, context_tokens in long_text.pieces(self._backend, content):
            (encoding,) = self._backend.encode_batch([content[start:end]], add_special_tokens=False)
            parts.append([each[context_tokens:] for each in self._marked_ids(encoding, bounds - start)])
        ids, answer = map(np.concatenate, zip(*parts, strict=True))
        return ids, answer

    def _marked_ids(self, encoding: tokenizers.Encoding, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._real_ids[encoding.ids], _overlaps(np.array(encoding.offsets).reshape(-1, 2), bounds)


def _as_it_writes(messages: list[Message], dropped: Callable[[list[Message]], set[str]]) -> list[Message]:
    """The messages in a form of which the template drops nothing. Raises BadRecord if there is none."""
    if "developer text" in (lost := dropped(messages)):  # OpenAI's newer name for the system's role
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        lost = {kind.replace("system", "developer or system") for kind in dropped(messages)}
    if lost:
        raise BadRecord(
            f"the chat template drops the {' and the '.join(sorted(lost))}. Leave that out, or use another template."
        )
    return messages


def parts_of(learnt: np.ndarray) -> list[int]:
    """The lengths of an example's contexts and answers. It ends with an answer."""
    return np.diff([0, *np.flatnonzero(np.diff(learnt)) + 1, len(learnt)]).tolist()


def _is_short_text(content: str | np.ndarray) -> bool:
    return isinstance(content, str) and len(content) <= 2 * long_text.PIECE_CHARACTERS


def _overlaps(spans: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Both are [count, 2], as start and end. The answers are in order, and apart."""
    begun = np.searchsorted(answers[:, 0], spans[:, 1], side="left")
    return begun > np.searchsorted(answers[:, 1], spans[:, 0], side="right")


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
