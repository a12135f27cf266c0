"""From messages to text, with the assistant's parts told apart."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hdtrain.data.records import BadRecord
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.errors import UserError, require

Message = dict[str, Any]
Span = tuple[int, int]  # of characters
Rendered = tuple[str, list[Span]]

LITERAL = "\ufdd0"  # stands before a special token's name that is only text
_PROBE = "\ufdd3"  # stands for an answer, to show what a template writes around one


def with_template(tokenizer: Tokenizer | None, source: str | None) -> Tokenizer:
    """`source` is data.chat_template: a Jinja file, a template itself, or a model to take one from."""
    if tokenizer is None:
        raise UserError("The model has no tokenizer, so it cannot read conversations. Set data.tokenizer.")
    if source is None:
        require(
            tokenizer.chat_template,
            "The tokenizer has no chat template. Set data.chat_template to a Jinja file, or to a model that has one.",
        )
        return tokenizer
    try:
        if "{{" in source or "{%" in source:
            template = source
        elif (path := Path(source).expanduser()).is_file():
            template = path.read_text(encoding="utf-8-sig")
        else:
            require(path.exists() or path.suffix not in (".jinja", ".j2"), f"There is no file {source}.")
            lender = load_tokenizer(source)
            template = lender.chat_template or ""
            foreign = set(lender.special_tokens) - set(tokenizer.special_tokens)
            lacking = sorted(name for name in foreign if name in template)
            require(not lacking, f"its template uses tokens that the model lacks: {', '.join(lacking)}.")
        require("messages" in template, f"{source} holds no chat template: nothing in it reads `messages`.")
    except (UserError, UnicodeError) as error:
        raise UserError(f"data.chat_template: {error}") from error
    return tokenizer.with_chat_template(template)


class ChatTemplate:
    """Transformers renders it, in its sandbox."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._source, self._variables = tokenizer.chat_template or "", tokenizer.named_tokens
        self._marked = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self._source))
        self._special = re.compile(f"(?<!{LITERAL})(?:{any_of(tokenizer.special_tokens)})")

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> str:
        """The text that asks for the next answer."""
        return self._render(messages, tools, add_generation_prompt=True)[0]

    def examples(self, messages: Sequence[Message], tools: Any) -> list[Rendered]:
        """One, unless the template rewrites earlier turns."""
        if not self._marked:
            return list(self._by_turn(messages, tools))
        text, spans = self._render(messages, tools, return_assistant_tokens_mask=True)
        return [(text, [self._with_end_of_turn(text, span) for span in sorted(spans)])]

    def _with_end_of_turn(self, text: str, span: Span) -> Span:
        """Some templates close their mark before that token, and a model trained so would never stop."""
        start, end = span
        answer = text[start:end].rstrip()
        if any(found.end() == len(answer) for found in self._special.finditer(answer)):
            return span
        closing = self._special.search(text, end)
        return (start, closing.end()) if closing and not text[end : closing.start()].strip() else span

    def _by_turn(self, messages: Sequence[Message], tools: Any) -> Iterator[Rendered]:
        """Each answer is learnt after the very text that prompts it in a live chat.

        That is mostly the text so far, carried on. Where it is not, as when earlier reasoning is dropped,
        another example begins.
        """
        text = ""
        spans: list[Span] = []
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                longer, start = self._through_answer(messages[:at], message, tools)
                if not longer.startswith(text):
                    yield text, spans
                    spans = []
                text = longer
                spans.append((start, len(text)))
        yield text, spans

    def _through_answer(self, before: Sequence[Message], answer: Message, tools: Any) -> tuple[str, int]:
        """The text up to the answer's end-of-turn token, and where the answer starts in it."""
        text = self._render([*before, answer], tools)[0]
        probe = self._render([*before, {"role": "assistant", "content": _PROBE}], tools)[0]
        opening, found, closing = probe.partition(_PROBE)
        if not found:
            raise BadRecord("the chat template does not write the assistant's content.")
        if end_of_turn := self._special.search(closing):
            text = text.removesuffix(closing[end_of_turn.end() :])
        if before and "add_generation_prompt" in self._source:
            prompt = self.prompt(before, tools)
            if text.startswith(prompt):
                return text, len(prompt)
        return text, len(os.path.commonprefix([text, opening]))  # noqa: RUF071  (text, not paths)

    def _render(self, messages: Sequence[Message], tools: Any, **options: bool) -> Rendered:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [list(messages)], tools=tools, chat_template=self._source, **options, **self._variables
            )
        except TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: {error.message} (line {error.lineno}).") from error
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(f"the chat template fails on it: {str(error).rstrip('.')}.") from error
        return texts[0], spans[0] if spans else []


def any_of(names: Iterable[str]) -> str:
    """A pattern that finds the longest of `names`, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
