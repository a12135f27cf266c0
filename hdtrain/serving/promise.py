"""What a request's schemas promise of an answer. A grammar keeps most of it, and the finished answer shows the rest."""

from dataclasses import dataclass, field

from hdtrain.serving import confined
from hdtrain.serving.arguments import json_value
from hdtrain.serving.calls import Call
from hdtrain.serving.requests import ApiError
from hdtrain.serving.schemas import Schema


@dataclass(frozen=True)
class Promise:
    content: Schema | None = None
    arguments: dict[str, Schema] = field(default_factory=dict)  # by tool
    must_call: bool = False
    may_stop_early: bool = False  # at a stop string

    @property
    def has_grammar(self) -> bool:
        return self.must_call or self.content is not None

    def check(self, content: str, calls: list[Call]) -> None:
        """Of an answer that has ended by itself."""
        if self.must_call and not (calls and all(name in self.arguments for name, _ in calls)):
            written = " ".join([content, *map(" ".join, calls)])
            raise _broken("tools", "it is no call of a tool that was asked for", written)
        if self.content is not None and not calls:
            if not _is_json(content):
                raise _broken(self.content.param, "it is not JSON", content)
            if self.may_stop_early or not self.content.is_exact:
                _check([self.content], [content])
        if bound := [call for call in calls if call.name in self.arguments]:
            _check([self.arguments[name] for name, _ in bound], [arguments for _, arguments in bound])


def _is_json(text: str) -> bool:
    try:
        return json_value(text.strip(), 0)[0] == text.strip()
    except ValueError:
        return False


def _check(schemas: list[Schema], answers: list[str]) -> None:
    if reason := confined.objection([each.whole for each in schemas], answers):
        raise _broken(schemas[0].param, reason, " ".join(answers))


def _broken(param: str, reason: str, written: str) -> ApiError:
    message = f"{param}: the answer does not follow the schema: {reason:.300}. The model wrote: {written}"
    return ApiError(400, message, param, "schema_not_followed")
