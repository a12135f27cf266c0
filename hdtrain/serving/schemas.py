"""A request's JSON Schema, with each keyword understood or refused, in the forms that check it and that steer to it."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import permutations
from typing import Any, Self
from urllib.parse import unquote

from hdtrain.serving.requests import ApiError

Json = dict[str, Any]

MOST_DEPTH = 48  # of schemas in one another, up to a reference
MOST_REFERENCES = 256  # different ones
MOST_PROPERTIES = 4096  # of one object
_COUNTS = {"Length": 100_000, "Items": 4096, "Properties": 4096}  # that the grammar counts up to
_MOST_PERMUTED = 5  # values, whose sets the grammar lists

_OF_ONE = ("items", "additionalProperties", "propertyNames")
_OF_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_BY_NAME = ("properties", "patternProperties")
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}  # Pydantic has both
_OTHER_NAMES = _BOUNDS | {"multiple_of": "multipleOf"}
_KEYWORDS: dict[str, tuple[type[Any], ...]] = {
    **dict.fromkeys(_OF_ONE, (dict, bool)),
    **dict.fromkeys((*_OF_A_LIST, "enum", "required"), (list,)),
    **dict.fromkeys((*_BY_NAME, "discriminator"), (dict,)),
    **dict.fromkeys((*_BOUNDS.values(), "multipleOf"), (int, float)),
    **dict.fromkeys((side + counted for side in ("min", "max") for counted in _COUNTS), (int,)),
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    **{"type": (str, list), "uniqueItems": (bool,), "const": (object,)},
}
_ANNOTATIONS = (
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "nullable", "contentEncoding", "contentMediaType"),
)

_LEAP = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = f"(?:{_LEAP}-02-29|{_YEAR}-(?:02-(?:[01][0-9]|2[0-8])|(?:0[13-9]|1[0-2])-[0-3][0-9]))"
_UUID = "^H{8}-H{4}-VH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
_BASE64 = "^(?:X{4})*(?:X{2}==|X{3}=)?$"
_FORMATS: dict[str, Json] = {
    **{name: {"format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    # llguidance's own have a 29th of February in any year, and a 61st second.
    "date": {"format": "date", "pattern": f"^{_DAY}$"},
    "date-time": {"format": "date-time", "pattern": f"^{_DAY}.{{7}}[0-5]"},
    "time": {"format": "time", "pattern": "^.{6}[0-5]"},
    **{f"uuid{version}": {"pattern": _UUID.replace("V", version)} for version in "1345678"},
    **{name: {"format": "uri"} for name in ("url", "multi-host-uri")},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "base64": {"pattern": _BASE64.replace("X", "[A-Za-z0-9+/]")},
    "base64url": {"pattern": _BASE64.replace("X", "[A-Za-z0-9_-]")},
    "fraction": {"pattern": "^-?[0-9]+(?:/[1-9][0-9]*)?$"},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    **{name: {} for name in ("path", "file-path", "directory-path", "password", "binary", "int64", "float", "double")},
}
_OF_A_DECIMAL = "^(?!^[-+.]*$)"  # how Pydantic 2.12 begins its pattern; llguidance cannot look ahead


class Schema:
    """`whole` means what the given one does. `for_grammar` is llguidance's, and allows more unless `is_exact`."""

    def __init__(self, given: Json, param: str) -> None:
        self.param, self.is_exact = param, True
        self._given, self._references = given, ["#"]
        self._room, definitions = 2**16 + 16 * len(json.dumps(given)), {}
        for at, reference in enumerate(self._references):  # which grow meanwhile
            definitions[str(at)] = self._understood(self._copied(_resolved(reference, given)), reference, 0)
        self.whole: Json = {"$ref": "#/$defs/0", "$defs": definitions}
        self.for_grammar = copy.deepcopy(self.whole)
        for each in list(_inside(self.for_grammar["$defs"].values())):
            self._fit_to_grammar(each)

    def inside_call(self, name: str, key: str) -> Self:
        """Its grammar is that of a whole call, which has the arguments under `key`."""
        call, members = copy.copy(self), {"name": {"const": name}, key: {"$ref": self.for_grammar["$ref"]}}
        closed = {"type": "object", "properties": members, "required": list(members), "additionalProperties": False}
        call.for_grammar = closed | {"$defs": self.for_grammar["$defs"]}
        return call

    def _refusal(self, reason: str) -> ApiError:
        return ApiError(400, f"{self.param}: the schema cannot be enforced: {reason}", self.param)

    def _copied(self, part: Any, times: int = 1) -> Any:
        """Whatever is written out again counts, or a short schema could fill the memory."""
        self._room -= times * len(json.dumps(part))
        if self._room < 0:
            raise self._refusal("it is too complex once its references are written out.")
        return part

    def _understood(self, given: Any, path: str, depth: int) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise self._refusal(f"there is no schema at {path:.200}.")
        if depth > MOST_DEPTH:
            raise self._refusal(f"it is nested more than {MOST_DEPTH} deep.")
        if isinstance(given.get("items"), list):  # a tuple, before draft 2020
            given = given | {"prefixItems": given["items"], "items": given.get("additionalItems", True)}
            given.pop("additionalItems", None)
        schema: Json = {}
        for name, value in given.items():
            if name in _ANNOTATIONS or name.startswith("x-"):
                continue
            if (name := _OTHER_NAMES.get(name, name)) not in _KEYWORDS:
                raise self._refusal(f"{name!r:.80} at {path:.200} is no supported keyword. Remove it, or prefix x-.")
            if not issubclass(type(value), _KEYWORDS[name]):
                raise self._refusal(f"{name} at {path:.200} cannot be {json.dumps(value):.80}.")
            here = f"{path}/{name}"
            if name in _OF_ONE:
                value = self._understood(value, here, depth + 1)
            elif name in _OF_A_LIST:
                value = [self._understood(each, f"{here}/{at}", depth + 1) for at, each in enumerate(value)]
            elif name in _BY_NAME:
                if len(value) > MOST_PROPERTIES:
                    raise self._refusal(f"there are more than {MOST_PROPERTIES:,} {name} at {path:.200}.")
                value = {key: self._understood(each, f"{here}/{key}", depth + 1) for key, each in value.items()}
            schema[name] = self._numbered(value) if name == "$ref" else value
        if (name := schema.pop("format", None)) is not None:
            if name not in _FORMATS:
                raise self._refusal(f"the format {name!r:.80} at {path:.200} is unknown. Give a pattern instead.")
            _add(schema, _FORMATS[name])
        if "propertyNames" in schema:  # Pydantic has an IntEnum's values there, though keys are text
            with suppress(LookupError):
                names = self._copied(_values(given["propertyNames"], self._given))
                schema["propertyNames"] = {"enum": [each if isinstance(each, str) else str(each) for each in names]}
        return schema

    def _numbered(self, reference: str) -> str:
        if reference not in self._references:
            if len(self._references) > MOST_REFERENCES:
                raise self._refusal(f"it refers to more than {MOST_REFERENCES} schemas.")
            self._references.append(reference)
        return f"#/$defs/{self._references.index(reference)}"

    def _fit_to_grammar(self, schema: Json) -> None:
        tag = schema.pop("discriminator", {}).get("propertyName")
        for each in alternatives([schema] * isinstance(tag, str), self.for_grammar):
            if self._copied(tag) in each.get("properties", ()) and tag not in each.setdefault("required", []):
                each["required"].append(tag)  # even with a default, since it alone tells the members apart
        before = schema.copy()
        if "oneOf" in schema:
            _add(schema, {"anyOf": schema.pop("oneOf")})
        if schema.pop("uniqueItems", False) and "prefixItems" not in schema:
            with suppress(LookupError):
                if len(values := _values(schema["items"], self.whole)) <= _MOST_PERMUTED:
                    sets = [list(each) for size in range(len(values) + 1) for each in permutations(values, size)]
                    self._copied(values, len(sets))
                    schema["items"] = True
                    _add(schema, {"enum": sets})
        if "propertyNames" in schema:
            self._name_the_keys(schema, schema.pop("propertyNames"))
        for counted, most in _COUNTS.items():
            if schema.get(f"min{counted}", 0) > most:
                raise self._refusal(f"min{counted} may be at most {most:,}.")
            if schema.get(f"max{counted}", 0) > most:
                del schema[f"max{counted}"]
        if schema.get("pattern", "").startswith(_OF_A_DECIMAL):
            whole, places = [*re.findall(r"\\d\{0,(\d+)\}(?=\\\.|0\*\$\))", schema["pattern"]), "", ""][:2]
            schema["pattern"] = rf"^-?[0-9]{{1,{whole}}}(?:\.[0-9]{{1,{places}}})?$".replace("{1,0}", "{1}")
        # The grammar lets a key come twice, and rounds numbers.
        numbers = [schema.get(name) for name in (*_BOUNDS.values(), "const", "enum")]
        is_long = re.search(r"\d{16}|\de[+-]", json.dumps(numbers))
        self.is_exact &= schema == before and not schema.keys() & {"minProperties", "multipleOf"} and not is_long

    def _name_the_keys(self, schema: Json, names: Any) -> None:
        if schema.keys() & {*_BY_NAME, "required"} or not isinstance(names, dict):
            return
        definitions = self.for_grammar["$defs"]
        values = {"$ref": f"#/$defs/{len(definitions)}"}
        definitions[str(len(definitions))] = schema.get("additionalProperties", True)
        if "enum" in names and not schema.keys() & {"minProperties", "maxProperties"}:
            schema |= {"properties": dict.fromkeys(names["enum"], values), "additionalProperties": False}
        elif "enum" in names or "pattern" in names:
            listed = "|".join(re.sub(r"[][\\.+*?(){}|^$]", r"\\\g<0>", each) for each in names.get("enum", ()))
            pattern = names.get("pattern", f"^(?:{listed})$")
            schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _add(schema: Json, more: Json) -> None:
    if schema.keys() & more.keys():
        schema["allOf"] = [*schema.get("allOf", []), more]
    else:
        schema |= more


def _inside(schemas: Iterable[Any]) -> Iterator[Json]:
    for schema in schemas:
        if isinstance(schema, dict):
            yield schema
            yield from _inside(schema.get(name) for name in _OF_ONE)
            yield from _inside(each for name in _OF_A_LIST for each in schema.get(name, ()))
            yield from _inside(each for name in _BY_NAME for each in schema.get(name, {}).values())


def _resolved(reference: Any, root: Any) -> Any:
    """None for all but a pointer to a place in `root`. Nothing is ever fetched."""
    start, *steps = unquote(str(reference)).split("/")
    with suppress(LookupError, TypeError, ValueError):
        for step in steps:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        return root if start == "#" else None
    return None


def alternatives(schemas: list[Any], root: Json) -> Iterator[Json]:
    """These, and those that they refer to or combine, each once. They need not be valid."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [_resolved(schema["$ref"], root)] if "$ref" in schema else []
            for name in ("anyOf", "oneOf", "allOf"):
                waiting += schema[name] if isinstance(schema.get(name), list) else []


def _values(schema: Any, root: Json) -> list[Any]:
    """Raises LookupError unless it is a list of values and no more, or a reference to one."""
    if isinstance(schema, dict) and schema.keys() == {"$ref"}:
        schema = _resolved(schema["$ref"], root)
    if not isinstance(schema, dict) or schema.keys() - {"type", "enum", "const", *_ANNOTATIONS}:
        raise LookupError
    if not isinstance(values := [schema["const"]] if "const" in schema else schema["enum"], list):
        raise LookupError
    return values
