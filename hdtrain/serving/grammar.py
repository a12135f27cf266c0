"""Answers that must be JSON, or a call of a tool. llguidance decides which tokens may come next."""

import json
import re
from functools import cached_property, lru_cache

import llguidance
import tokenizers
import torch
from torch import Tensor

from hdtrain.data.chat.template import any_of
from hdtrain.serving import confined
from hdtrain.serving.answer_format import CONTENT, KEY, NAME, TAG, THOUGHT, VALUE, AnswerFormat
from hdtrain.serving.promise import Promise
from hdtrain.serving.reading import Layout
from hdtrain.serving.requests import ApiError
from hdtrain.serving.schemas import Schema

_ARGUMENTS = rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}'
_BARE_CALL = re.compile(rf'\s*\{{\s*"name":\s*"{NAME}",\s*"(\w+)":\s*{_ARGUMENTS}\s*\}}\s*')
_ANY_TEXT = r"/(.|\n)*/"
# With any spacing allowed, a weak model writes spaces without end.
_SPACING = {"x-guidance": {"whitespace_pattern": r"[ \n]{1,16}"}}


class Grammar:
    """Of one request, whose completions come one after the other."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._unused = self._matcher = matcher

    def restart(self) -> None:
        self._matcher = self._unused.deep_copy()

    def allowed(self) -> Tensor:
        bias = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        if self._matcher.is_error():
            raise ApiError(400, f"The schema is too complex: {self._matcher.get_error().splitlines()[0]:.200}")
        return bias > 0

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    def __init__(self, backend: tokenizers.Tokenizer, vocab: int, ends: list[int]) -> None:
        self._backend, self._vocab, self._ends = backend, vocab, ends

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=self._vocab, eos_token=self._ends)

    def _compile(self, lark: str, param: str) -> Grammar:
        matcher = llguidance.LLMatcher(self._tokenizer, lark, log_level=0)
        if matcher.is_error():
            raise _refusal(param, matcher.get_error())
        return Grammar(matcher)

    def of_text(self, schema: Schema) -> Grammar:
        (rule,) = _json_rules([schema])
        return self._compile(f"start: {rule}", schema.param)

    def of_answer(self, form: AnswerFormat, layout: Layout, promise: Promise) -> Grammar:
        """JSON content, or a call of one of the tools. Reasoning may come first."""
        choices = ({"": promise.content} if promise.content else {}) | promise.arguments
        # Llama's call is bare JSON. Spelt out, it would capture all content that begins with a "name".
        bare = promise.content and _BARE_CALL.fullmatch([*form.samples(layout, of_call=True)][-1])
        if bare:
            choices |= {name: each.inside_call(name, bare[1]) for name, each in promise.arguments.items()}
        rules = [f"json_{index}: {rule}" for index, rule in enumerate(_json_rules(list(choices.values())))]
        starts = [
            self._sequence(written, name, f"json_{index}", rules)
            for index, name in enumerate(choices)
            for written in form.samples(layout, of_call=bool(name) and not bare)
        ]
        lark = "\n".join([f"start: {' | '.join(starts)}", f"ANY_TEXT: {_ANY_TEXT}", *rules])
        return self._compile(lark, next(iter(choices.values())).param)

    def _sequence(self, written: str, name: str, json_rule: str, rules: list[str]) -> str:
        """A sample answer, with rules in the places of its marks."""
        symbols = []
        opening, thought, rest = written.rpartition(THOUGHT)
        before, *after = re.split(f"{CONTENT}|{_ARGUMENTS}", rest, maxsplit=1)
        if not after:  # arguments in another form than JSON are left to the model
            before = before[: before.rindex(NAME) + len(NAME) + 1].removesuffix("<")  # not half of a token
        before = before.replace(NAME, name)
        if thought:
            tag = re.match(rf"\s*({TAG}|\S*)", before)
            assert tag is not None
            (closing, *_), following = self._literal(tag[1]), self._literal(before[tag.end() :])
            until_closed = f"ANY_TEXT {closing}"
            if not closing.startswith("<"):  # a special token is in no text, but a tag must end it where it first comes
                rules.append(f"thought_{len(rules)}[lazy]: {until_closed}")
                until_closed = f"thought_{len(rules) - 1}"
            symbols += [*self._literal(opening), until_closed, *following]
        else:
            symbols += self._literal(before)
        if after:
            return " ".join([*symbols, json_rule, *self._literal(after[0].replace(NAME, name))])
        return " ".join([*symbols, f"(ANY_TEXT | {' | '.join(self._special_symbols(rest))})*"])

    def _literal(self, text: str) -> list[str]:
        """llguidance takes a special token by its id, and never as text."""
        parts = self._special.split(text)
        return [
            f"<[{self._backend.token_to_id(part)}]>" if index % 2 else _in_lexemes(part)
            for index, part in enumerate(parts)
            if part
        ]

    def _special_symbols(self, text: str) -> list[str]:
        return [symbol for symbol in dict.fromkeys(self._literal(text)) if symbol.startswith("<")] or ["ANY_TEXT"]

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._backend.get_added_tokens_decoder().items()
        return re.compile(f"({any_of(each.content for at, each in added if self._tokenizer.is_special_token(at))})")


def _in_lexemes(text: str) -> str:
    """The lexer never goes back, so a brace that may also begin JSON must stand alone."""
    return " ".join(json.dumps(part) for part in re.split(r"({)", text) if part)


def _json_rules(schemas: list[Schema]) -> list[str]:
    """Only what another process has survived is compiled in this one."""
    texts = tuple(json.dumps(_SPACING | each.for_grammar) for each in schemas)
    if reason := _objection(texts):
        raise _refusal(" or ".join(dict.fromkeys(each.param for each in schemas)), reason)
    return [f"%json {text}" for text in texts]


@lru_cache(32)
def _objection(schemas: tuple[str, ...]) -> str:
    return confined.objection(list(map(json.loads, schemas)))


def _refusal(param: str, error: str) -> ApiError:
    first, *details = error.splitlines()
    reason = " ".join([re.sub(r"^at \S+ ", "", first), *(each for each in details if each.startswith("error: "))])
    return ApiError(400, f"{param}: the schema cannot be enforced: {reason:.200}", param.split()[0])
