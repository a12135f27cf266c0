"""A call's arguments, from the ways that models spell values, as JSON text. What is JSON already stays as written.

A reader takes a text and a place in it, gives the JSON and where it ended, and raises ValueError at anything else.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from hdtrain.serving.schemas import Json, alternatives

quoted = partial(json.dumps, ensure_ascii=False)

WORDS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_TOKEN = re.compile(
    r"""(\s*+)(?:<\|"\|>(?P<plain>.*?)<\|"\|>|(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
    r"""|(?P<mark>[][{},:])|(?P<key>[^][{},:()"'<]++)(?=:)|(?P<word>[\w.+-]+))""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"""\\(?:x(..)|U(.{8})|(["\\/bfnrtu])|')|["\\]""")


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=float)  # int() has a limit on digits


def expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if found := re.compile(pattern).match(text, at):
        return found
    raise ValueError(f"Expected {pattern}.")


def json_value(text: str, at: int) -> tuple[str, int]:
    try:
        end = _DECODER.raw_decode(text, at)[1]
    except RecursionError as error:
        raise ValueError("It is nested too deeply.") from error
    return text[at:end], end


def json_members(text: str, at: int) -> tuple[list[tuple[str, str]], int]:
    """Of an object that has some."""
    members, mark = [], expect(r'\s*(\{)\s*(?=")', text, at)
    while mark[1]:
        key, at = json_value(text, mark.end())
        value, at = json_value(text, expect(r"\s*:\s*", text, at).end())
        members.append((json.loads(key), value))
        mark = expect(r'\s*(?:(,)\s*(?=")|\})', text, at)
    return members, mark.end()


def literal(text: str, at: int) -> tuple[str, int]:
    """JSON, also with Python's strings and constants, or Gemma's strings and bare keys."""
    parts, depth = [], 0
    while token := _TOKEN.match(text, at):
        kind, at = token.lastgroup or "", token.end()
        part = token[kind]
        if kind == "string":
            part = quoted(json.loads(f'"{_ESCAPE.sub(_as_json_escape, part[1:-1])}"', strict=False))
        elif kind in ("plain", "key"):
            part = quoted(part)
        parts += [token[1], WORDS.get(part, part)]
        depth += (part in ("[", "{")) - (part in ("]", "}"))
        if depth <= 0:
            whole = "".join(parts).lstrip()
            if json_value(whole, 0)[0] == whole:
                return whole, at
            break
    raise ValueError("Expected a value.")


def _as_json_escape(found: re.Match[str]) -> str:
    if code := found[1] or found[2]:
        return quoted(chr(min(int(code, 16), 0x110000)))[1:-1]
    return found[0] if found[3] else quoted(found[0][-1])[1:-1]


def bare(text: str, types: Collection[str], words: Collection[str]) -> str:
    """A value in a format that does not quote strings, so that only its parameter's `types` tell 3 from "3".

    Where both fit, it is a string unless the template would write the other so: `words` are its constants.
    """
    stripped = text.strip()
    if "string" in types and (stripped != text or (text in WORDS and text not in words)):
        return quoted(text)
    with suppress(ValueError):
        value, end = literal(stripped, 0)
        kind = _type_of(_DECODER.decode(value))
        if end == len(stripped) and kind != "string" and (kind in types or "string" not in types):
            return value
    return quoted(text)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def types_of(parameters: Json, key: str) -> set[str]:
    """None at all, if the schema does not say."""
    declared, types = [], set()
    for each in alternatives([parameters], parameters):
        named, patterned = (each.get(name) for name in ("properties", "patternProperties"))
        if isinstance(named, dict) and key in named:
            declared.append(named[key])
        else:
            declared += [each.get("additionalProperties"), *(patterned.values() if isinstance(patterned, dict) else ())]
    for each in alternatives(declared, parameters):
        names, values = each.get("type", []), [each["const"]] if "const" in each else each.get("enum")
        types |= {str(name).replace("integer", "number") for name in (names if isinstance(names, list) else [names])}
        types |= set(map(_type_of, values if isinstance(values, list) else []))
        types |= {"null"} if each.get("nullable") else set()
    return types
