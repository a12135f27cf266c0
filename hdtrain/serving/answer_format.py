"""How a model writes its reasoning, its tool calls and its answer: as its chat template does, since it learnt that.

Sample answers show the marks between the parts. The syntax of calls is the one that reads a sample back.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from hdtrain.data.chat.schemas import REASONING
from hdtrain.data.chat.template import ChatTemplate, any_of, shared_header
from hdtrain.data.read.values import BadRecord
from hdtrain.serving.arguments import WORDS
from hdtrain.serving.calls import SYNTAXES, CallReader, TemplateCallReader
from hdtrain.serving.reading import AnswerReader, Layout, Mark
from hdtrain.serving.schemas import Json

# Words that no template has, which mark the places of an answer's parts.
THOUGHT, CONTENT, NAME, KEY, VALUE = "qzjthought", "qzjcontent", "qzjname", "qzjkey", "qzjvalue"
TAG = r"<[^<>]*>|\[[^][]*\]"
_ASKED = "qzjquestion"
_QUESTION = [{"role": "user", "content": _ASKED}]
_AWKWARD = {KEY: f"{VALUE}'\"\\n\n."}  # tells the syntaxes that escape from those that do not


def _calling(arguments: Json) -> list[Json]:
    return [{"id": "call00000", "type": "function", "function": {"name": NAME, "arguments": arguments}}]


class AnswerFormat:
    """Of one chat template with its variables. `own` is the tokenizer's response template, if it has one."""

    def __init__(self, template: ChatTemplate, own: Json | None, ends: list[str]) -> None:
        self._template, self._ends, self._prompt = template, re.compile(any_of(ends)), ""
        with suppress(BadRecord):
            self._prompt = template.prompt(_QUESTION).rpartition(_ASKED)[2]
        self._thinking = self._written(THOUGHT, content=CONTENT, **{REASONING[0]: THOUGHT})[0]
        self._plain = self._written(CONTENT, content=CONTENT)[0] or CONTENT
        self._call, self._end_of_call = self._written(VALUE, tool_calls=_calling({KEY: VALUE}))
        thinking_call = self._written(THOUGHT, tool_calls=_calling({KEY: VALUE}), **{REASONING[0]: THOUGHT})[0]
        self._thinks = bool(self._thinking or thinking_call)
        self.writes_calls = bool(self._call)
        self._layout, self._calls = self._find_syntax(own)

    @property
    def reads_calls(self) -> bool:
        return self._calls is not None

    def _written(self, mark: str, **parts: Any) -> tuple[str, str]:
        """What follows the prompt, and the end token. Nothing if the template leaves `mark` out."""
        with suppress(BadRecord):
            whole = self._template.text([*_QUESTION, {"role": "assistant", "content": ""} | parts], None)
            text, header = whole.rpartition(_ASKED)[2], self._prompt
            if mark not in text or (mark == THOUGHT and not text.startswith(header)):
                return "", ""
            if not text.startswith(header):  # as when the prompt opens the reasoning, and a given answer has none
                header = shared_header(text, header)
            end = self._ends.search(text, text.rindex("qzj"))
            return (text[len(header) : end.start()], end[0]) if end else (text[len(header) :].rstrip(), "")
        return "", ""

    def _find_syntax(self, own: Json | None) -> tuple[Layout, Callable[[dict[str, Json]], CallReader] | None]:
        constants = self._written(KEY, tool_calls=_calling({KEY: True, f"{KEY}2": False, f"{KEY}3": None}))[0]
        words = [word for word in WORDS if re.search(rf'(?<!")\b{word}\b', constants)]
        found: list[tuple[Layout, Callable[[dict[str, Json]], CallReader], Json]] = [
            (self._find_layout(*each.thinking, each.headers), partial(CallReader, each, words=words), _AWKWARD)
            for each in SYNTAXES
        ]
        usual = found[0][0]
        if own:
            field: Json = next((each for name, each in own["fields"].items() if name in REASONING), {})
            if all(isinstance(field.get(side), str) for side in ("open", "close")):
                usual = self._find_layout(field["open"], field["close"])
            start = re.match(rf"\s*({TAG}|\S?)", self._after_reasoning(self._call, usual.closing))
            assert start is not None
            found.append((usual, partial(TemplateCallReader, start[1], self._end_of_call, own), {KEY: VALUE}))
        awkward = self._written(VALUE, tool_calls=_calling(_AWKWARD))[0]
        for layout, calls, arguments in found:
            reader = AnswerReader(layout, calls({}))
            reader.add(self._after_reasoning(awkward if arguments is _AWKWARD else self._call, layout.closing), "stop")
            read = [(name, json.loads(given)) for name, given in reader.calls]
            if read == [(NAME, arguments)] and NAME not in "".join(reader.content):
                return layout, calls
        return usual, None

    def _find_layout(self, opening: str, closing: str, headers: tuple[str, ...] = ()) -> Layout:
        """The reasoning's marks are the given ones only if the template writes none."""
        header, _, ending = self._plain.partition(CONTENT)
        if sample := re.match(f"(.*){THOUGHT}(.*?\\S.*){CONTENT}", self._thinking, re.DOTALL):
            opened = re.search(rf"(?:{TAG})[^<>]*$", self._prompt)
            opening = sample[1] if sample[1].strip() or not opened else opened[0] + sample[1]
            closing = shorter if header.strip() and (shorter := sample[2].removesuffix(header)).strip() else sample[2]
        asks_again = re.sub(rf"^\s*(?:{TAG})", "", closing)
        channels = bool(header.strip() and asks_again.strip()) and self._prompt.endswith(asks_again)
        spacing = re.search(rf"{CONTENT}(\s*)\S", self._content_and_call)
        return Layout(
            Mark.of(opening),
            Mark.of(closing),
            tuple(map(Mark.of, (self._after_reasoning(header, Mark.of(closing)), *headers))),
            spacing[1] if spacing else "",
            ending,
            channels,
        )

    @cached_property
    def _content_and_call(self) -> str:
        return self._written(VALUE, content=CONTENT, tool_calls=_calling({KEY: VALUE}))[0]

    @staticmethod
    def _after_reasoning(sample: str, closing: Mark) -> str:
        """A template may write an empty one."""
        _, tag, rest = sample.partition(closing.tag)
        return rest.removeprefix(closing.after) if tag else sample

    def after(self, prompt: str) -> Layout:
        """A prompt may open or close the reasoning, and not in every conversation alike. Its end is enough."""
        layout = self._layout
        if layout.channels:
            return layout
        if prompt.rstrip().endswith(layout.opening.tag or "\0"):
            spacing = layout.opening.after.removeprefix(prompt[len(prompt.rstrip()) :])
            return layout._replace(opening=Mark(after=spacing), is_open=True)
        return layout._replace(opening=Mark()) if prompt.rstrip().endswith(layout.closing.tag) else layout

    def samples(self, layout: Layout, of_call: bool) -> Iterator[str]:
        """The ways to write content or a call, with the marks in place of the parts."""
        sample = self._after_reasoning(self._call if of_call else self._plain, layout.closing)
        if layout.is_open or (layout.opening.tag and self._thinks):
            yield f"{layout.opening.text}{THOUGHT}{layout.closing.text}{sample}"
        if not layout.is_open:
            yield sample

    def reader(self, layout: Layout, tools: list[Json], most_calls: int | None, is_json: bool) -> AnswerReader:
        """Without `tools`, a call stays text. So does one inside content that `is_json`."""
        parameters = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        return AnswerReader(layout, self._calls(parameters) if tools and self._calls else None, most_calls, is_json)
