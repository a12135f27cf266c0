"""From messages to text, with the assistant's parts told apart."""

import copy
import json
import os
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from hdtrain.data.chat.schemas import REASONING, Conversation, Message
from hdtrain.data.chat.turns import stretches
from hdtrain.data.read.values import BadRecord
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.errors import UserError, require

Span = tuple[int, int]  # of characters
Rendered = tuple[str, list[Span]]

LITERAL = "\ufdd0"  # stands before a special token's name that is only text
_PROBE = "\ufdd3"  # stands for an answer, to show what a template writes around one
THOUGHT_TAGS = {
    **{"<think>": "</think>", "<seed:think>": "</seed:think>"},
    **{"[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"},
}
_SET_BY_THE_RENDERER = (
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


class Transcript(NamedTuple):
    text: str
    spans: list[Span]  # that are learnt
    last_answer: int  # its place in the conversation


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


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Where generation must stop. Every answer that is learnt ends in one of them."""
    ids = tokenizer.stop_tokens
    for source in filter(None, dict.fromkeys([tokenizer.chat_template, tokenizer.tool_template])):
        with suppress(UserError):  # a model with a broken template still continues plain text
            ids |= ChatTemplate(source, tokenizer).stop_tokens
    return list(ids.values())


class ChatTemplate:
    """Transformers renders it, in its sandbox."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._variables = source, tokenizer.named_tokens
        self._reasoning = [name for name in REASONING if re.search(rf"""\.{name}\b|["']{name}["']""", source)]
        self._marked = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source))
        self._special = re.compile(f"(?<!{LITERAL})(?:{any_of(tokenizer.special_tokens)})")
        self._ids, self._own_stops = tokenizer.special_tokens, tokenizer.stop_tokens

    def with_variables(self, variables: dict[str, Any]) -> "ChatTemplate":
        """Such as enable_thinking."""
        if taken := sorted(variables.keys() & {*_SET_BY_THE_RENDERER, *self._variables}):
            raise BadRecord(f"the template's {taken[0]} cannot be set.")
        changed = copy.copy(self)
        # Where answers end is worked out once, and no variable changes it.
        vars(changed).update(_variables=self._variables | variables, _endings=self._endings)
        return changed

    def prompt(self, messages: Sequence[Message], tools: Any = None) -> str:
        """The text that asks for the next answer."""
        return self.text(messages, tools, add_generation_prompt=True)

    def text(self, messages: Sequence[Message], tools: Any, **variables: Any) -> str:
        return self._render(messages, tools, **variables)[0]

    @property
    def stop_tokens(self) -> dict[str, int]:
        """The model's own, and those with which the template ends an answer or a call."""
        return self._endings[0]

    @cached_property
    def _endings(self) -> tuple[dict[str, int], list[str]]:
        """The stop tokens, and what ends a plain answer and a call where the template leaves them open."""
        stops, endings = dict(self._own_stops), [next(iter(self._own_stops), "")] * 2
        plain = {"role": "assistant", "content": _PROBE}
        within = "".join(self._probed(plain | {REASONING[0]: _PROBE})[1:-1])  # such a token ends only the reasoning
        result = {"role": "tool", "content": "b", "tool_call_id": "call00000"}
        is_open = False
        for at, turns in enumerate([(plain, {"role": "user", "content": "b"}), (_calling({"key": _PROBE}), result)]):
            if not (found := self._probed(turns[0])):
                continue
            closing = found[-1]
            names = [name for name in self._special.findall(closing) if name not in within]
            if at and not any(stop in closing for stop in stops):  # earlier tokens are of the call itself
                names = [name for name in names[-1:] if closing.rstrip().endswith(name) and not is_open]
            elif at:
                continue
            if not names and not any(stop in closing for stop in stops):  # the next role's token may end it
                is_open, following = True, "".join(self._probed(*turns)[-1:]).removeprefix(closing)
                if (token := self._special.match(following.lstrip())) and token[0] not in within:
                    names, endings[at] = [token[0]], following[: following.index(token[0])] + token[0]
            stops |= {name: self._ids[name] for name in names[:1]}
        return stops, endings

    def _probed(self, *turns: Message) -> list[str]:
        """The text of these after a question, cut at each probe. Empty if it has none."""
        tool = {"name": "name", "description": "a", "parameters": {"type": "object", "properties": {}}}
        for roles, tools in ((["user"], None), (["system", "user"], [{"type": "function", "function": tool}])):
            with suppress(BadRecord):
                if _PROBE in (text := self.text([*({"role": role, "content": "a"} for role in roles), *turns], tools)):
                    return text.split(_PROBE)
        return []

    def transcripts(self, conversation: Conversation) -> list[Transcript]:
        """Each answer is learnt after the very text that prompts it in a live chat.

        That is mostly the text so far, carried on. Where it is not, as when earlier reasoning is dropped,
        another transcript begins.
        """
        messages, tools, learnt = conversation.messages, conversation.tools, conversation.learnt
        if not self.stop_tokens:
            raise BadRecord("neither the chat template nor the tokenizer has a token to stop an answer with.")
        found = stretches(partial(self.through_answer, tools=tools), messages, learnt)
        for text, spans in found:
            for start, end in spans.values():
                _check_reasoning(text[max(0, start - 64) : start].rstrip(), text[start:end].lstrip())
        if self._marked and len(found) == 1:
            whole, marks = self._render(messages[: learnt[-1] + 1], tools, return_assistant_tokens_mask=True)
            if whole.startswith(found[0].text):
                return [Transcript(found[0].text, _as_marked(found[0].spans.values(), sorted(marks)), learnt[-1])]
        return [Transcript(text, list(spans.values()), max(spans)) for text, spans in found]

    def through_answer(self, messages: Sequence[Message], tools: Any) -> tuple[str, int]:
        """The text through the token that stops the last message, and where that answer starts in it."""
        text, start = self._with_answer(messages, tools)
        if stop := re.compile(f"(?<!{LITERAL})(?:{any_of(self.stop_tokens)})").search(text, start):
            return text[: stop.end()], start
        return text + self._endings[1]["tool_calls" in messages[-1]], start

    def _with_answer(self, messages: Sequence[Message], tools: Any) -> tuple[str, int]:
        *before, answer = messages
        text = self.text(messages, tools)
        if before:
            prompt = self.prompt(before, tools)
            if not text.startswith(prompt):
                return prompt + self._reply(before, answer, tools), len(prompt)
            if "add_generation_prompt" in self.source:
                return text, len(prompt)
        opening, found, _ = self.text([*before, {"role": "assistant", "content": _PROBE}], tools).partition(_PROBE)
        if not found:
            raise BadRecord("the chat template does not write the assistant's content.")
        return text, len(shared_start(text, opening))

    def _reply(self, before: Sequence[Message], answer: Message, tools: Any) -> str:
        """What continues the live prompt, where the template writes that otherwise once there is an answer."""
        asked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _PROBE}]
        texts = [self._render([*asked, each], tools)[0] for each in (answer, {"role": "assistant", "content": _PROBE})]
        written, blank, prompt = (text.partition(_PROBE)[2] for text in (*texts, self.prompt(asked, tools)))
        if not written:
            raise BadRecord("the chat template does not write the message before an answer.")
        if written.startswith(prompt):
            return written.removeprefix(prompt)
        header = shared_header(written, blank, prompt)
        # Such a prompt may open the reasoning, which the template cuts from an answer that is already given.
        opened, content = prompt.removeprefix(header).strip(), answer["content"].lstrip()
        if opened and content.startswith(opened) and "tool_calls" not in answer:
            return content.removeprefix(opened).lstrip() + blank.partition(_PROBE)[2]
        return written.removeprefix(header)

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """Most templates turn a call's arguments into JSON. Some expect JSON text, as OpenAI has them."""

        def is_written(arguments: Any) -> bool:
            with suppress(BadRecord):
                text = self._render_as_given([{"role": "user", "content": "a"}, _calling(arguments)], None)[0]
                return _PROBE in text and not re.search(r"""\{'key'|\\"key""", text)
            return False

        return not is_written({"key": _PROBE}) and is_written(f'{{"key": "{_PROBE}"}}')

    def _as_it_reads(self, message: Message) -> Message:
        if self._reasoning and (given := next((name for name in REASONING if message.get(name)), None)):
            message = message if given in self._reasoning else message | {self._reasoning[0]: message[given]}
        if "tool_calls" in message and self._takes_text_arguments:
            message = message | {"tool_calls": [_with_text_arguments(call) for call in message["tool_calls"]]}
        return message

    def _render(self, messages: Sequence[Message], tools: Any, **options: bool) -> Rendered:
        return self._render_as_given([self._as_it_reads(message) for message in messages], tools, **options)

    def _render_as_given(self, messages: Sequence[Message], tools: Any, **options: bool) -> Rendered:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [list(messages)], tools=tools, chat_template=self.source, **options, **self._variables
            )
        except TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: {error.message} (line {error.lineno}).") from error
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise BadRecord(f"the chat template fails on it: {str(error).rstrip('.')}.") from error
        return texts[0], spans[0] if spans else []


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_text_arguments(call["function"])}
    arguments = call.get("arguments", "")
    return call if isinstance(arguments, str) else call | {"arguments": json.dumps(arguments, ensure_ascii=False)}


def _calling(arguments: Any) -> Message:
    call = {"id": "call00000", "type": "function", "function": {"name": "name", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _check_reasoning(prompt: str, answer: str) -> None:
    """A prompt may open the reasoning, or close it unused."""
    for opening, closing in THOUGHT_TAGS.items():
        turn = next((tag for tag in (opening, closing) if prompt.endswith(tag)), "") + answer
        if turn.startswith(opening) and closing not in turn:
            raise BadRecord(
                f"an answer never closes the {opening} that it or the chat template opens. Give it "
                f'{opening}…{closing}, or turn thinking off in "chat_template_kwargs".'
            )
        is_repeated = re.search(rf"(?:{any_of([opening, closing])})\s*{re.escape(opening)}", turn)
        if is_repeated or (prompt.endswith(closing) and closing in answer):
            raise BadRecord(
                "an answer's reasoning would follow the chat template's own block for it. Give it as "
                '"reasoning_content", with "chat_template_kwargs": {"enable_thinking": true} if the template asks that.'
            )


def _as_marked(answers: Iterable[Span], marks: Sequence[Span]) -> list[Span]:
    """The marks within each answer, the last of them up to its stop token: templates close it earlier or later."""
    spans: list[Span] = []
    for start, end in answers:
        first = bisect_left(marks, (start, 0))
        first -= first > 0 and marks[first - 1][1] > start
        *others, last = marks[first : bisect_left(marks, (end, 0))] or [(start, end)]
        spans += [*others, (last[0], end)]
    return spans


def shared_header(*texts: str) -> str:
    """What they begin with, but not half of a tag."""
    return re.sub(r"<[^<>\s]*$", "", shared_start(*texts))


def shared_start(*sequences: Any) -> Any:
    """Of texts, or of lists."""
    return os.path.commonprefix(sequences)  # noqa: RUF071  (not paths)


def any_of(names: Iterable[str]) -> str:
    """A pattern that finds the longest of `names`, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
