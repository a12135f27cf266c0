"""What a conversation holds and its chat template does not write.

A template may trim, quote or move what it writes. So a copy with tags is rendered, and those are looked for.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hdtrain.data.chat.schemas import REASONING, Conversation, Message, texts_in
from hdtrain.data.chat.template import LITERAL, THOUGHT_TAGS, ChatTemplate, any_of
from hdtrain.data.read.values import BadRecord

# Fields of a message that say something, unlike its id or its date.
_FURTHER = ("refusal", "value", "text", "tool_plan", "tool_responses", "function_call", "functions", "tools")
_OF_A_CALL = ("name", "arguments", "parameters", "args", "input")
_OF_A_TOOL = ("name", "description", "properties", "enum")
_THOUGHT_SO_FAR = re.compile(f"(?s).*(?:{any_of(THOUGHT_TAGS.values())})|")


class _Tags:
    def __init__(self, template: ChatTemplate) -> None:
        self._pieces: dict[str, tuple[str, str]] = {}  # a word that no text has → its kind of content, and that text
        markers = {*re.findall(r"<[^<>\s]+>", template.source), *THOUGHT_TAGS, *THOUGHT_TAGS.values()}
        self._markers = re.compile(f"({LITERAL}?(?:{any_of(markers)}))")

    def on(self, value: Any, kind: str) -> Any:
        """A template may cut a text at any marker that it knows, so each piece between them gets a tag."""
        if isinstance(value, list):
            return [self.on(item, kind) for item in value]
        if isinstance(value, dict):
            return {key: self.on(item, kind) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        pieces = self._markers.split(value)
        for at, piece in enumerate(pieces):
            if at % 2 == 0 and (words := piece.rstrip()):
                self._pieces[tag := f"qzj{len(self._pieces)}jzq"] = kind, words.lstrip()
                pieces[at] = words + tag + piece[len(words) :]
        return "".join(pieces)

    def on_fields(self, entry: Any, kind: str, names: Sequence[str]) -> Any:
        """Of a tool or a call: the fields with these names at any depth, and the keys of its parameters."""
        if not isinstance(entry, dict):
            return [self.on_fields(item, kind, names) for item in entry] if isinstance(entry, list) else entry
        tagged = {}
        for name, value in entry.items():
            if name not in names:
                tagged[name] = self.on_fields(value, kind, names)
            elif isinstance(value, dict):
                on_item = partial(self.on_fields, names=names) if name == "properties" else self.on
                tagged[name] = {self.on(key, kind): on_item(item, kind) for key, item in value.items()}
            else:
                tagged[name] = self.on(value, kind)
        return tagged

    def on_name(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self.on_name(tool["function"])}
        return tool | {"name": self.on(tool["name"], "tools")} if "name" in tool else tool

    def on_message(self, message: Message, *, learnt: bool, further: Iterable[str] = ()) -> Message:
        role, content, tagged = message["role"], message["content"], dict(message)
        # A live chat forgets the reasoning of earlier answers just as the template does.
        is_history = role == "assistant" and not learnt
        thought = found[0] if role == "assistant" and (found := _THOUGHT_SO_FAR.match(content)) else ""
        tagged["content"] = (thought if is_history else self.on(thought, "reasoning")) + self.on(
            content[len(thought) :], f"{role} text"
        )
        for name in () if is_history else (name for name in REASONING if name in message):
            same = next(other for other in REASONING if message.get(other) == message[name])
            tagged[name] = self.on(message[name], "reasoning") if same == name else tagged[same]
        if "tool_calls" in message:
            tagged["tool_calls"] = self.on_fields(message["tool_calls"], "tool calls", _OF_A_CALL)
        return tagged | {name: self.on(message[name], f'"{name}" of a message') for name in further if name in message}

    def missing(self, tagged: Callable[[], Iterable[str]], plain: Callable[[], Iterable[str]]) -> set[str]:
        try:
            found = {tag for text in tagged() for tag in re.findall(r"qzj\d+jzq", text.lower())}
        except BadRecord:  # the template checks a name or a value, so the pieces themselves must do
            texts = list(plain())
            return {kind for kind, piece in self._pieces.values() if not any(piece in text for text in texts)}
        return {kind for tag, (kind, _) in self._pieces.items() if tag not in found}


def dropped_content(template: ChatTemplate, chat: Conversation, last_answers: Sequence[int]) -> set[str]:
    """The kinds of content that are in none of the examples which end with these answers."""
    tags, learnt, messages = _Tags(template), set(chat.learnt), []
    for at, message in enumerate(chat.messages[: max(learnt) + 1]):
        speaker = ["name"] * (message["role"] in ("user", "assistant"))  # a tool's name repeats its call
        messages.append(tags.on_message(message, learnt=at in learnt, further=[*_FURTHER, *speaker]))
    unread, variables = set(), {}
    for name, value in chat.variables.items():
        kind, texts = f'variable "{name}"', list(texts_in(value))
        if texts and not re.search(rf"\b{re.escape(name)}\b", template.source):
            unread.add(kind)
        elif any(" " in text for text in texts):  # a single word may only select something
            variables[name] = tags.on(value, kind)
    tagged = replace(chat, messages=messages, tools=tags.on_fields(chat.tools, "tools", _OF_A_TOOL))

    def texts_of(chat: Conversation, template: ChatTemplate) -> Iterable[str]:
        return (template.through_answer(chat.messages[: at + 1], chat.tools)[0] for at in last_answers)

    return unread | tags.missing(
        lambda: texts_of(tagged, template.with_variables(variables)), lambda: texts_of(chat, template)
    )


def dropped_in_prompt(template: ChatTemplate, messages: Sequence[Message], tools: Any = None) -> set[str]:
    tags = _Tags(template)
    tagged = [tags.on_message(message, learnt=False) for message in messages]
    # A client cannot help it if the template sums up a tool's schema.
    named = tools and [tags.on_name(tool) for tool in tools]
    return tags.missing(lambda: [template.prompt(tagged, named)], lambda: [template.prompt(messages, tools)])
