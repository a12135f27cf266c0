"""The requests of OpenAI's API, and their limits."""

from collections.abc import Container
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

MOST_BODY_BYTES = 8 * 2**20
MOST_CHOICES = 128  # prompts × n
MOST_ALTERNATIVES = 20
MOST_TOOLS = 128
MOST_SCHEMA_CHARACTERS = 2**17  # of all in a request

# Clients send these, and they change no answer.
_IGNORED = ("user", "store", "metadata", "service_tier", "prompt_cache_key", "safety_identifier")
# These are taken only with a value that asks for nothing.
_UNSUPPORTED = {"suffix": ("",), "best_of": (1,)}
_OF_CHATS: dict[str, Any] = {"tools": ([],), "tool_choice": ("none", "auto"), "parallel_tool_calls": (True, False)}

Stop = Annotated[str, Field(max_length=256)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which changes no answer


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it is enforced either way

    @model_validator(mode="before")
    @classmethod
    def _has_a_schema(cls, given: Any) -> Any:
        if isinstance(given, dict) and ("schema" not in given or "schema_" in given):
            raise ApiError(400, 'response_format: json_schema must be {"name": …, "schema": {…}}.', "response_format")
        return given


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @property
    def wanted(self) -> dict[str, Any] | None:
        """The schema of the answer, if it has one."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = 'response_format of type "json_schema" needs a json_schema, and no other takes one.'
            raise ApiError(400, message, "response_format")
        if self.json_schema is not None:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


def refuse_stray_schemas(given: dict[str, Any], places: Container[str], param: str) -> None:
    """In an object that may have any fields, a schema outside its `places` would bind nothing."""
    for name, value in given.items():
        fields = value if isinstance(value, dict) else {}
        is_one = fields.keys() & {"properties", "schema", "$ref", "anyOf"} or name in ("properties", "strict")
        if name not in places and (is_one or fields.get("type") in ("object", "json_object", "json_schema")):
            remedy = "A schema goes into response_format, or into a function's parameters, beside its strict."
            raise ApiError(400, f"{param}: {name!r:.80} has no effect here. {remedy}", param)


class Function(BaseModel):
    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class Request(BaseModel):
    """A sampling setting of None is the model's own."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        for name, harmless in (_UNSUPPORTED | ({} if "tools" in cls.model_fields else _OF_CHATS)).items():
            if given.pop(name, harmless[0]) not in harmless:
                raise ApiError(400, f"This server does not support {name}.", name, "unsupported_parameter")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = str(first["loc"][0])[:80] if first["loc"] else None
            reason = first["msg"]
            if first["type"] == "extra_forbidden":
                param, reason = ".".join(map(str, first["loc"]))[:80], "This server has no such parameter"
            raise ApiError(400, f"{param or 'The request'}: {reason}.", param) from error

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class CompletionRequest(Request):
    prompt: Any  # checked by hand, as a union would report a mistake once for each element and each member
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)

    @property
    def prompts(self) -> list[str | list[Any]]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MOST_CHOICES:
            raise ApiError(400, f"A request may ask for at most {MOST_CHOICES} completions.", "prompt")
        for prompt in prompts:
            if not isinstance(prompt, str | list) or (isinstance(prompt, list) and set(map(type, prompt)) - {int}):
                raise ApiError(400, "prompt is a text, a list of token ids, or a list of either.", "prompt")
        return prompts


class ChatRequest(Request):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=4096, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    tools: list[dict[str, Any]] = Field([], max_length=MOST_TOOLS)  # as given, since the template writes all of it
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            Tool.model_validate(tool, strict=True)
            refuse_stray_schemas(tool, ["function"], "tools")
            refuse_stray_schemas(tool["function"], ["parameters", "strict", "return"], "tools")
        if len({tool["function"]["name"] for tool in tools}) < len(tools):
            raise ApiError(400, "tools: two have the same name.", "tools")
        return tools

    @field_validator("messages")
    @classmethod
    def _hold_no_schema(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for message in messages:
            refuse_stray_schemas(message, ["content", "parsed"], "messages")  # OpenAI's client adds the second
        return messages

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        if isinstance(self.tool_choice, dict):
            return [tool for tool in self.tools if tool["function"]["name"] == self.tool_choice["function"]["name"]]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @model_validator(mode="after")
    def _a_forced_tool_is_given(self) -> Self:
        if isinstance(choice := self.tool_choice, dict):
            Tool.model_validate(choice)
            if choice not in self.tools:
                refuse_stray_schemas(choice | choice["function"], ["function"], "tool_choice")
        if self.must_call and not self.callable_tools:
            raise ApiError(400, "tool_choice asks for a tool that is not among the tools.", "tool_choice")
        return self

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs=true.", "top_logprobs")
        return self
