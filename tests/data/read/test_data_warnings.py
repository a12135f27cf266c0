"""Files that are not the text that they seem."""

import json

import pytest

from hdtrain.data.indexed.writer import Metadata
from hdtrain.data.read import formats, opening
from tests.data.support import read_chats
from tests.support.chats import BYTE_TEMPLATE, conversation
from tests.support.commands import hdtrain, refusal, small_run, write_jsonl
from tests.support.prose import prose

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 900\n"
MARKER = "<|endoftext|> as text, not as a special token"


def prepare(path, *options):
    return "prepare", path, "--tokenizer=bytes", f"--output={path.parent / 'out'}", *options


@pytest.mark.parametrize("content", [POINTER, POINTER.replace("\n", "\r\n"), "/annex/objects/SHA256E-s9--ab.txt\n"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet", "a.csv"])
def test_a_pointer_to_a_large_file_is_named_and_never_learnt(name, content, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / name).write_bytes(content.encode())
    (corpus / ("b.csv" if name == "a.csv" else "b.txt")).write_text("text\nWords.")
    assert f"{name}, line 1: the file only points to its content" in refusal(*prepare(corpus))
    assert name in hdtrain(*prepare(corpus, "--skip-bad-records")).err
    assert Metadata.read(str(tmp_path / "out")).documents == 1


@pytest.mark.parametrize(
    ("name", "content", "counts"),
    [
        ("a.txt", "One.\n<|endoftext|>\nTwo.\n<|endoftext|>\n", {MARKER: 2}),
        ("a.txt", "<!DOCTYPE html>\n<p>Sign in", {"documents that are web pages": 1}),
        ("a.jsonl", json.dumps({"text": POINTER}), {"documents that only point to a large file": 1}),
        (
            "a.csv",
            "text\nnan\nnan is a float\n",
            {"documents that are only a placeholder, such as nan or [deleted]": 1},
        ),
        ("a.tsv", 'id\ttext\n1\t"Go on\n2\tHe left"\n', {"quoted cells over lines that each look like a row": 1}),
        ("a.csv", 'id,text\n1,"Go on\n2,He left"\n', {"quoted cells over lines that each look like a row": 1}),
        ("a.tsv", 'text\n"Yes"\nNo, never\n', {"cells that lose the quotes around them": 1}),
        ("a.csv", 'id,text\n1,"Two\nlines ""quoted"""\n2,"Plain\ntext"\n', {}),
        ("a.tsv", '"id"\t"text"\n"1"\t"All quoted"\n', {}),
    ],
)
def test_what_is_doubtful_is_counted_and_named(name, content, counts, tmp_path):
    (tmp_path / name).write_text(content)
    said = hdtrain(*prepare(tmp_path / name, "--keep-doubtful")).err
    assert Metadata.read(str(tmp_path / "out")).dropped == counts
    assert said.count(f"Warning: {tmp_path / name}") == len(counts)


@pytest.mark.parametrize("text", ["nan", "<html><body>Sign in", "Words.<|endoftext|>"])
def test_a_little_doubtful_text_is_learnt_and_much_is_refused(text, tmp_path):
    for count in (2, 40):
        path = write_jsonl(tmp_path / "a.jsonl", count * [{"text": text}] + 100 * [{"text": "Some words."}])
        for command in (prepare(path), ("preview", "+stage=hd1", *small_run(tmp_path / "run", path))):
            outcome = hdtrain(*command, check=False)
            assert (outcome.status, "--keep-doubtful" in outcome.err) == ((0, False) if count == 2 else (1, True))
        for output in tmp_path.glob("out.*"):
            assert count == 2
            output.unlink()
    hdtrain(*prepare(path, "--keep-doubtful"))
    hdtrain("preview", "+stage=hd1", *small_run(tmp_path / "run", tmp_path / "out"))


def test_a_long_text_may_speak_of_a_marker(tmp_path):
    (tmp_path / "a.md").write_text(12 * (prose(6000) + " GPT-2 ends a document with <|endoftext|>.\n"))
    assert f"{MARKER}: 12" in hdtrain(*prepare(tmp_path / "a.md")).err


def test_skipping_may_not_lose_most_records(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", 200 * [{"content": "The corpus."}] + 3 * [{"text": "A stray."}])
    assert "200 bad records, and only 3 good ones" in refusal(*prepare(path, "--skip-bad-records"))


def test_a_stray_file_does_not_stand_in_for_empty_records(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    write_jsonl(corpus / "a.jsonl", 200 * [{"text": "", "body": "The corpus."}])
    (corpus / "get.py").write_text("import urllib")
    assert "200 empty documents, and only 1 others" in refusal(*prepare(corpus))


def test_a_marker_in_a_message_is_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": conversation("Hi", "Bye<|endoftext|>")}])
    assert read_chats(path, BYTE_TEMPLATE)[1] == {MARKER: 1}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "table",
    [{"text": dict.fromkeys(range(9000), "Ten words.")}, {"schema": {}, "data": 9000 * [{"text": "Ten words."}]}],
)
def test_a_table_too_large_for_one_object_gets_a_remedy_that_fits(table, indent, tmp_path, monkeypatch):
    for module in (formats, opening):
        monkeypatch.setattr(module, "RECORD_CHARACTERS", 100_000)
    (tmp_path / "a.json").write_text(json.dumps(table, indent=indent))
    for options in ([], ["--skip-bad-records"]):
        assert "Save it as JSONL" in refusal(*prepare(tmp_path / "a.json", *options))


def test_a_fields_name_cannot_write_to_the_terminal(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"本文\x1b[2J\nDone": "Words."}])
    assert 'found "本文\\x1b[2J\\nDone"' in (said := refusal(*prepare(path))) and said.isprintable()
