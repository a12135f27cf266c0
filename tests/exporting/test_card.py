import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from hdtrain.checkpoint.manifest import Manifest, checkpoints
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hub import license_in
from tests.families.test_as_published import change_tensors, save_wrapped
from tests.support.commands import hdtrain, metrics, refusal, write_jsonl
from tests.support.hf import modules_in, save_byte_model, save_random_model

RELEASES = Path(__file__).parents[1] / "release"
RUN = ["data.seq_len=32", "train.global_batch=2", "train.peak_tflops=1", "data.valid_sequences=2", "train.steps=2"]
TASK = "a|b <img src=x> [c](d) *e* {{ f }}"


def card_of(model, out, *options):
    hdtrain("export", model, out, "--no-check", *options)
    return ModelCard.load(out / "README.md")


def rows(card):
    """Of its tables, as a reader sees them."""
    html = MarkdownIt().enable("table").render(card.text)
    return [re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in html.split("<tr>")[1:]]


@pytest.fixture(scope="module")
def published(tmp_path_factory, corpus):
    """A model of the hub, a chain, its export, and a run from that. All but the last run are then gone."""
    home = tmp_path_factory.mktemp("someone")
    repository = home / "hub/models--owner--Tiny-1"
    save_random_model(base := repository / "snapshots" / ("a" * 40), "llama")
    load_tokenizer("bytes").save(base)
    for file in (base / "tokenizer_config.json", base / "generation_config.json"):
        private = dict.fromkeys(("_name_or_path", "cache_dir", "merges_file", "token"), str(home))
        file.write_text(json.dumps(json.loads(file.read_text()) | private))
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\nbase_model: other/one\r\n---\r\n")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(base.name)
    (home / "words.txt").write_text("<one>\n<two>\n<three>\n")
    hdtrain("add-tokens", base, home / "words.txt", home / "tokenizer", "--special")
    keys = [*RUN, f"data.train={corpus}", f"data.tokenizer={home}/tokenizer"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        hdtrain("train", "+stage=hd4", "init.checkpoint=owner/Tiny-1", f"run.dir={home}/first", *keys, "eval.limit=9")
    shutil.rmtree(home / "hub")
    last = {stage: metrics(home / "first" / stage)[-1] for stage in ("hd2", "hd4")}
    write_jsonl(home / "first/hd4/metrics.jsonl", [last["hd4"] | {f"eval/{TASK}/acc": 0.25, f"valid_loss/{home}": 1.0}])
    shutil.rmtree(home / "first/hd2")
    card_of(home / "first/hd4", home / "export")
    hdtrain("train", "+stage=hd8", f"init.checkpoint={home}/export", f"run.dir={home}/second", *keys)
    for gone in ("first", "export"):
        shutil.rmtree(home / gone)
    last["hd8"] = metrics(home / "second/hd8")[-1]
    return home / "out", card_of(home / "second/hd8", home / "out"), last


def test_it_follows_runs_and_exports_back_to_the_first_base(published, tmp_path):
    out, card, last = published
    assert (card.data.base_model, card.data.license) == ("owner/Tiny-1", "apache-2.0")
    assert card.data.library_name == "transformers" and "- Streams: n=8\n" in card.text
    assert "- Added tokens: 3\n" in card.text
    for (name, line), row in zip(last.items(), rows(card)[1:4], strict=True):
        losses = [f"{line[key]:.4f}" for key in ("loss", "valid_loss", "valid_bpb")]
        assert row == [name, name[2], "next_token", "2", "128", *losses]
    assert rows(card)[4] == ["Benchmark", "hd2, up to 9 items", "hd4, up to 9 items", "hd8"]
    assert rows(card)[5] == ["a|b &lt;img src=x&gt; [c](d) *e* {{ f }}/acc", "", "0.2500", ""]
    assert str(card_of(out, tmp_path / "again")) == str(card)


def test_no_file_of_an_export_holds_a_path(published, corpus):
    out = published[0]
    for file in out.iterdir():
        for private in (out.parent.name, corpus.parent.name, str(RELEASES.parents[1])):
            assert private.encode() not in file.read_bytes(), file


@pytest.mark.parametrize("plain", [False, True])
def test_its_snippet_runs(plain, published, tmp_path, monkeypatch, capsys):
    out = published[0]
    if plain:
        save_random_model(tmp_path / "base", "llama")
        card_of(tmp_path / "base", out := tmp_path / "out")
    (snippet,) = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    assert ("trust_remote_code" in snippet) != plain
    monkeypatch.chdir(out)
    with modules_in(tmp_path):
        exec(snippet, names := {})
    assert type(names["model"]).__name__ == ("LlamaForCausalLM" if plain else "HiddenDecodingForCausalLM")
    assert plain or capsys.readouterr().out.startswith("The river")


def test_a_local_base_gives_its_licence_and_what_was_left_out_but_no_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_wrapped(base := Path("models/private"), "qwen3_5")
    change_tensors(base, lambda tensors: tensors.update({"mtp.fc.weight": next(iter(tensors.values())).clone()}))
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: own-1.0\n---\n")
    card = card_of(base, tmp_path / "out")
    assert (card.data.base_model, card.data.license, card.data.license_name) == (None, "other", "own-1.0")
    assert "- Left out of the base: the multi-token-prediction head, the vision model\n" in card.text
    assert "private" not in str(card)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ("license: [mit, apache-2.0]", {"license": ["mit", "apache-2.0"]}),
        ("license_link: https://example.org/terms", {"license_link": "https://example.org/terms"}),
        ("license: mit\nlicense_link: https://me:word@example.org/terms", {"license": "mit"}),
        ("license_name: /home/me/terms\nlicense_link: /home/me/terms", {}),
        ("license: [", {}),
        ("- mit", {}),
    ],
)
def test_only_a_sound_licence_is_taken(metadata, expected, tmp_path):
    (tmp_path / "README.md").write_text(f"---\n{metadata}\n---\n")
    assert license_in(tmp_path) == expected


def test_only_a_card_as_it_was_written_is_replaced(tmp_path):
    two, three = (save_byte_model(tmp_path / str(n), streams=n) for n in (2, 3))
    out, file = tmp_path / "out", tmp_path / "out/README.md"
    card_of(two, out)
    written = file.read_bytes()
    assert "n=3" in card_of(three, out, "--overwrite").text
    for edited in (
        written + b"More.\n",
        written.replace(b"n=2", b"n=5"),
        written.replace(b"\n", b"\r\n"),
        b"\xff",
        b"",
    ):
        file.write_bytes(edited)
        assert "is yours, and stays" in hdtrain("export", three, out, "--no-check", "--overwrite").err
        assert file.read_bytes() == edited
    (out / "hdtrain_lineage.json").write_text(json.dumps({"version": 2}))
    assert "from a later release" in refusal("export", out, tmp_path / "again")


def test_a_run_of_an_earlier_release_gets_what_is_known(tmp_path, monkeypatch):
    assert "from scratch" in card_of(RELEASES / "cc1f096/run/hd2/step_0000002", tmp_path / "first").text
    monkeypatch.chdir(shutil.copytree(RELEASES / "8af08a6", tmp_path / "copy"))
    Path("base-moe/README.md").write_text("---\nlicense: mit\n---\n")
    card = card_of("run/hd2/step_0000002", tmp_path / "second")
    assert (card.data.base_model, card.data.license) == (None, "mit")
    assert rows(card)[1][:6] == ["hd2", "2", "next_token", "2", "4,096", "5.5427"]
    hdtrain("train", *json.loads(Path("expected.json").read_text())["settings"]["run"])
    for stage in ("hd2", "hd4"):
        for folder in checkpoints(Path("run", stage)):
            saved = Manifest.read(folder)
            replace(saved, progress=replace(saved.progress, lineage=None)).write(folder)
    assert [row[0] for row in rows(card_of("run/hd4", tmp_path / "third"))] == ["Stage", "hd2", "hd4"]
