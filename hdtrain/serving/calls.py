"""The ways that models write tool calls. Text is a call only if all of it is understood; the rest stays content."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from transformers.utils.chat_parsing import parse_response

from hdtrain.serving.arguments import bare, expect, json_members, json_value, literal, quoted, types_of
from hdtrain.serving.schemas import Json

_MOST_MALFORMED = 64  # calls in an answer, as each may take a search to its end
_NAME = r"(?P<name>[\w.-]+)"
_KEYWORD = r"(?:,\s*)?(?P<key>[\w.-]+)="


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Syntax:
    """A call is `start`, `head`, its arguments and `tail`. All but `start` are patterns.

    Arguments are one value, or pairs that begin with `key`. With no name in `head`, that value holds the name too.
    """

    start: str
    head: str
    tail: str
    again: str = "(?!)"  # in place of `start`, right after a call
    value: Callable[[str, int], tuple[str, int]] = json_value
    key: str = ""
    value_end: str = ""  # of a value that is written with no escapes
    leads: bool = False  # nothing but its place at the start sets a call apart from content
    # What the models of this syntax write, though their templates may not.
    thinking: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    headers: tuple[str, ...] = ()


_PYTHON = Syntax(
    "<|tool_call_start|>",
    rf"\[?{_NAME}\(",
    r"\)(?:\]<\|tool_call_end\|>|(?=,\s*[\w.-]+\())",
    again=r",\s*",
    value=literal,
    key=_KEYWORD,
)
SYNTAXES = (
    Syntax("<tool_call>", r"\s*(?=\{)", r"\s*(?:</tool_call>|\Z)"),  # Hermes, Qwen
    Syntax("{", r'(?=\s*"(?:name|type)")', r"\s*\Z", leads=True),  # Llama
    Syntax(  # Qwen3.5, Qwen3-Coder, Nemotron
        "<tool_call>",
        rf"\s*<function={_NAME}>",
        r"\s*</function>\s*</tool_call>",
        key=r"\s*<parameter=(?P<key>[^>\n]+)>\n?",
        value_end=r"\n?</parameter>",
    ),
    Syntax(  # GLM, Laguna
        "<tool_call>",
        rf"\s*{_NAME}(?=\s*<)",
        r"\s*</tool_call>",
        key=r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        value_end="</arg_value>",
    ),
    Syntax(  # gpt-oss, which names the recipient before the channel or after it
        "",
        rf"\s*(?:<\|channel\|>\w+\s+)?to=functions\.{_NAME}\s*(?:<\|channel\|>\w+\s*)?(?:<\|constrain\|>\s*)?"
        r"(?:json|code)?\s*<\|message\|>\s*",
        r"\s*(?:<\|call\|>)?",
        headers=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    ),
    Syntax(  # Gemma
        "<|tool_call>",
        f"call:{_NAME}",
        r"<tool_call\|>",
        value=literal,
        thinking=("<|channel>thought\n", "\n<channel|>"),
    ),
    Syntax(  # DeepSeek V3 and V3.1
        "<｜tool▁calls▁begin｜>",
        rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>(?=[\w.-]+\n))?{_NAME}(?:<｜tool▁sep｜>|\n```json)\s*",
        r"\s*(?:```)?<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?",
        again=r"\s*",
    ),
    Syntax(  # DeepSeek V4
        "<｜DSML｜ calls>",
        rf'\s*<｜DSML｜ invoke name="{_NAME}">',
        r"\s*</｜DSML｜ invoke>(?:\s*</｜DSML｜ calls>)?",
        again="",
        key=r'\s*<｜DSML｜ parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">',
        value_end="</｜DSML｜ parameter>",
    ),
    _PYTHON,  # LFM
    replace(_PYTHON, key=_KEYWORD + "(?P<quote>['\"])?"),
    replace(_PYTHON, start="<function_calls>", tail=r"\)(?:</function_calls>|(?=\n[\w.-]+\())", again="\n"),  # Olmo
    Syntax("[TOOL_CALLS]", rf"{_NAME}\[ARGS\]\s*", ""),  # Mistral
    Syntax("", r"[\w.-]*<\|content_invoke_tool_json\|>", ""),  # Inkling
    Syntax(  # Muse
        "",
        rf'\s*to=[\w.-]+<\|message\|><atem:function_calls>\s*<atem:invoke name="{_NAME}">',
        r"\s*</atem:invoke>\s*</atem:function_calls>",
        key=r'\s*<atem:parameter name="(?P<key>[^"]+)">',
        value_end="</atem:parameter>",
        headers=(" to=commentary<|message|>",),
    ),
)


class CallReader:
    """`parameters` are each tool's, and `words` how the template spells true, false and null."""

    def __init__(self, syntax: Syntax, parameters: dict[str, Json], words: Collection[str] = ()) -> None:
        self.start, self.leads, self.names = syntax.start, syntax.leads, parameters.keys()
        self._syntax, self._words = syntax, words
        self._types = cache(lambda name, key: types_of(parameters.get(name, {}), key))

    def read(self, text: str) -> Iterator[tuple[int, int, Call]]:
        """Each call, after where it starts and ends."""
        syntax, at, malformed = self._syntax, 0, 0
        first = re.compile(re.escape(syntax.start) + syntax.head)
        following = re.compile(syntax.again + syntax.head)
        head = first.search(text) if syntax.start else first.match(text)
        while head and malformed < _MOST_MALFORMED:
            try:
                call, at = self._call(text, head)
            except ValueError:
                malformed += 1
                head = first.search(text, head.end()) if syntax.start and not syntax.leads else None
            else:
                yield head.start(), at, call
                head = following.match(text, at) or (first.search(text, at) if syntax.start else None)

    def _call(self, text: str, head: re.Match[str]) -> tuple[Call, int]:
        syntax = self._syntax
        if "name" not in head.groupdict():
            call, at = _named_inside(text, head.start() if syntax.leads else head.end(), syntax.leads)
        else:
            read = partial(self._pairs, head["name"]) if syntax.key else syntax.value
            arguments, at = read(text, head.end())
            call = Call(head["name"], arguments)
        if not call.arguments.startswith("{"):
            raise ValueError("The arguments are no object.")
        return call, expect(syntax.tail, text, at).end()

    def _pairs(self, name: str, text: str, at: int) -> tuple[str, int]:
        syntax, members = self._syntax, []
        while key := re.compile(syntax.key).match(text, at):
            marks = key.groupdict()
            if not (closing := marks.get("quote") or syntax.value_end):
                value, at = syntax.value(text, key.end())
            elif end := self._end_of_value(closing, text, key.end()):
                value, at = text[key.end() : end.start()], end.end()
                if marks.get("quote") or marks.get("string") == "true":
                    value = quoted(value)
                else:
                    value = bare(value, () if marks.get("string") else self._types(name, key["key"]), self._words)
            else:
                raise ValueError("A value has no end.")
            members.append(f"{quoted(key['key'])}: {value}")
        return f"{{{', '.join(members)}}}", at

    def _end_of_value(self, closing: str, text: str, at: int) -> re.Match[str] | None:
        """A value may hold tags. So `closing` counts before a key, or before the last tail ahead of another call."""
        syntax, found = self._syntax, None
        key, head = (re.sub(r"\?P<\w+>", "?:", each) for each in (syntax.key, syntax.head))
        end = f"{closing}(?=(?P<more>{key})|{syntax.tail})"
        end_or_call = re.compile(rf"{end}|(?P<call>(?!(?<=\s)\s)(?:{re.escape(syntax.start)}|{syntax.again}){head})")
        later = re.compile(end).search(text, at)
        while later and later.lastgroup != "call" and not (found and found["more"]):
            found, later = later, end_or_call.search(text, later.end())
        return found


def _named_inside(text: str, at: int, needs_arguments: bool) -> tuple[Call, int]:
    members, at = json_members(text, at)
    match sorted(each for each in members if each != ("type", '"function"')):
        case [("name", name)] if not needs_arguments:
            arguments = "{}"
        case [("args" | "arguments", arguments), ("name", name)] | [("name", name), ("parameters", arguments)]:
            if arguments.startswith('"'):  # JSON as text, as OpenAI has it
                arguments = json.loads(arguments).strip()
        case _:
            raise ValueError("It has other members than a name and arguments.")
    if not name.startswith('"') or json_value(arguments, 0)[0] != arguments:
        raise ValueError("The name is no text, or the arguments are no JSON.")
    return Call(json.loads(name), arguments), at


class TemplateCallReader(CallReader):
    """For any other syntax, by the response template that a tokenizer brings. Its calls end the answer."""

    def __init__(self, start: str, end: str, template: Json, parameters: dict[str, Json]) -> None:
        self.start, self.leads, self.names, self._end = start, False, parameters.keys(), end
        tools = [{"name": name, "parameters": each} for name, each in parameters.items()]
        self._parse = partial(parse_response, response_template=template, prefix="", tools=tools)

    def read(self, text: str) -> Iterator[tuple[int, int, Call]]:
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            message = self._parse(text + self._end)
            functions = [each["function"] for each in message["tool_calls"]]
            calls = [Call(str(each["name"]), quoted(each.get("arguments", {}))) for each in functions]
            if message.get("content", "").strip() in ("", self._end):
                yield from ((0, len(text), call) for call in calls)
