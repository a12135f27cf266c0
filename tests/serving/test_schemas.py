"""Schemas are enforced or refused. Pydantic judges the answers of a model that draws any allowed byte."""

import datetime
import enum
import json
import random
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import llguidance
import pytest
from pydantic import UUID4, AfterValidator, AnyUrl, BaseModel, BeforeValidator, Field, IPvAnyAddress, TypeAdapter

from hdtrain.serving.grammar import Grammars
from hdtrain.serving.promise import Promise
from hdtrain.serving.requests import ApiError
from hdtrain.serving.schemas import MOST_DEPTH, MOST_REFERENCES, Schema

Side, Level = enum.StrEnum("Side", ["left", "right"]), enum.IntEnum("Level", ["low", "high"])
BYTES = llguidance.LLTokenizer("byte")


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    next: Annotated["Leaf | Branch", Field(discriminator="kind")]


class Everyday(BaseModel):
    maybe: int | None
    side: Side = Field(description="A reference with a sibling.")
    tree: Annotated[Leaf | Branch, Field(discriminator="kind")]
    when: tuple[datetime.datetime, datetime.date, datetime.time]
    ids: tuple[UUID, UUID4, IPvAnyAddress, Path]
    sides: set[Side]
    by_side: dict[Side, bool]
    by_level: dict[Level, bool]
    by_id: dict[UUID4, None]
    share: float = Field(gt=0, le=1)
    even: Annotated[int, BeforeValidator(int), Field(ge=2, lt=99)]
    code: str = Field(pattern=r"^[A-Z]+$", min_length=2, max_length=4)


def grammar_of(given):
    grammars = Grammars(None, BYTES.vocab_size, [BYTES.eos_token])
    grammars._tokenizer = BYTES
    return grammars.of_text(schema := Schema(given, "response_format")), Promise(schema)


def drawn(grammar, rng):
    grammar.restart()
    written = bytearray()
    while allowed := grammar.allowed()[:128].nonzero().flatten().tolist():
        closing = [each for each in b'"]},' if each in allowed]
        written.append(rng.choice(closing if closing and rng.random() < 0.6 else allowed))
        grammar.take(written[-1])
    return written.decode()


def accepts(given, text):
    grammar, promise = grammar_of(given)
    for byte in text.encode():
        if not grammar.allowed()[byte]:
            return False
        grammar.take(byte)
    try:
        promise.check(text, [])
    except ApiError:
        return False
    return True


def test_whatever_is_drawn_for_everyday_types_pydantic_takes():
    (grammar, promise), rng = grammar_of(Everyday.model_json_schema()), random.Random(0)
    for _ in range(10):
        Everyday.model_validate_json(text := drawn(grammar, rng))
    promise.check(text, [])


OLDER_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        (set[str], '["a", "b"]', '["a", "a"]'),
        (AnyUrl, '"https://example.org/a?b=1"', '"a b"'),
        (Annotated[Decimal, Field(gt=0)], "1.10", "-1"),
        (Annotated[int, AfterValidator(int), Field(multiple_of=5)], "10", "11"),
        (datetime.date, '"2024-02-29"', '"2023-02-29"'),
        (datetime.timedelta, '"P3DT4H"', '"3 days"'),
        (dict[Annotated[str, Field(max_length=2)], int], '{"ab": 1}', '{"abc": 1}'),
        (Annotated[dict[str, int], Field(min_length=2)], '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        (Annotated[set[Annotated[float, Field(multiple_of=0.01)]], Field(max_length=2**31)], "[0.07]", "[0.071]"),
        ({"type": "string", "pattern": OLDER_DECIMAL}, '"-123.45"', '"1.234"'),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "1", "3"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"x-guidance": {"lenient": True}, "items": [{"type": "null"}], "additionalItems": False}, "[null]", "[1]"),
    ],
)
def test_a_schema_takes_the_right_answer_and_not_the_wrong_one(kind, right, wrong):
    schema = kind if isinstance(kind, dict) else TypeAdapter(kind).json_schema()
    assert accepts(schema, right) and not accepts(schema, wrong)


def nested(depth, schema):
    return nested(depth - 1, {"properties": {"a": schema}}) if depth else schema


def chain(links, link):
    definitions = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(links)}
    return {"$defs": definitions | {str(links): {"type": "integer"}}, "$ref": "#/$defs/0"}


def test_maps_in_maps_are_not_multiplied_out():
    schema = {"type": "null"}
    for _ in range(12):
        schema = {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    assert len(json.dumps(Schema(schema, "tools").for_grammar)) < 3 * len(json.dumps(schema))


def test_the_stated_limits_can_be_reached():
    assert accepts(nested(MOST_DEPTH, {"type": "integer"}), '{"a": {}}')
    assert accepts(chain(MOST_REFERENCES - 1, lambda later: nested(1, later)), '{"a": {}}')


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"city": {"type": "string"}}, "'city' at # is no supported keyword"),
        ({"items": {"maxlength": 3}}, "'maxlength' at #/items"),
        ({"properties": {"a": {"not": {}}}}, "'not'"),
        ({"properties": {"a": {"required": True}}}, "required at #/properties/a cannot be true"),
        ({"type": "integer", "format": "prime"}, "'prime'"),
        ({"$ref": "other.json"}, "no schema at other.json"),
        ({"$ref": "#/$defs/Lost"}, "no schema at"),
        ({"$ref": "#"}, ""),
        ({"type": "string", "pattern": "(a)\\1"}, "backreferences"),
        (nested(MOST_DEPTH + 1, {}), f"more than {MOST_DEPTH} deep"),
        (chain(MOST_REFERENCES, lambda later: later), f"more than {MOST_REFERENCES} schemas"),
        (chain(200, lambda later: nested(40, later)), "too complex"),
        (chain(60, lambda later: {"properties": dict.fromkeys("ab", {"type": "object"} | later)}), "too complex"),
        ({"uniqueItems": True, "items": {"enum": ["a" * 999, 1, 2, 3, 4]}}, "written out"),
        ({"properties": {str(at): {} for at in range(8000)}}, "more than 4,096 properties"),
        ({"type": "array", "minItems": 2**40}, "at most 4,096"),
    ],
    ids=lambda each: json.dumps(each)[:30],
)
def test_what_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(ApiError, match=f"cannot be enforced: .*{cause}"):
        grammar_of(schema)
