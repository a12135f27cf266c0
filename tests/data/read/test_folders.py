"""A folder's corpus is never passed over for a stray file beside it."""

import gzip
import zipfile

import pytest

from hdtrain.data.read import listing
from hdtrain.data.read.listing import Listing
from hdtrain.data.read.splits import TRAIN
from hdtrain.errors import UserError
from tests.support.commands import hdtrain, refusal, small_run
from tests.support.prose import prose

CORPUS, STRAY = "text\n" + prose(20_000).replace(",", "").replace('"', ""), "import urllib\n" * 12


def folder_of(parent, files):
    for name, content in files.items():
        (parent / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        (parent / "corpus" / name).write_text(content)
    return parent / "corpus"


@pytest.mark.parametrize("stray", ["download.py", "notes.txt", "SOURCES.md", "config.json"])
@pytest.mark.parametrize("corpus", ["train.csv", "a/b.tsv", "AA/wiki_00", "book.tex", "all.zip", "web.bin"])
def test_most_of_a_folder_is_read_or_it_is_refused(corpus, stray, tmp_path):
    with pytest.raises(UserError, match=f"read as .*{stray}, without most of what it holds: .*{corpus}"):
        Listing([str(folder_of(tmp_path, {corpus: CORPUS, stray: STRAY}))], wanted=TRAIN)


def test_a_corpus_that_packs_well_is_not_passed_over(tmp_path):
    folder = folder_of(tmp_path, {"get.py": STRAY})
    with zipfile.ZipFile(folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.txt", 5000 * "The same words.")
    with pytest.raises(UserError, match=r"without most of what it holds: .*all\.zip"):
        Listing([str(folder)])


def test_a_held_out_name_does_not_leave_the_script_alone(tmp_path):
    with pytest.raises(UserError, match=r"without most of what it holds: .*test\.jsonl"):
        Listing([str(folder_of(tmp_path, {"test.jsonl": CORPUS, "get.py": STRAY}))], wanted=TRAIN)


@pytest.mark.parametrize("beside", ["index.csv", "scan.png", "book.pdf", "book.html", "test.txt"])
def test_what_usually_lies_beside_a_corpus_is_only_left_out(beside, tmp_path):
    folder = folder_of(tmp_path, {"book.txt": CORPUS, beside: STRAY if beside == "index.csv" else 3 * CORPUS})
    assert Listing([str(folder)], wanted=TRAIN).files == [folder / "book.txt"]


def test_a_file_is_not_read_both_packed_and_unpacked(tmp_path):
    folder = folder_of(tmp_path, {"a.txt": CORPUS})
    (folder / "a.txt.gz").write_bytes(gzip.compress(CORPUS.encode()))
    with pytest.raises(UserError, match="would be read twice"):
        Listing([str(folder)])


def test_the_glob_that_the_refusal_offers_reads_the_corpus(tmp_path):
    folder = folder_of(tmp_path, {"train.csv": CORPUS, "download.py": STRAY})
    offered = refusal("train", "+stage=hd1", *small_run(tmp_path / "run", folder)).split("such as ")[1].rstrip(".")
    shown = hdtrain("preview", "+stage=hd1", *small_run(tmp_path / "run", offered))
    assert f"in {sum(map(bool, CORPUS.splitlines()[1:])):,} documents" in shown.out + shown.err


def test_a_run_that_began_on_the_stray_file_goes_on_but_takes_no_other_such_folder(tmp_path, monkeypatch):
    first, second = (folder_of(tmp_path / name, {"a.csv": CORPUS, "get.py": STRAY + name}) for name in "ab")
    with monkeypatch.context() as earlier:
        earlier.setattr(listing.Listing, "_check_most_is_read", lambda *arguments: None)
        hdtrain("train", "+stage=hd1", *small_run(tmp_path / "run", first, "train.steps=1"))
    hdtrain("train", "+stage=hd1", *small_run(tmp_path / "run", first, "train.steps=2"))
    assert "without most" in refusal("train", "+stage=hd1", *small_run(tmp_path / "run", second, "train.steps=3"))
