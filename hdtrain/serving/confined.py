"""Work on a client's schema, in a process of its own with little time, memory and stack.

A few lines of schema can make native code overflow its stack or fill the memory, and no rule foresees them all.
This file is also that process's program, so it imports nothing of hdtrain.
"""

import json
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache
from typing import Any

import llguidance

MOST_SECONDS = 2  # of the CPU
MOST_MIB = 256
STACK_BYTES = 2**22  # a fraction of what the server's threads have


def objection(schemas: list[Any], answers: list[str] | None = None) -> str:
    """Why a schema makes no grammar or, with an answer for each, why one does not fit. Empty if all is well."""
    given = json.dumps([json.dumps(schemas), answers])
    done = subprocess.run([sys.executable, "-P", __file__], input=given, capture_output=True, text=True)
    if done.returncode:
        return f"it is too complex for {MOST_SECONDS} seconds and {MOST_MIB} MiB"
    return str(json.loads(done.stdout))


@cache
def _matcher(schema: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(llguidance.LLTokenizer("byte"), f"start: %json {schema}", log_level=0)


def _of_grammars(schemas: str) -> Iterator[str]:
    for schema in json.loads(schemas):
        matcher = _matcher(json.dumps(schema))
        first = matcher.compute_logit_bias()
        if matcher.is_error():
            yield matcher.get_error()
        elif not any(first[:128]):
            yield "no JSON fits it"


def _of_answers(schemas: str, answers: list[str]) -> Iterator[str]:
    import jsonschema

    def as_the_grammar_does(keyword: str) -> Any:
        def check(validator: Any, wanted: str, value: Any, schema: Any) -> Iterator[Exception]:
            if isinstance(value, str):
                matcher = _matcher(json.dumps({"type": "string", keyword: wanted})).deep_copy()
                text = list(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
                if matcher.is_error():  # a pattern that looks around
                    yield from jsonschema.Draft202012Validator.VALIDATORS[keyword](validator, wanted, value, schema)
                elif matcher.try_consume_tokens(text) < len(text):
                    yield jsonschema.ValidationError(f"{value!r:.80} does not have the {keyword} {wanted!r}")

        return check

    def exactly(number: str) -> Decimal | int:
        return int(value) if (value := Decimal(number)) == value.to_integral_value() else value

    keywords = {keyword: as_the_grammar_does(keyword) for keyword in ("format", "pattern")}
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, keywords)
    for schema, answer in zip(json.loads(schemas, parse_float=exactly), answers, strict=True):
        for error in validator(schema).iter_errors(json.loads(answer, parse_float=exactly)):
            yield f"at {error.json_path}, {error.message}"


def _main() -> None:
    for limit, most in (("CPU", MOST_SECONDS), ("DATA", MOST_MIB * 2**20), ("CORE", 0)):
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (most, most))
    threading.stack_size(STACK_BYTES)
    schemas, answers = json.load(sys.stdin)
    objections = _of_grammars(schemas) if answers is None else _of_answers(schemas, answers)
    try:
        found = ThreadPoolExecutor().submit(next, objections, "").result()
    except Exception as error:  # jsonschema fails in any way on a schema that is not valid
        found = repr(error)
    print(json.dumps(found))


if __name__ == "__main__":
    _main()
