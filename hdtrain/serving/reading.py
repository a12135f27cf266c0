"""An answer's text, as it comes, into reasoning, content and tool calls.

Only the marks between the parts are left out, with the white space that the template writes around them.
"""

from collections.abc import Generator
from typing import NamedTuple, Self, TypeVar

from hdtrain.serving.calls import Call, CallReader

Found = TypeVar("Found")
Waiting = Generator[None, None, Found]  # yields when it needs more text

_MOST_INDENT = 16  # white space before a mark that opens a part


class Mark(NamedTuple):
    before: str = ""  # white space
    tag: str = ""
    after: str = ""  # white space

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(*text.partition(text.strip())) if text.strip() else cls(after=text)

    @property
    def text(self) -> str:
        return "".join(self)


class Layout(NamedTuple):
    """Reasoning is at the start alone, unless there are `channels`: any parts, each of which ends in `closing`."""

    opening: Mark = Mark()  # of the reasoning
    closing: Mark = Mark()
    headers: tuple[Mark, ...] = ()  # of the content
    before_call: str = ""  # white space
    ending: str = ""  # before the end token
    channels: bool = False
    is_open: bool = False  # the prompt has begun the reasoning


class AnswerReader:
    """The parts only grow, and are the same however the text is cut. Calls are read once their part has ended."""

    def __init__(
        self, layout: Layout, calls: CallReader | None = None, most_calls: int | None = None, is_json: bool = False
    ) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[Call] = []
        self._layout, self._calls, self._most_calls, self._is_json = layout, calls, most_calls, is_json
        self._text, self._at, self._may_be_ending, self._has_ended = "", 0, "", False
        self._reading = self._channels() if layout.channels else self._parts()

    def add(self, text: str, finish_reason: str | None) -> None:
        text, ending = self._may_be_ending + text, self._layout.ending
        if finish_reason is None:
            sure = len(text) - _begun(text, 0, ending)
            text, self._may_be_ending = text[:sure], text[sure:]
        elif finish_reason == "stop":
            text = text.removesuffix(ending)
        self._text, self._at, self._has_ended = self._text[self._at :] + text, 0, finish_reason is not None
        next(self._reading, None)

    def _parts(self) -> Waiting[None]:
        layout, calls = self._layout, self._calls
        if layout.is_open:
            yield from self._skip(layout.opening.after)
        if layout.is_open or (yield from self._take(layout.opening)):
            yield from self._until(layout.closing, self.reasoning)
            yield from self._take(layout.closing)
        yield from self._take_header()
        start = Mark(layout.before_call, calls.start if calls else "")
        if calls and not (calls.leads or self._is_json):
            yield from self._until(start, self.content)
        if (yield from self._ahead(start.tag)):
            yield from self._calls_until(Mark())
        yield from self._until(Mark(), self.content)

    def _channels(self) -> Waiting[None]:
        layout = self._layout
        while True:
            if (yield from self._take(layout.opening)):
                yield from self._until(layout.closing, self.reasoning)
            elif (yield from self._take_header()) or self._calls is None:
                yield from self._until(layout.closing, self.content)
            else:
                yield from self._calls_until(layout.closing)
            if not (yield from self._take(layout.closing)):
                return

    def _calls_until(self, mark: Mark) -> Waiting[None]:
        assert self._calls is not None
        held: list[str] = []
        yield from self._until(mark, held)
        text, done = "".join(held), 0
        for start, end, call in self._calls.read(text):
            if len(self.calls) == self._most_calls or (self._is_json and call.name not in self._calls.names):
                break
            if text[done:start].strip():
                self.content.append(text[done : _before_spacing(text, done, start, self._layout.before_call)])
            self.calls.append(call)
            done = end
        if text[done:].strip() or not done:
            self.content.append(text[done:])

    def _until(self, mark: Mark, part: list[str]) -> Waiting[None]:
        """Moves the text before `mark` into `part`, or all of it if there is none."""
        while True:
            text, at = self._text, self._at
            end = found = text.find(mark.tag, at) if mark.tag else -1
            if found < 0:
                end = len(text) - (0 if self._has_ended else _begun(text, at, mark.tag))
            self._at = end if found < 0 and self._has_ended else _before_spacing(text, at, end, mark.before)
            if self._at > at:
                part.append(text[at : self._at])
            if found >= 0 or self._has_ended:
                return
            yield

    def _ahead(self, tag: str) -> Waiting[int]:
        """The length through `tag` if it comes next, and else 0."""
        while tag:
            ahead = self._text[self._at : self._at + _MOST_INDENT + len(tag)]
            if ahead.lstrip().startswith(tag):
                return ahead.index(tag) + len(tag)
            if self._has_ended or len(ahead) == _MOST_INDENT + len(tag) or not tag.startswith(ahead.lstrip()):
                break
            yield
        return 0

    def _take(self, mark: Mark) -> Waiting[bool]:
        if length := (yield from self._ahead(mark.tag)):
            self._at += length
            yield from self._skip(mark.after)
        return length > 0

    def _take_header(self) -> Waiting[bool]:
        for header in self._layout.headers:
            if not header.tag:
                yield from self._skip(header.after)
            elif (yield from self._take(header)):
                return True
        return False

    def _skip(self, spacing: str) -> Waiting[None]:
        for character in spacing:
            while self._at == len(self._text) and not self._has_ended:
                yield
            self._at += self._text.startswith(character, self._at)


def _begun(text: str, at: int, tag: str) -> int:
    """How much of `tag` the text from `at` on ends in."""
    start = max(at, len(text) - len(tag))
    while tag and (start := text.find(tag[0], start)) >= 0:
        if tag.startswith(text[start:]):
            return len(text) - start
        start += 1
    return 0


def _before_spacing(text: str, at: int, end: int, spacing: str) -> int:
    start = max(at, end - len(spacing))
    return start + len(text[start:end].rstrip(spacing))
