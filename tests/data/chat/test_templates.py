"""Templates that move or drop content."""

import pytest
import transformers

from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from hdtrain.errors import UserError
from tests.data.chat.test_schemas import CALL, SIMPLE, SYSTEM, TEMPLATE, THOUGHT
from tests.data.support import read_chats, stage_data, with_semicolon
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
    with pytest.raises(UserError, match="never closes the <think>"):
        read(OPENS_THE_REASONING, {"messages": conversation("a", "b")})


PLAIN = {"prompt": "a", "completion": "b"}
CUTS = SIMPLE.replace("content", "content.split('</think>')[-1]")
NAMES_ONLY = TEMPLATE.replace("m.tool_calls | tojson(sort_keys=true)", "m.tool_calls[0].function.name")
CHECKS_NAMES = "{% if tools and tools[0].function.name != 'heat' %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(
    ("source", "record", "kinds"),
    [
        (SIMPLE, THOUGHT, "reasoning"),
        (CUTS, PLAIN | {"completion": "b</think>c"}, "reasoning"),
        (CUTS, PLAIN | {"prompt": "what is </think> for?"}, "user text"),
        (SIMPLE, CALL, "tool calls and the tools"),
        (CHECKS_NAMES + SIMPLE, CALL, "tool calls and the tools"),
        (NAMES_ONLY, CALL, "tool calls"),
        (SIMPLE.replace("in messages", "in messages if m.role != 'system'"), PLAIN | {"system": "s"}, "system text"),
        (TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"), CALL, "tool text"),
        (SIMPLE, PLAIN | {"chat_template_kwargs": {"motto": "onward"}}, 'variable "motto"'),
        ("{{ motto if tools }}" + SIMPLE, PLAIN | {"chat_template_kwargs": {"motto": "go on"}}, 'variable "motto"'),
        (SIMPLE, PLAIN | {"documents": [{"text": "d"}]}, 'variable "documents"'),
        (
            SIMPLE,
            PLAIN | {"completion": {"role": "assistant", "content": "", "refusal": "No"}},
            '"refusal" of a message',
        ),
    ],
)
def test_what_a_template_drops_makes_a_bad_record(source, record, kinds, read):
    with pytest.raises(UserError, match=f"line 1: the chat template drops the {kinds}[.]"):
        read(source, record)


def test_what_a_template_trims_quotes_or_renames_is_not_dropped(read):
    source = SIMPLE.replace("m.content", "m.content | trim | tojson").replace(
        "in messages", "in messages if m.role != 'developer'"
    )
    record = {"messages": [{"role": "developer", "content": "s"}, *conversation(' "a"\n', "b ")]}
    assert read(source, record | {"chat_template_kwargs": {"enable_thinking": False}})[0] == [
        r's:"s";u:"\"a\"";a:⟦"b";⟧'
    ]


def test_the_template_for_tools_is_taken_where_there_are_tools(tmp_path):
    files = {"chat_template.jinja": SIMPLE, "additional_chat_templates/tool_use.jinja": "T" + TEMPLATE}
    Tokenizer(with_semicolon("").files | {name: text.encode() for name, text in files.items()}).save(tmp_path / "t")
    records, theirs = (
        [CALL, {"messages": conversation("a", "b")}],
        transformers.AutoTokenizer.from_pretrained(tmp_path / "t"),
    )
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
