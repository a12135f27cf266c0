"""From the common schemas of conversations to one: OpenAI's messages, as chat templates read them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from hdtrain.data.chat.loss_masks import RECORD_MARKS, TOKEN_FIELDS, turn_mark, turn_masks
from hdtrain.data.read.values import BadRecord, decoded, excerpt, objects, without_union

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
SIDES = ("chosen", "rejected")
_CALLERS = ("function_call", "tool_call")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}

_TURNS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs")
_ANSWERS = ("output", "response", "completion", "solution", "answer", "target", "targets")
_SYSTEM = ("system", "system_prompt")
_DETAILS = ("input", "context")
_TOOLS = ("tools", "functions")
_VARIABLES = ("chat_template_kwargs", "documents")
_MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
BESIDE_A_PROMPT = (*_SYSTEM, *_DETAILS, *_TOOLS, *_VARIABLES, "history")
# What these say must be in the conversation. Any other field is taken for a note about the record.
_CONTENT = (
    *(*_TURNS, *_QUESTIONS, *_ANSWERS, *BESIDE_A_PROMPT, *REASONING),
    *("passage", "choices", "options", "rationale"),
    *(f"{side}_{name}" for side in SIDES for name in REASONING),
)
FIELDS = (*_CONTENT, "enable_thinking", *_MEDIA, *TOKEN_FIELDS, *RECORD_MARKS)
_TEXT_PARTS = (None, "text", "input_text", "output_text", *REASONING)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # for the template
    learnt: list[int]  # the answers that have a loss, by their place in `messages`
    unlearnt: int  # how many others are marked so


def without_blanks(record: Any) -> Any:
    """pandas has NaN for an empty cell, and a column of reasoning may only say whether the answer has any."""

    def is_blank(name: str, value: Any) -> bool:
        is_switch = name in REASONING and (isinstance(value, bool) or value in ("on", "off"))
        return is_switch or (isinstance(value, float) and math.isnan(value))

    return (
        {key: item for key, item in record.items() if not is_blank(key, item)} if isinstance(record, dict) else record
    )


def without_remarks(pair: dict[str, Any]) -> dict[str, Any]:
    """A pair's rationale is its judge's, and its answer may be given once more."""
    answers = [pair.get(side) for side in SIDES]
    return {key: item for key, item in pair.items() if key != "rationale" and not (key in _ANSWERS and item in answers)}


def conversation_field(record: dict[str, Any]) -> str | None:
    """The field by which a record is known for a conversation."""
    return _first(record, _TURNS) or (_first(record, _ANSWERS) and _first(record, _QUESTIONS))


def _first(record: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """A table that joins several schemas has all their columns, mostly empty."""
    present = [name for name in names if record.get(name) is not None]
    return next((name for name in present if record[name] != ""), present[0] if present else None)


def prompt_field(record: dict[str, Any]) -> str | None:
    return next((name for name in (*_TURNS, *_QUESTIONS) if record.get(name) not in (None, "", [])), None)


def conversation(record: Any) -> Conversation:
    if not isinstance(record, dict) or not (field := conversation_field(record)):
        found = excerpt(list(record) if isinstance(record, dict) else record)
        raise BadRecord(
            f'no "messages" field (found {found}); a conversation is {{"messages": [{{"role": "user", "content": '
            '"…"}, {"role": "assistant", "content": "…"}]}, or has a form such as ShareGPT or Alpaca.'
        )
    rest = _copy(record)
    history, prompt = _take_prompt(rest, prompt_field(rest) or field)
    messages, given = _messages([*history, *prompt]), 0
    is_answered = field in _TURNS and messages and messages[-1]["role"] == "assistant"
    if not is_answered and (name := _first(rest, _ANSWERS)):
        given = 0 if history else len(messages)
        answer = as_turns(rest.pop(name), {"role": "assistant"})
        if len(answer) == 1 and not _first(answer[0], REASONING):
            answer = [answer[0] | {name: rest.pop(name) for name in REASONING if rest.get(name)}]
        messages += _messages(answer, len(messages))
    return _completed(rest, [messages], given)[0]


def sides(record: dict[str, Any]) -> list[Conversation]:
    """The chosen and the rejected conversation of a preference pair."""
    rest = _copy(record)
    chosen, rejected = (_messages(as_turns(rest[side], {"role": "assistant"})) for side in SIDES)
    if (field := prompt_field(rest)) and chosen[0]["role"] == "assistant":
        history, turns = _take_prompt(rest, field)
        prompt = _messages([*history, *turns])
        chosen, rejected, given = prompt + chosen, prompt + rejected, len(prompt)
    else:  # each has the prompt
        given = len(list(takewhile(lambda both: both[0] == both[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    if not given:
        raise BadRecord(f'it has no "prompt", and the two sides do not begin with one (found {excerpt(list(rest))}).')
    if chosen[given]["role"] != "assistant" or rejected[given]["role"] != "assistant":
        raise BadRecord('"chosen" and "rejected" must each go on from the same prompt with an answer.')
    return _completed(rest, [chosen, rejected], given)


def _copy(record: dict[str, Any]) -> dict[str, Any]:
    """Fields are taken out of it as they are read."""
    return without_union(record) if _is_from_a_table(record) else dict(record)


def _messages(turns: list[Any], before: int = 0) -> list[Message]:
    return [message(number, turn) for number, turn in enumerate(turns, before + 1)]


def _completed(rest: dict[str, Any], chats: list[list[Message]], given: int) -> list[Conversation]:
    """With the rest of their record. The first `given` messages are only the prompt."""
    system = []
    if (name := _first(rest, _SYSTEM)) and rest[name] != "" and not any(m["role"] == "system" for m in chats[0][:1]):
        system = _messages(as_turns(rest.pop(name), {"role": "system"}), -1)
    tools, variables, found = _take_tools(rest), _take_variables(rest), []
    for messages in chats:
        learnt = [len(system) + at for at in _learnt(rest, messages) if at >= given]
        unlearnt = sum(each["role"] == "assistant" for each in messages[given:]) - len(learnt)
        found.append(Conversation(system + messages, tools, variables, learnt, unlearnt))
    if name := unread_field(rest, [system, chats, tools, variables]):
        raise BadRecord(f'"{name}" would not reach the model. Put what it says into a message, or remove the field.')
    return found


def _learnt(record: dict[str, Any], messages: list[Message]) -> Iterator[int]:
    if all(each["role"] != "assistant" for each in messages):
        raise BadRecord('no message has the role "assistant", so there is nothing to learn.')
    if messages[-1]["role"] != "assistant":
        raise BadRecord(f"no answer follows its last message, of the {messages[-1]['role']}. Add one, or remove that.")
    for at, (each, mask) in enumerate(zip(messages, turn_masks(record, len(messages)), strict=True)):
        marks = mask, turn_mark(each, f"message {at + 1}")
        if each["role"] == "assistant" and False not in marks:
            yield at
        elif True in marks and False not in marks:
            raise BadRecord(f"message {at + 1} is marked to be learnt, but only the assistant's are. Remove the mark.")


def unread_field(record: dict[str, Any], read: Any) -> str | None:
    """One that says what `read` does not. Many records repeat their prompt or their answer in another field."""
    if further := [name for name in _CONTENT if record.get(name) not in (None, "")]:
        known = {text.strip() for text in texts_in(read)}
        whole = "\n".join(known)
        for name in further:
            texts = (text.strip() for text in texts_in(objects(record[name])))
            if str(record[name]).strip() not in known and any(
                each not in known and each not in whole for each in texts
            ):
                return name
    return next((name for name in _MEDIA if record.get(name)), None)


def texts_in(value: Any) -> Iterator[str]:
    """Its texts and numbers, without the names of roles and types."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif value not in (None, "") and not isinstance(value, bool):
        yield str(value)


def _is_from_a_table(record: dict[str, Any]) -> bool:
    """Nobody writes a null for a user's tool calls, or for the schema of a tool's parameter."""

    def inside(value: Any, *keys: str) -> list[Any]:
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []

    turns = (each for name in ("messages", "prompt", *SIDES) for each in inside(record, name))
    asked = (each for each in turns if isinstance(each, dict) and each.get("role") == "user")
    schemas = (inside(tool, "function", "parameters", "properties") for tool in inside(record, "tools"))
    return any(each.get("tool_calls", ()) is None for each in asked) or any(None in each for each in schemas)


def _take_prompt(rest: dict[str, Any], field: str) -> tuple[list[Any], list[Any]]:
    """The turns of Alpaca's history, and those of `field`."""
    question = rest.pop(field)
    if field in _TURNS:
        if not isinstance(turns := objects(question), list):
            raise BadRecord(f'"{field}" is {excerpt(turns)}, not a list.')
        return [], turns
    for name in (name for name in _DETAILS if rest.get(name) not in (None, "", [])):
        if not isinstance(question, str) or not isinstance(rest[name], str):
            raise BadRecord(f'"{field}" and "{name}" are joined, so both must be text.')
        question = f"{question}\n\n{rest.pop(name)}"
    history = decoded(rest.pop("history", None)) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord(f'"history" is {excerpt(history)}, not a list of [question, answer].')
    earlier = [{"role": role, "content": text} for pair in history for role, text in zip(ROLES[2:], pair, strict=False)]
    return earlier, as_turns(question, {"role": "user"})


def as_turns(value: Any, turn: Message) -> list[Any]:
    """A prompt or an answer may be a message, or a list of them."""
    turns = found if isinstance(found := objects(value), list) else [found]
    if isinstance(value, str) and isinstance(found, dict) and _role(found.get("role", found.get("from"))) not in ROLES:
        turns = []  # an answer in JSON, whose keys are a message's by chance
    return turns if turns and all(map(_is_message, turns)) else [turn | {"content": value}]


def _role(speaker: Any) -> str:
    name = str(speaker).strip().lower()
    return _OTHER_NAMES.get(name, name)


def _is_message(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return {"from", "value"} <= keys or ("role" in keys and not keys.isdisjoint(("content", "value", "tool_calls")))


def message(number: int, value: Any) -> Message:
    if not isinstance(value, dict):
        raise BadRecord(f'message {number} is {excerpt(value)}, not an object with "role" and "content".')
    fields = {key: item for key, item in value.items() if item is not None}  # a template would print the nulls
    speaker = fields.get("role", fields.pop("from", None))
    name = str(speaker).strip().lower()
    if (role := _role(name)) not in ROLES:
        raise BadRecord(f"message {number} has the role {excerpt(speaker)}. Use: {', '.join(ROLES)}.")
    if media := next((name for name in _MEDIA if fields.get(name)), None):
        raise BadRecord(f'message {number} has "{media}", but the model reads only text.')
    content = fields.pop(_first(fields, ("content", "value", "text")) or "", None)
    bare = None if fields.get("tool_calls") else fields.pop("function_call", None)
    bare, content = (content, "") if name in _CALLERS and not (bare or fields.get("tool_calls")) else (bare, content)
    wrapped = [call if "function" in call else {"type": "function", "function": call} for call in _calls(bare, number)]
    if calls := _calls(fields.pop("tool_calls", None), number) or wrapped:
        fields["tool_calls"] = calls
    if isinstance(content, list):
        content = _joined_parts(content, role, fields, number)
    if isinstance(content, int | float) and not isinstance(content, bool):  # a column of numeric answers
        content = str(content)
    if not isinstance(content := "" if content is None and calls else content, str):
        raise BadRecord(f"the content of message {number} is {excerpt(content)}, not text.")
    return {"role": role, "content": content} | {key: fields[key] for key in fields if key not in ("role", "content")}


def _joined_parts(parts: list[Any], role: str, fields: Message, number: int) -> str | list[Any]:
    """Parts of reasoning go into `fields`. With a part that is not text, they are returned as they are."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        name = isinstance(part, dict) and _first(part, ("text", "content", *REASONING))
        if not name or not isinstance(part[name], str) or part.get("type") not in _TEXT_PARTS:
            return parts
        marks = {key: item for key, item in part.items() if item is not None}
        if role == "assistant" and turn_mark(marks, f"a part of message {number}") is False:
            raise BadRecord(f'a part of message {number} is marked as not learnt. Put "weight": 0 on whole messages.')
        (thoughts if part.get("type") in REASONING else texts).append(part[name])
    if thoughts and fields.setdefault(REASONING[0], "".join(thoughts)) != "".join(thoughts):
        raise BadRecord(f'message {number} has one reasoning in its parts, and another in "{REASONING[0]}".')
    return "".join(texts)


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    """With their arguments as objects. OpenAI has them as JSON text, which most templates would quote again."""
    calls = objects(value) or []
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise BadRecord(f"the tool calls of message {number} are {excerpt(value)}, not a list of objects.")
    return [_with_decoded(call, "arguments") for call in calls]


def _with_decoded(entry: dict[str, Any], name: str) -> dict[str, Any]:
    """`name` is in the entry, or in its "function"."""
    if isinstance(function := decoded(entry.get("function")), dict):
        return entry | {"function": _with_decoded(function, name)}
    return entry | {name: decoded(entry[name])} if name in entry else entry


def _take_variables(rest: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(variables := decoded(rest.pop("chat_template_kwargs", None)) or {}, dict):
        raise BadRecord(f'"chat_template_kwargs" is {excerpt(variables)}, not an object.')
    if rest.get("enable_thinking") not in (None, "", variables.get("enable_thinking")):
        raise BadRecord('"enable_thinking" would not reach the chat template. Put it into "chat_template_kwargs".')
    if "documents" not in variables:
        variables = variables | {"documents": objects(rest.pop("documents", None)) or None}
    return {name: value for name, value in variables.items() if value is not None}


def _take_tools(rest: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = objects(rest.pop("tools", None) or rest.pop("functions", None)) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRecord(f'"tools" is {excerpt(tools)}, not a list of objects.')
    return [_with_decoded(tool, "parameters") for tool in tools] or None
