"""Long conversations take shortcuts, which must give the tokens of the plain way."""

import pytest

from hdtrain.data import long_text
from hdtrain.data.chat import turns
from hdtrain.data.chat.template import ChatTemplate
from tests.data.chat.test_templates import END, MOVES_THE_SYSTEM, OPENS_THE_REASONING
from tests.data.support import read_chats
from tests.support.commands import write_jsonl

PLAIN = (
    "{% for m in messages %}{{ m.role[0] }}:ANSWER\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
).replace("ANSWER", "{{ m.content }}" + END)
MARKED = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}",
)
TEMPLATES = {
    "plain": PLAIN,
    "marked": MARKED,
    "numbered": PLAIN.replace("{{ m.content }}", "{{ loop.index }} {{ m.content }}"),
    "moves the system": MOVES_THE_SYSTEM.replace("ANSWER", " {{ m.content }}" + END),
    "drops reasoning": OPENS_THE_REASONING.replace("a:<think>", "a:").replace(
        "m.content.split('</think>')[-1]", "m.content if loop.last else m.content.split('</think>')[-1]"
    ),
}


def long_conversation(answers):
    messages = [{"role": "system", "content": "Be brief"}]
    for at in range(answers):
        thought = "<think>hm</think>" * (at % 13 == 5)
        messages.append({"role": "tool" if at % 5 == 3 else "user", "content": f"question {at}"})
        messages.append({"role": "assistant", "content": f"{thought}answer {at}", "weight": int(at % 7 != 2)})
    return [{"messages": messages}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_many_turns_give_the_examples_of_rendering_each_in_full(name, tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", long_conversation(40))
    with_cuts = read_chats(path, TEMPLATES[name])
    monkeypatch.setattr(turns, "BLOCK", 1000)
    assert with_cuts == read_chats(path, TEMPLATES[name])


@pytest.mark.parametrize("name", ["plain", "marked"])
def test_the_messages_that_are_rendered_follow_the_length(name, tmp_path, monkeypatch):
    render, rendered = ChatTemplate._render, []

    def counted(template, messages, *others, **options):
        rendered[-1] += len(messages)
        return render(template, messages, *others, **options)

    monkeypatch.setattr(ChatTemplate, "_render", counted)
    for answers in (30, 300):
        rendered.append(0)
        read_chats(write_jsonl(tmp_path / "a.jsonl", long_conversation(answers)), TEMPLATES[name])
    assert rendered[1] < 12 * rendered[0]


def test_a_long_text_is_tokenised_in_pieces_to_the_same_tokens(tmp_path, monkeypatch):
    (record,) = long_conversation(60)
    record["messages"][20]["content"] = "Naïve words, 流. " * 500
    whole = read_chats(path := write_jsonl(tmp_path / "a.jsonl", [record]), PLAIN)
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 600)
    assert read_chats(path, PLAIN) == whole
