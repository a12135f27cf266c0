import json

import pytest

from hdtrain.data.corpus import Corpus
from hdtrain.data.prepare import indexed_prefix
from hdtrain.data.sources import Source, parse_sources
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.errors import UserError

TEXTS = ["plain", "中文 and\u2028more", "two\nlines <|endoftext|>"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
EXPECTED = [token for text in TEXTS for token in [*text.encode(), 256]]


def tokens_of(path, cache):
    corpus = Corpus(indexed_prefix(Source(str(path)), load_tokenizer("bytes"), "text", 257, cache), "", 257)
    return corpus.read(0, corpus.size).tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
        CLEAN.rstrip().replace('{"text"', '{"id": 3, "text"').encode(),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_tokens(content, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(content)
    assert tokens_of(tmp_path / "a.jsonl", tmp_path / "cache") == EXPECTED


def test_a_folder_of_text_files_has_a_document_for_each(tmp_path):
    for name, text in zip(("a.txt", "b/c.md", "d.rst.txt", ".git/e.txt", "f.png"), [*TEXTS, "no", "no"], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert tokens_of(tmp_path, tmp_path / ".cache") == EXPECTED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"content": "abc"}', 'no "text" field (found "content"); set data.text_field=content.'),
        (b'{"text": 3}', '"text" is 3, not text'),
        (b'{"text": "a', "not JSON"),
        (b'{"text": "\xff"}', "these bytes are not text"),
        (b'{"input_ids": [1, 300]}', "the id 300 is outside the vocabulary"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(line, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(CLEAN.encode() + line)
    with pytest.raises(UserError) as caught:
        tokens_of(tmp_path / "a.jsonl", tmp_path / "cache")
    assert f"a.jsonl, line 4: {message}" in str(caught.value)
    assert not list((tmp_path / "cache").glob("*.idx"))


def test_text_is_tokenised_once_until_it_changes(tmp_path):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text("ab")
    tokens_of(path, cache)
    (index,) = cache.glob("*.idx")
    written = index.stat().st_mtime_ns
    assert tokens_of(path, cache) == tokens_of(index, tmp_path / "unused") == [97, 98, 256]
    assert index.stat().st_mtime_ns == written
    path.write_text("abc")
    assert tokens_of(path, cache) == [97, 98, 99, 256]


def test_both_spellings_of_weights(corpus):
    path = str(corpus)
    assert parse_sources("k", [3, path]) == parse_sources("k", [{"path": path, "weight": 3}]) == [Source(path, 3)]
    with pytest.raises(UserError, match="weights only some"):
        parse_sources("k", [path, {"path": path, "weight": 3}])


@pytest.mark.hub
def test_byte_lengths_add_up_to_the_text():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    for text, ids in zip(TEXTS, tokenizer.encode(TEXTS, end=True), strict=True):
        assert tokenizer.byte_lengths[ids].sum() == len(text.encode())
