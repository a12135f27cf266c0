import bz2
import csv
import gzip
import io
import json
import lzma
import random

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from hdtrain.data.read import formats, opening
from hdtrain.data.read.listing import Listing
from hdtrain.data.read.records import DocumentParser, Reader, read_documents
from hdtrain.data.read.splits import TRAIN
from hdtrain.errors import UserError

TEXTS = ["plain", "中文 and\u2028more\x85😀", 'two\nlines <|endoftext|> "],']
RECORDS = [{"text": text} for text in TEXTS]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False)
PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=2)
    return file.getvalue()


def arrow(new, **columns):
    file, table = io.BytesIO(), pa.table(columns)
    with new(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return file.getvalue()


def long_window(content):
    """As `zstd --long=31` packs a stream."""
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    stream = packer.compressobj()
    return stream.compress(content) + stream.flush()


def csv_text(**options):
    file = io.StringIO()
    csv.writer(file, **options).writerows([("id", "text"), *enumerate(TEXTS)])
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def documents(name, content, reader=None):
        (tmp_path / name).write_bytes(content)
        parser = DocumentParser("text", 257, "data.text_field=")
        return list((reader or Reader()).read(tmp_path / name, parser.fields, parser, plain_text=True))

    return documents


SAVED = {
    "clean.jsonl": CLEAN.encode(),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") + b"\n" for line in CLEAN.split("\n")),
    "windows.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "unmarked.jsonl": CLEAN.encode("utf-16-be"),
    "wide.jsonl": CLEAN.encode("utf-32"),
    "blank-lines.jsonl": ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
    "extra.jsonl": CLEAN.rstrip().replace('{"text"', '{"id": NaN, "input_ids": null, "text"').encode(),
    "lines.json": CLEAN.encode(),
    "lines.txt": CLEAN.encode(),
    "part-00000": CLEAN.encode(),
    "array.json": ARRAY.encode("utf-16"),
    "minified.jsonl": json.dumps(RECORDS).encode(),
    "python.json": json.dumps([{"id": float("nan"), "hash": 2**64 - 1, **record} for record in RECORDS]).encode(),
    "joined.json": (json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:2]) + json.dumps(RECORDS[2])).encode(),
    "indented.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "table.parquet": parquet(id=[1, 2, 3], text=TEXTS),
    "bytes.parquet.gzip": parquet(text=[text.encode() for text in TEXTS]),
    "table.parquet.gz": gzip.compress(parquet(text=TEXTS)),
    "stream.arrow": arrow(pa.ipc.new_stream, text=pa.array(TEXTS).dictionary_encode()),
    "file.arrow.gz": gzip.compress(arrow(pa.ipc.new_file, id=[1, 2, 3], text=TEXTS)),
    "excel.csv": csv_text().encode("utf-8-sig"),
    "german.csv": csv_text(delimiter=";").encode(),
    "titled.csv": ("sep=,\nOur corpus\n\n" + csv_text().replace("id,text", "Id, Text") + " \n,\n").encode(),
    "unicode.tsv": csv_text(delimiter="\t").encode("utf-16"),
    "pandas.json": json.dumps({"text": dict(enumerate(TEXTS))}).encode(),
    "unpacked.jsonl.gz": CLEAN.encode(),
    "packed.jsonl": gzip.compress(CLEAN.encode()),
    "long.jsonl.zst": long_window(CLEAN.encode()),
    "skippable.jsonl.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstandard.compress(CLEAN.encode()),
    **{f"A.JSON.{end}": pack(ARRAY.encode()) for end, pack in PACKERS.items()},
    **{f"two.jsonl.{end}": pack(CLEAN.encode()[:30]) + pack(CLEAN.encode()[30:]) for end, pack in PACKERS.items()},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_documents(name, read):
    assert read(name, SAVED[name]) == TEXTS


def test_records_are_found_wherever_the_reads_end(read, monkeypatch):
    rng = random.Random(0)
    for size in range(16, 60):
        monkeypatch.setattr(opening, "PIECE_CHARACTERS", size)
        texts = ["".join(rng.choices('a"\\\n]😀,', k=rng.randint(1, 40))) for _ in range(12)]
        records = [{"n": [-1.5e-7, None, True, -float("inf")], "text": text} for text in texts]
        assert read("a.json", json.dumps(records, indent=rng.choice([None, 1])).encode()) == texts
        assert read("a.jsonl", "\n".join(map(json.dumps, records)).encode()) == texts


def test_a_long_text_file_is_cut_at_line_ends(read, monkeypatch):
    monkeypatch.setattr(formats, "TEXT_DOCUMENT_CHARACTERS", 6)
    assert read("a.txt", b"{one\r\ntwo\r\nthree\r\nfour") == ["{one\ntwo", "three", "four"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"content": "abc"}', 'no "text" field (found "content"); set data.text_field=content.'),
        (b'{"messages": []}', 'no "text" field (found "messages"); conversations are read by +stage=sft'),
        (b'{"text": 3}', '"text" is 3, not text'),
        (b'{"text": null}', '"text" is null, not text'),
        (b'{"text": "a', "not JSON"),
        (b"[" * 100_000, "the JSON is nested too deeply"),
        (b'"text"', "not an object"),
        (b'{"text": "\xff"}', "these bytes are not text"),
        (b'{"text": "\\ud800"}', '"text" holds half of a surrogate pair'),
        (b'{"input_ids": [1, 257]}', "the id 257 is outside the vocabulary"),
        (b'{"input_ids": [-1]}', "the id -1 is outside the vocabulary"),
        (b'{"input_ids": [1.5]}', '"input_ids" is not a list of whole numbers'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_record_is_named_by_file_and_line_or_skipped(line, message, read):
    content = CLEAN.encode() + line + b"\n" + CLEAN.encode()
    with pytest.raises(UserError) as caught:
        read("a.jsonl", content)
    assert f"a.jsonl, line 4: {message}" in str(caught.value)
    reader = Reader(skip=True)
    assert read("a.jsonl", content, reader) == TEXTS * 2
    assert (reader.skipped, reader.unfinished_files) == (1, 0)


BAD_FILES = {
    "field.json": (ARRAY.replace('"text": "中', '"body": "中').encode(), 'line 5: no "text"', TEXTS[::2], 0),
    "bytes.json": (ARRAY.encode().replace("中".encode(), b"\xff"), "line 6: these bytes", TEXTS[:1], 1),
    "syntax.json": (ARRAY.replace('": "中', '" "中').encode(), "line 6: not JSON", TEXTS[:1], 1),
    "open.json": (ARRAY[:-2].encode(), "line 10: not JSON (Unterminated list", TEXTS, 1),
    "comma.json": (ARRAY.replace("}\n]", "},\n]").encode(), "line 11: not JSON", TEXTS, 1),
    "half.json": (ARRAY.replace("😀", "\\ud83d!").encode(), "line 6: not JSON (Unpaired UTF-16", TEXTS[:1], 1),
    "utf16.jsonl": (CLEAN.replace("😀", "\ud83d").encode("utf-16", "surrogatepass"), "line 2: these", TEXTS[::2], 0),
    "latin.txt": (b"one\ncaf\xe9\ntwo\n", "line 2: these bytes are not text", ["one\ntwo"], 0),
    "null.parquet": (parquet(text=["a", "b", None, "c"]), 'row 3: "text" is null', ["a", "b", "c"], 0),
    "bytes.parquet": (parquet(text=pa.array([b"a", b"\xff"]).view(pa.string())), "row 2: these bytes", ["a"], 0),
    "column.parquet": (parquet(body=["a"]), 'row 1: no "text" field (found "body")', [], 0),
    "cut.parquet": (parquet(text=TEXTS)[:-20], "row 1: not a whole Parquet file", [], 1),
    "cut.arrow": (arrow(pa.ipc.new_stream, text=TEXTS)[:-20], "row 3: not a whole Arrow file", TEXTS[:2], 1),
    "comma.csv": (b"id,text\n1,a,b\n2,c\n", "line 2: the header has 2 columns, and this row 3", ["c"], 0),
    "quote.csv": (b'text\na\n"b\nc\n', "line 4: not CSV", ["a"], 1),
    "latin.csv": (b"text\na\ncaf\xe9\nb\n", "line 3: these bytes", ["a"], 1),
    "empty.jsonl.gz": (b"", "line 1: the archive is truncated", [], 1),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_every_format_names_the_place_of_a_flaw(name, read):
    content, message, kept, unfinished = BAD_FILES[name]
    with pytest.raises(UserError) as caught:
        read(name, content)
    assert f"{name}, {message}" in str(caught.value)
    reader = Reader(skip=True)
    assert read(name, content, reader) == kept
    assert (reader.skipped, reader.unfinished_files) == (1, unfinished)


@pytest.mark.parametrize("end", PACKERS)
@pytest.mark.parametrize("content", [CLEAN, ARRAY], ids=["lines", "array"])
def test_an_archive_cut_anywhere_is_named(end, content, read):
    packed = PACKERS[end](content.encode())
    for size in range(len(packed)):
        with pytest.raises(UserError, match=rf"a.json.{end}, line \d+: the archive is truncated"):
            read(f"a.json.{end}", packed[:size])
        kept = read(f"a.json.{end}", packed[:size], Reader(skip=True))
        assert kept == TEXTS[: len(kept)]


@pytest.mark.parametrize("content", [CLEAN, json.dumps([*RECORDS, {"text": "x" * 2**21}])], ids=["lines", "array"])
def test_a_failed_checksum_cannot_be_skipped(content, read):
    altered = gzip.compress(content.encode(), compresslevel=0).replace(b"plain", b"plait")
    with pytest.raises(UserError, match="the file is damaged"):
        read("a.json.gz", altered, Reader(skip=True))


@pytest.mark.parametrize("end", PACKERS)
def test_a_damaged_later_stream_is_not_taken_for_the_end(end, read):
    later = PACKERS[end](random.Random(0).randbytes(50_000))
    with pytest.raises(UserError, match="the file is damaged"):
        read(f"a.jsonl.{end}", PACKERS[end](CLEAN.encode()) + b"?" + later[1:], Reader(skip=True))


def test_an_interrupt_within_an_array_is_no_bad_record(read):
    counts = []

    def interrupt(count):
        counts.append(count)
        if len(counts) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        read("a.json", json.dumps(RECORDS * 5000).encode(), Reader(skip=True, on_read=interrupt))


def test_a_store_is_listed_and_read_as_a_folder_is(tmp_path):
    names = ["A.JSON.xz", "deep/excel.csv", "table.parquet", "table.parquet.gz", "two.jsonl.gz", "wide.jsonl"]
    stored = {f"{at}/{name}": SAVED[name.rpartition("/")[2]] for at, name in enumerate(names)}
    others = {".cache/a.jsonl": b"", "0/.b.jsonl": b"", "test.jsonl": b""}
    fsspec.filesystem("memory").pipe({f"{tmp_path}/{name}": content for name, content in (stored | others).items()})
    url = f"memory:/{tmp_path}"
    for search, found in {"": set(names) - {names[1]}, "/**/*.csv": [names[1]], "/*/*.jsonl": [names[5]]}.items():
        files = Listing([url + search], tmp_path, TRAIN).files
        assert [file.name for file in files] == [name.rpartition("/")[2] for name in names if name in found]
        assert all(list(read_documents(file, "text", 257)) == TEXTS for file in files)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.txt", b"a")])
def test_a_huge_record_is_refused_before_its_end(name, start, read):
    megabyte, counts = zstandard.compress(b"x" * 2**20), []
    content = zstandard.compress(start) + megabyte * 100_000
    with pytest.raises(UserError, match="line 1: the record has more than 32,000,000 characters"):
        read(name, content, Reader(on_read=counts.append))
    assert sum(counts) < len(content) / 20


def test_reading_goes_on_after_a_huge_line(read):
    content = b'{"text": "' + b"x" * 33_000_000 + b'"}\n' + CLEAN.encode()
    assert read("a.jsonl", content, Reader(skip=True)) == TEXTS


def test_an_archive_of_files_is_not_taken_for_text(tmp_path):
    (tmp_path / "a.tar").write_text("a")
    with pytest.raises(UserError, match="Convert it to JSONL or Parquet"):
        list(read_documents(tmp_path / "a.tar", "text", 257))
