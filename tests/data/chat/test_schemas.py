"""The same conversations, in other schemas and as other libraries save them, against plain `messages` in JSONL."""

import json
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hdtrain.data.chat.preferences import PairEncoder
from hdtrain.data.chat.schemas import sides
from hdtrain.data.read.values import BadRecord
from hdtrain.errors import UserError
from tests.data.support import read_chats
from tests.support.chats import conversation
from tests.support.commands import write_jsonl

# It writes all that it is given, so that any change of a value shows.
TEMPLATE = (
    "{{ motto }}{% if tools %}{{ tools | tojson(sort_keys=true) }}{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}|{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson(sort_keys=true) }}{% endif %}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SYSTEM = {"role": "system", "content": "Be brief"}
PLAIN = {"messages": [SYSTEM, *conversation("Add\n\n1 and 2", "3")]}
LONGER = {"messages": conversation("a", "b", "c", "d")}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def calling(name, arguments):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "done"}, {"role": "assistant", "content": "Done"}]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}]}


def with_text_arguments(record):
    record = json.loads(json.dumps(record))
    function = record["messages"][1]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    return record


CALL = calling("heat", {"degrees": 20})
CALLED = CALL["messages"][1]["tool_calls"][0]["function"]
THOUGHT = {
    "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "reasoning_content": "c"}]
}
SCHEMAS = {
    "sharegpt": (PLAIN, {"conversations": sharegpt(("system", "Be brief"), ("human", "Add\n\n1 and 2"), ("gpt", "3"))}),
    "system beside": (
        PLAIN,
        {"system": "Be brief", "conversation": sharegpt(("User", "Add\n\n1 and 2"), ("bot", "3"))},
    ),
    "alpaca": (PLAIN, {"system": "Be brief", "instruction": "Add", "input": "1 and 2", "output": "3", "text": "x"}),
    "dolly": (PLAIN, {"system": "Be brief", "instruction": "Add", "context": "1 and 2", "response": "3"}),
    "orca": (PLAIN, {"system_prompt": "Be brief", "question": "Add\n\n1 and 2", "response": 3}),
    "prompt": (PLAIN, {"prompt": PLAIN["messages"][:2], "completion": PLAIN["messages"][2:]}),
    "joined tables": (PLAIN, {"messages": None, "system": "Be brief", "prompt": "Add\n\n1 and 2", "completion": "3"}),
    "repeats": (PLAIN, PLAIN | {"system": "Be brief", "prompt": "1 and 2", "answer": 3, "source": "a book"}),
    "answer beside": (PLAIN, {"messages": PLAIN["messages"][:2], "response": {"from": "gpt", "value": "3"}}),
    "empty content": (
        {"prompt": "a", "completion": "b"},
        {"conversations": [turn | {"content": ""} for turn in sharegpt(("human", "a"), ("gpt", "b"))]},
    ),
    "history": (LONGER, {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}),
    "json text": (LONGER, {"messages": json.dumps(LONGER["messages"])}),
    "json texts": (LONGER, {"messages": [json.dumps(message) for message in LONGER["messages"]]}),
    "object of lists": (LONGER, {"messages": {"role": ["user", "assistant"] * 2, "content": list("abcd")}}),
    "openai arguments": (CALL, with_text_arguments(CALL)),
    "sharegpt tools": (
        CALL,
        {
            "conversations": sharegpt(
                ("human", "Go"), ("function_call", json.dumps(CALLED)), ("observation", "done"), ("gpt", "Done")
            ),
            "tools": json.dumps(CALL["tools"]),
        },
    ),
    "thinking": (THOUGHT, {"messages": [*conversation("a"), {"role": "assistant", "content": "b", "thinking": "c"}]}),
    "parts": (
        THOUGHT,
        {"messages": conversation(["a"], [{"type": "thinking", "thinking": "c"}, {"type": "text", "text": "b"}])},
    ),
    "blanks of pandas": (LONGER, LONGER | dict.fromkeys(("system", "context", "tools", "weight"), np.nan)),
    "reasoning switch": (LONGER, {"instruction": "c", "output": "d", "history": [["a", "b"]], "reasoning": "off"}),
    "answer in json": (
        {"messages": conversation("a", '{"from": "Oslo", "value": 3}')},
        {"prompt": "a", "completion": '{"from": "Oslo", "value": 3}'},
    ),
    "reasoning column": (THOUGHT, {"question": "a", "reasoning": "c", "answer": "b"}),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_gives_what_its_messages_form_does(name, tmp_path):
    expected, found = (read_chats(write_jsonl(tmp_path / "a.jsonl", [each]), TEMPLATE) for each in SCHEMAS[name])
    assert found == expected and len(found[0]) == 1 and not found[1]


PROMPTS = [
    {"system": "Be brief", "prompt": "q"},
    {"system_prompt": "Be brief", "question": "q"},
    {"instruction": "Add", "input": "1 and 2", "context": "in words"},
    {"query": "q", "chat_template_kwargs": json.dumps({"motto": "Go on"})},
    {"conversations": sharegpt(("human", "a"), ("gpt", "b"), ("human", "c")), "system": "Be brief"},
    {"messages": CALL["messages"][:3], "functions": CALL["tools"]},
]
ANSWERS = ["yes", {"from": "gpt", "value": "yes"}, THOUGHT["messages"][1:], CALL["messages"][1:]]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_each_side_of_a_pair_is_what_fine_tuning_makes_of_it(prompt, tmp_path):
    def read(records, *kind):
        return read_chats(write_jsonl(tmp_path / "a.jsonl", records), TEMPLATE, *kind)[0]

    *chosen, rejected = read([prompt | {"output": answer} for answer in [*ANSWERS, "no"]])
    pairs = read([prompt | {"chosen": answer, "rejected": "no"} for answer in ANSWERS], PairEncoder)
    assert pairs == [each + rejected for each in chosen]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"question": "another"}, '"question" would not'),
        ({"choices": ["x", "y"]}, '"choices" would not'),
        ({"images": ["a.png"]}, '"images" would not'),
        ({"solution": "long"}, '"solution" would not'),
        ({"prompt": PLAIN["messages"][:2], "system": "Be long"}, '"system" would not'),
        ({"prompt": [{"role": "user", "content": "q", "images": ["a.png"]}]}, 'message 1 has "images"'),
        ({"prompt": conversation([{"type": "image", "text": ""}])}, "the content of message 1"),
        ({"prompt": [{"role": "user", "content": "q", "weight": 1}]}, "message 1 is marked to be learnt"),
        ({"weight": 0.5}, 'it has "weight": 0.5'),
    ],
)
def test_what_would_not_reach_the_model_is_refused_in_both_stages(fields, named, tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": conversation("q"), "output": "a", "chosen": "a", "rejected": "b"} | fields]
    )
    for kind in ((), (PairEncoder,)):
        with pytest.raises(UserError, match=f"line 1: {named}"):
            read_chats(path, TEMPLATE, *kind)


CALLS = [
    calling("heat", {"degrees": 20, "day": "2024-03-01"}),
    calling("heat", {"degrees": 20.5, "rooms": [{"name": "hall"}, {"floor": 2}]}),
    calling("stop", {}),
    {"messages": conversation("a", "b"), "tools": []},
]


def through_datasets(path, save):
    folder = path.with_suffix(".cache")
    save(datasets.Dataset.from_json(str(write_jsonl(path.with_suffix(".in"), CALLS)), cache_dir=folder), path)


def through_arrow_json(path):
    from pyarrow import json as arrow_json

    pq.write_table(arrow_json.read_json(write_jsonl(path.with_suffix(".in"), CALLS)), path)


def as_json_type(path):
    column = pa.array([json.dumps(record["messages"]) for record in CALLS], pa.json_())
    pq.write_table(pa.table({"messages": column, "tools": [json.dumps(each["tools"]) for each in CALLS]}), path)


SAVERS = {
    "pyarrow.parquet": lambda path: pq.write_table(pa.Table.from_pylist(CALLS), path),
    "inferred.parquet": through_arrow_json,
    "json-type.parquet": as_json_type,
    "from-a-table.jsonl": lambda path: write_jsonl(path, pa.Table.from_pylist(CALLS).to_pylist()),
    "datasets.parquet": lambda path: through_datasets(path, datasets.Dataset.to_parquet),
    "datasets.jsonl": lambda path: through_datasets(path, datasets.Dataset.to_json),
    "save_to_disk": lambda path: through_datasets(path, lambda data, path: data.save_to_disk(str(path), num_shards=2)),
    "pandas.parquet": lambda path: pd.DataFrame(CALLS).to_parquet(path),
    "pandas.feather": lambda path: pd.DataFrame(CALLS).to_feather(path),
    "pandas.json": lambda path: pd.DataFrame(CALLS).to_json(path),
    "pandas.csv": lambda path: pd.DataFrame(CALLS).to_csv(path),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": CALLS}, indent=1)),
}


@pytest.mark.parametrize("name", SAVERS)
def test_what_a_library_did_to_nested_values_is_undone(name, tmp_path):
    SAVERS[name](tmp_path / name)
    assert read_chats(tmp_path / name, TEMPLATE) == read_chats(write_jsonl(tmp_path / "a.jsonl", CALLS), TEMPLATE)


def test_a_null_that_was_written_on_purpose_stays(tmp_path):
    (examples, _) = read_chats(write_jsonl(tmp_path / "a.jsonl", [calling("heat", {"a": None, "b": 2.0})]), TEMPLATE)
    assert '"arguments": {"a": null, "b": 2.0}' in examples[0]


@pytest.mark.parametrize(
    "written", ["c.function.arguments", "'' + c.function.arguments", "c.function.arguments | tojson"]
)
def test_arguments_are_written_as_json_whichever_type_the_template_expects(written, tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ X }}{% endfor %}"
    source = "{% for m in messages %}{{ m.content }}" + calls + ";{% endfor %}"
    path = write_jsonl(tmp_path / "a.jsonl", [each | {"tools": []} for each in (CALL, with_text_arguments(CALL))])
    assert read_chats(path, source.replace("X", written))[0] == ['Go;⟦heat{"degrees": 20};⟧done;⟦Done;⟧'] * 2


SIMPLE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
GENERATION = SIMPLE.replace("{{ m.content }};", "{% if m.role == 'assistant' %}M{% else %}T{% endif %}")
GENERATION = GENERATION.replace("M", "{% generation %}T{% endgeneration %}").replace("T", "{{ m.content }};")


def first_answer_with(**marks):
    first, *rest = LONGER["messages"][1:]
    return {"messages": [LONGER["messages"][0], first | marks, *rest]}


@pytest.mark.parametrize("source", [SIMPLE, GENERATION])
def test_a_turn_that_is_marked_is_context_only(source, tmp_path):
    names = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "trainable", "loss_scale")
    records = [first_answer_with(**{name: value}) for name in names for value in (0, 0.0, False, "false")]
    records += [first_answer_with(masked=True), LONGER | {"loss_mask": [0, 0, 0, 1]}]
    examples, dropped = read_chats(write_jsonl(tmp_path / "a.jsonl", records), source)
    assert examples == ["u:a;a:b;u:c;a:⟦d;⟧"] * len(records)
    assert dropped == {"answers marked as not learnt": len(records)}

    others = [
        {"prompt": LONGER["messages"][:3], "completion": LONGER["messages"][3:]},
        first_answer_with(weight=1, masked=False, train=None),
        {"prompt": "a", "completion": "bad", "label": False},
        {"messages": first_answer_with(weight=0)["messages"][:2]},
    ]
    examples, dropped = read_chats(write_jsonl(tmp_path / "a.jsonl", others), source)
    assert examples == ["u:a;a:b;u:c;a:⟦d;⟧", "u:a;a:⟦b;⟧u:c;a:⟦d;⟧"] and Counter(dropped.values()) == {1: 3}


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (first_answer_with(weight=0.5), '"weight": 0.5'),
        (first_answer_with(mask=True), '"mask"'),
        (first_answer_with(train_detail=[{"begin_offset": 0}]), '"train_detail"'),
        (first_answer_with(content=[{"type": "text", "text": "b", "weight": 0}]), "a part of message 2"),
        (LONGER | {"loss_mask": [0, 1]}, '"loss_mask"'),
        ({"input_ids": [1, 2], "labels": [3]}, '"labels" has 1 entries'),
        ({"input_ids": [1, 2], "labels": [3, 4]}, '"labels" has other tokens'),
        ({"input_ids": [1, 2], "loss_mask": [0, 2]}, '"loss_mask" has other values'),
    ],
)
def test_a_mark_that_cannot_be_obeyed_is_refused_by_name(record, named, tmp_path):
    with pytest.raises(UserError, match=f"line 1: .*{named}"):
        read_chats(write_jsonl(tmp_path / "a.jsonl", [record]), SIMPLE)


def test_marks_on_tokens_are_obeyed(tmp_path):
    ids, mask = np.array(list(b"__abcdef__")), np.array([0, 0, 0, 1, 1, 0, 1, 1, 0, 0])
    real, labels = (ids != ord("_")).astype(int).tolist(), np.where(mask, ids, -100).tolist()
    marks = [
        {"labels": labels},
        {"labels": [*labels[1:], -100], "attention_mask": real},
        {"labels": [*ids[1:].tolist(), 0], "loss_mask": [*mask[1:].tolist(), 0], "attention_mask": real},
        *(
            {name: mask.tolist(), "attention_mask": real}
            for name in ("loss_mask", "completion_mask", "assistant_masks")
        ),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": ids.tolist(), **each} for each in marks])
    assert read_chats(path, SIMPLE)[0] == ["a⟦bc⟧d⟦ef⟧"] * len(marks)


@pytest.mark.parametrize("field", [{"enable_thinking": False}, {"chosen_reasoning": "Since 2 is even."}])
def test_a_column_about_reasoning_is_not_taken_for_a_note(field):
    pair = {"prompt": [{"role": "user", "content": "q"}], "chosen": "a", "rejected": "b"}
    assert len(sides(pair)) == 2
    with pytest.raises(BadRecord, match=f'"{next(iter(field))}" would not reach'):
        sides(pair | field)
