"""Templates that move or drop content."""

import pytest
import transformers

from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from tests.data.chat.test_schemas import CALL, SIMPLE, SYSTEM, THOUGHT
from tests.data.support import read_chats, stage_data
from tests.support.chats import conversation
from tests.support.commands import write_jsonl

END = "<|endoftext|>"
MOVES_THE_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}]{% else %}ANSWER{% endif %}{% endfor %}"
)
OPENS_THE_REASONING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content.split('</think>')[-1] }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:<think>{% endif %}"
)


@pytest.fixture
def read(tmp_path):
    return lambda source, *records: read_chats(write_jsonl(tmp_path / "a.jsonl", records), source)


@pytest.mark.parametrize(
    "answer", [" {{ m.content }}" + END, "{% generation %} {{ m.content }}" + END + "{% endgeneration %}"]
)
def test_each_answer_follows_its_live_prompt(answer, read):
    record = {"messages": [SYSTEM, *conversation("a", "b", "c", "d")]}
    assert read(MOVES_THE_SYSTEM.replace("ANSWER", answer), record) == (
        [f"[Be brief: a]⟦ b{END}⟧", f"[a] b{END}[Be brief: c]⟦ d{END}⟧"],
        {},
    )


def test_reasoning_goes_on_from_a_prompt_that_opens_it(read):
    record = {"messages": conversation("a", "<think>b</think>c", "d", "<think>e</think>f")}
    assert read(OPENS_THE_REASONING, record) == (
        [f"u:a{END}a:<think>⟦b</think>c{END}⟧", f"u:a{END}a:c{END}u:d{END}a:<think>⟦e</think>f{END}⟧"],
        {},
    )
    assert "never close the <think>" in next(iter(read(OPENS_THE_REASONING, {"messages": conversation("a", "b")})[1]))


@pytest.mark.parametrize(
    ("source", "record", "kinds"),
    [
        (SIMPLE, THOUGHT, ["reasoning"]),
        (
            SIMPLE.replace("content", "content.split('</think>')[-1]"),
            {"prompt": "a", "completion": "b</think>c"},
            ["reasoning"],
        ),
        (SIMPLE, CALL, ["tool calls", "tools"]),
        (
            SIMPLE.replace("in messages", "in messages if m.role != 'system'"),
            {"messages": [SYSTEM, *conversation("a", "b")]},
            ["system text"],
        ),
        (SIMPLE.replace("in messages", "in messages if m.role != 'tool'"), CALL, ["tool calls", "tool text", "tools"]),
        (SIMPLE.replace("m.content", "m.content | trim | tojson"), {"prompt": ' "a"\n', "completion": "b "}, []),
    ],
)
def test_what_a_template_drops_is_counted(source, record, kinds, read):
    assert read(source, record, record)[1] == {
        f"conversations whose {kind} the chat template drops": 2 for kind in kinds
    }


def test_the_template_for_tools_is_taken_where_there_are_tools(tmp_path):
    files = {"chat_template.jinja": SIMPLE, "additional_chat_templates/tool_use.jinja": "T" + SIMPLE}
    Tokenizer(load_tokenizer("bytes").files | {name: text.encode() for name, text in files.items()}).save(
        tmp_path / "t"
    )
    records, theirs = [CALL, THOUGHT], transformers.AutoTokenizer.from_pretrained(tmp_path / "t")
    examples, _ = read_chats(write_jsonl(tmp_path / "a.jsonl", records), load_tokenizer(str(tmp_path / "t")))
    expected = [theirs.apply_chat_template(each["messages"], each.get("tools"), tokenize=False) for each in records]
    assert [example.replace("⟦", "").replace("⟧", "") for example in examples] == expected and expected[0][0] == "T"


def test_the_examples_of_one_conversation_stay_on_one_side(tmp_path):
    records = [{"messages": [SYSTEM, *conversation(*[chr(65 + at)] * (2 + at % 3 * 2))]} for at in range(26)]
    (tmp_path / "chat.jinja").write_text(MOVES_THE_SYSTEM.replace("ANSWER", "{{ m.content }}" + END))
    paths = f"data.train={write_jsonl(tmp_path / 'a.jsonl', records)}", f"data.chat_template={tmp_path}/chat.jinja"
    data = stage_data(tmp_path / "run", *paths, "data.chat=true", "data.seq_len=64", "data.valid_fraction=0.3")
    trained, held = (
        {chr(target) for sample in samples for target in sample.targets if 0 <= target < 256}
        for samples in (data.blend({}).take(60), data.validation)
    )
    assert (len(trained), len(held), trained & held) == (18, 8, set())
    assert "in 26 conversations (51 examples)" in next(data.describe())
