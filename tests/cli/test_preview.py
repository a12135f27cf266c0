import json
import re

import transformers

from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from tests.support.chats import write_chats
from tests.support.commands import hdtrain, refusal, write_jsonl
from tests.support.hf import edit_config, save_random_model


def test_it_shows_what_training_reads_next(tmp_path, monkeypatch):
    from hdtrain.data.loader.blend import Blend

    texts = [{"text": f"{at} \x1b[2J " + "word " * (at % 5)} for at in range(40)]
    keys = ("+stage=hd1", f"run.dir={tmp_path}/run", f"data.train={write_jsonl(tmp_path / 'a.jsonl', texts)}")
    keys += ("model=tiny-dense", "data.seq_len=32", "train.global_batch=2", "data.valid_sequences=0")
    taken, take = [], Blend.take
    monkeypatch.setattr(Blend, "take", lambda *arguments: taken.append(take(*arguments)) or taken[-1])
    for steps in (1, 2):
        shown = hdtrain("preview", *keys, f"train.steps={steps}").out
        hdtrain("train", *keys, f"train.steps={steps}")
        assert re.search(r"a.jsonl: [\d,]+ tokens in 40 documents, 100.0% of the stage, [\d.]+ epochs", shown)
        lines = shown.partition("sees another.\n\n")[2].splitlines()
        assert "\x1b" not in shown and len(lines) == 2 * sum(len(sample.lengths) for sample in taken[-1])
        learnt = "".join(re.findall("⟦(.*?)⟧", "".join(lines))).replace("\\x1b", "\x1b").replace("<|endoftext|>", "Ā")
        assert learnt == "".join(chr(target) for sample in taken[-1] for target in sample.targets if target >= 0)


def test_it_shows_answers_padding_and_the_ends_of_long_runs(tmp_path):
    chats = write_chats(tmp_path, [("Hi", "Hello"), ("Long", "x" * 291)])
    keys = ("+stage=hd1", f"run.dir={tmp_path}/run", "data.chat=true", "data.valid_fraction=0", "data.seq_len=300")
    shown = hdtrain("preview", *keys, *chats).out
    assert "u:Hi<|endoftext|>a:⟦Hello<|endoftext|>⟧\n" in shown and "287 tokens of padding" in shown
    assert "x [… 92 tokens …] x" in shown
    assert "x" * 291 + "<|endoftext|>⟧" in hdtrain("preview", *keys, *chats, "--full").out


def test_a_corpus_that_is_too_small_is_named_before_any_step(tmp_path):
    keys = ("+stage=hd1", f"run.dir={tmp_path}/run", f"data.train={tmp_path}/a.txt", "model=tiny-dense")
    (tmp_path / "a.txt").write_text("A few words.")
    assert "too few for one sequence of data.seq_len=32" in refusal("train", *keys)
    assert not (tmp_path / "run/hd1").exists()
    batch = ("data.seq_len=4", "train.global_batch=8")
    assert "too few for one batch of train.global_batch=8" in hdtrain("preview", *keys, *batch).err
    chat = ("data.chat=true", *write_chats(tmp_path, [("a", "b")]))
    assert "too small to spare data.valid_fraction" in hdtrain("preview", *keys, *chat).err


def test_a_tokenizer_that_is_cut_short_is_named(tmp_path, corpus):
    load_tokenizer("bytes").save(base := tmp_path / "base")
    save_random_model(base, "llama")
    (base / "tokenizer.json").write_bytes((base / "tokenizer.json").read_bytes()[:900])
    train = ("train", "+stage=hd1", f"run.dir={tmp_path}/run", f"data.train={corpus}")
    for command in [
        (*train, f"init.checkpoint={base}"),
        (*train, f"data.tokenizer={base}"),
        ("prepare", corpus, f"--tokenizer={base}", f"--output={tmp_path}/a"),
        ("export", base, tmp_path / "out"),
        ("generate", base, "a"),
    ]:
        assert "tokenizer.json is cut short" in refusal(*command)


def test_the_base_models_settings_outlast_another_tokenizer(tmp_path, corpus):
    templates = {"chat_template.jinja": b"{{ messages }}", "additional_chat_templates/rag.jinja": b"{{ messages }}!"}
    plain = load_tokenizer("bytes")
    Tokenizer(plain.files | templates).save(base := tmp_path / "base")
    save_random_model(base, "llama")
    (base / "generation_config.json").unlink()
    edit_config(base, do_sample=True, temperature=0.5, eos_token_id=[7, 8])
    keys = (f"init.checkpoint={base}", "data.tokenizer=bytes", f"data.train={corpus}", "data.valid_sequences=0")
    hdtrain("train", "+stage=hd4", f"run.dir={tmp_path}/run", *keys, "train.steps=0")
    for _ in range(2):
        hdtrain("export", tmp_path / "run/hd4", tmp_path / "out", "--no-check", "--overwrite")
    settings = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (settings["do_sample"], settings["temperature"], settings["eos_token_id"]) == (True, 0.5, [7, 8, 256])
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert exported.chat_template == {"default": "{{ messages }}", "rag": "{{ messages }}!"}
