"""Text in a real S3 server gives the tokens that it gives on a disk, or a clear error."""

import gzip
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hdtrain.data.read.listing import Listing
from hdtrain.data.read.records import DocumentParser, Reader, read_documents
from hdtrain.data.read.splits import TRAIN
from hdtrain.files import stamp
from hdtrain.object_store import failures
from hdtrain.object_store import path as store_path
from hdtrain.object_store import reader as store_reader
from hdtrain.object_store.failures import StoreError
from tests.data.read.test_reading import SAVED, TEXTS, arrow
from tests.support.commands import hdtrain, refusal
from tests.support.store import use_environment

BLOCK = 2**16
LONG = [random.Random(at).randbytes(1000).hex() for at in range(1000)]  # more than gzip buffers


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(store_reader, "BLOCK_BYTES", BLOCK)
    monkeypatch.chdir(tmp_path)


def long_file(name):
    """Of many blocks."""
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"text": LONG, "split": ["train"] * len(LONG)}), name, row_group_size=200)
        return Path(name).read_bytes()
    if name.endswith(".arrow"):
        return arrow(pa.ipc.new_file, text=LONG)
    records = [json.dumps({"text": text}) for text in LONG]
    content = ("[" + ",\n".join(records) + "]" if name.endswith(".json") else "\n".join(records)).encode()
    return gzip.compress(content) if name.endswith(".gz") else content


def documents(url, reader):
    parser, (file,) = DocumentParser("text", 257), Listing([url]).files
    return reader.read(file, parser.fields, parser, plain_text=True)


def prepared(name, output, *more):
    hdtrain("prepare", name, "--tokenizer", "bytes", "--output", output, *more)
    return [file.read_bytes() for file in sorted(Path().glob(f"{output}*/*.bin")) or [Path(f"{output}.bin")]]


def test_every_format_is_read(bucket):
    bucket.fs.pipe({f"{bucket.name}/all/{name}/{name}": content for name, content in SAVED.items()})
    files = Listing([f"{bucket.url}/all/*/*"], lenient=True).files
    assert [file.name for file in files] == sorted(SAVED)
    assert all(list(read_documents(file, "text", 257)) == TEXTS for file in files)


def test_a_search_finds_what_it_finds_on_a_disk(bucket, tmp_path):
    names = ["a.jsonl", "a b+[1].jsonl", "a/1.jsonl", "a-z/2.jsonl", "a/deep/é.jsonl", "a/.x.jsonl", ".git/3.jsonl"]
    for name in [*names, "test.jsonl", "a/README.md"]:
        (file := tmp_path / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"text": name}))
    url = bucket.upload("text", "text")
    bucket.fs.call_s3("put_object", Bucket=bucket.name, Key="text/empty/", Body=b"")  # as a console makes a folder
    bucket.write("text-2/other.jsonl", "{}")
    for search in ["", "/", "/a", "/a*", "/?.jsonl", "/*/*.jsonl", "/**/*.jsonl", "/a/**", "/a b+[1].jsonl", "/[at]*l"]:
        on_disk = [str(file).removeprefix("text") for file in Listing([f"text{search}"], wanted=TRAIN).files]
        for root in (url, f"file://{tmp_path}/text"):
            assert [str(file).removeprefix(root) for file in Listing([root + search], wanted=TRAIN).files] == on_disk
    assert prepared(url, "remote") == prepared("text", "local")
    assert b"".join(prepared(url, "split", "--shard", f"{at}/2")[-1] for at in (0, 1)) == Path("local.bin").read_bytes()
    bucket.write("text/a.jsonl", json.dumps({"text": "b.jsonl"}))  # of the same size
    assert "a change in: input files" in refusal("prepare", url, "--tokenizer=bytes", "--output=split", "--shard=0/2")


def test_a_long_listing_takes_a_request_for_each_page(bucket, proxy):
    names = [f"{bucket.name}/web/{at:04}.txt" for at in range(1010)]
    bucket.fs.pipe(dict.fromkeys(names, b"text"))
    for search in ("web", "web/*.txt"):
        proxy.requests.clear()
        stamps = [stamp(file) for file in Listing([f"{bucket.url}/{search}"], wanted=TRAIN).files]
        assert [each[:2] for each in stamps] == [[f"s3://{name}", 4] for name in names]
        assert 2 <= len(proxy.requests) <= 4


def test_mistakes_are_named(bucket, monkeypatch):
    def said(name):
        return refusal("prepare", name, "--tokenizer", "bytes", "--output", "out", "--skip-bad-records")

    bucket.write("tokens/web.bin", "0"), bucket.write("tokens/web.idx", "0")
    for end in ("tokens", "tokens/web", "tokens/web.bin", "tokens/*"):
        assert "read only from a disk" in said(f"{bucket.url}/{end}")
    for end in ("text", "text/*.jsonl", "*/*.jsonl"):
        assert f"There is no file or folder {bucket.url}/{end}" in said(f"{bucket.url}/{end}")
        assert "no such bucket" in said(f"{bucket.url}-typo/{end}")
    message = said(f"s3://key:hunter2@{bucket.name}/text")
    assert "holds credentials" in message and "hunter2" not in message
    assert f"{bucket.url}/part-?.jsonl" in said(f"{bucket.url}/part-?.jsonl")
    use_environment(monkeypatch, {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    for end in ("tokens", "tokens/*", "*/*.jsonl"):
        assert "refuses access" in said(f"{bucket.url}/{end}")


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_cut_connection_loses_nothing(bucket, proxy, hasty, name):
    url, reader = bucket.write(name, long_file(name)), Reader(skip=True)
    proxy.cut_after = 3 * BLOCK // 2
    assert list(documents(url, reader)) == LONG
    assert not proxy.cuts_left and not reader.skipped


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.parquet", "a.arrow"])
def test_a_store_that_stays_away_is_no_bad_record(bucket, proxy, hasty, monkeypatch, name):
    monkeypatch.setattr(failures, "PATIENCE_SECONDS", 0)
    url, reader = bucket.write(name, long_file(name)), Reader(skip=True)
    read = documents(url, reader)
    assert next(read) == LONG[0]
    proxy.refusing = True
    with pytest.raises(StoreError, match=f"{url}: no connection"):
        list(read)
    assert not reader.skipped


def test_two_versions_are_never_mixed(bucket):
    content = long_file("a.jsonl")
    url = bucket.write("a.jsonl", content)
    begun, (listed,) = documents(url, Reader(skip=True)), Listing([url]).files
    next(begun)
    bucket.write("a.jsonl", content.replace(b"0", b"1"))
    for read in (begun, read_documents(listed, "text", 257)):
        with pytest.raises(StoreError, match="was replaced while it was read"):
            list(read)
    assert stamp(Listing([url]).files[0]) != stamp(listed)


def test_a_file_is_fetched_once_and_only_a_little_ahead(bucket, proxy):
    content = long_file("a.jsonl")
    read = documents(bucket.write("a.jsonl", content), Reader())
    next(read)
    assert proxy.downloaded < 4 * BLOCK
    assert len(list(read)) == len(LONG) - 1 and proxy.downloaded < 1.05 * len(content)


def test_one_rank_lists_for_all_and_the_next_command_lists_anew(bucket, proxy, monkeypatch, tmp_path):
    def listed():
        store_path.forget_listings()
        proxy.requests.clear()
        return [file.name for file in Listing([f"{bucket.url}/web"], tmp_path / "run").files]

    monkeypatch.setenv("WORLD_SIZE", "2")
    bucket.write("web/a.txt", "text")
    assert listed() == ["a.txt"]
    bucket.write("web/b.txt", "text")
    monkeypatch.setattr(store_path, "_records", {})  # as in another process of the launch
    assert listed() == ["a.txt"] and not proxy.requests
    assert listed() == ["a.txt", "b.txt"]
