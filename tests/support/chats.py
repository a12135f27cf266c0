"""Conversations for the byte tokenizer."""

from tests.support.commands import write_jsonl

BYTE_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"


def conversation(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def write_chats(folder, pairs):
    (folder / "chat.jinja").write_text(BYTE_TEMPLATE)
    write_jsonl(folder / "chat.jsonl", [{"messages": conversation(*contents)} for contents in pairs])
    return [f"data.train={folder}/chat.jsonl", f"data.chat_template={folder}/chat.jinja"]
