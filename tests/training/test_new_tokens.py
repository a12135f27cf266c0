"""A data.tokenizer with more tokens than the model that a stage takes over."""

import json
import math
import shutil

import pytest
import tokenizers
import torch
import transformers

from hdtrain.checkpoint.manifest import checkpoints
from hdtrain.data.tokenizer import load_tokenizer
from tests.support.commands import SMALL, hdtrain, metrics, refusal, saved_tensors, small_run, write_jsonl
from tests.support.hf import load_export, save_random_model
from tests.support.models import STEADY_ADAM
from tests.support.processes import run_module
from tests.support.sabotage import all_that_is_saved, assert_same_run

OLD = 257  # bytes, and the end token
WORDS = ["the", "value", "object", "of", "is", "café"]
SPELLINGS = [each for word in WORDS for each in (" " + word, word)][:-1]
SIZE = OLD + len(SPELLINGS)
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def save_base(folder, **settings):
    model = save_random_model(folder, "llama", **{"vocab_size": OLD, "num_hidden_layers": 2} | settings)
    load_tokenizer("bytes").save(folder)
    return model


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_base(folder := tmp_path_factory.mktemp("base"), tie_word_embeddings=True)
    return folder


@pytest.fixture(scope="module")
def extended(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extended")
    (folder / "words.txt").write_text(" \r\n\r\n".join([*WORDS, "the", "cafe\u0301"]), encoding="utf-16")
    hdtrain("add-tokens", base, folder / "words.txt", folder / "tokenizer")
    return folder / "tokenizer"


def keys(base, folder, corpus, tokenizer, *overrides):
    shared = [each for each in SMALL if not each.startswith("model.")]
    paths = f"init.checkpoint={base}", f"run.dir={folder}", f"data.train={corpus}", f"data.tokenizer={tokenizer}"
    return [*shared, *paths, *overrides]


def grown(table, is_head):
    rows = torch.stack([table[list(each.encode())].double().mean(0) for each in SPELLINGS])
    rows = 0.75 * rows + 0.25 * table[:OLD].double().mean(0) if is_head else rows
    return torch.cat([table[:OLD], rows.to(table.dtype), table[SIZE:]])


def test_added_words_take_their_space_and_leave_other_text_alone(base, extended, tmp_path):
    old, new = map(transformers.AutoTokenizer.from_pretrained, (base, extended))
    assert new.convert_ids_to_tokens(range(OLD, len(new))) == SPELLINGS
    text = "value (object) of\nthe café"
    assert new.tokenize(text) == ["value", "Ġ", "(", "object", ")", " of", "Ċ", "the", " café"]
    for each in (text, "café  is\tis"):
        assert new.decode(new.encode(each)) == each
    assert new.encode("bathe this proof, devalued") == old.encode("bathe this proof, devalued")

    (words := tmp_path / "words.txt").write_text("val\n<|tool|>\n")
    assert "would cut one: val" in hdtrain("add-tokens", extended, words, tmp_path / "more").err
    hdtrain("add-tokens", base, words, tmp_path / "special", "--special")
    assert load_tokenizer(str(tmp_path / "special")).special_tokens["<|tool|>"] == OLD + 1
    assert "is not empty" in refusal("add-tokens", base, words, extended)
    words.write_text("the\ncafé", encoding="latin-1")
    assert "line 2: this is not UTF-8" in refusal("add-tokens", base, words, tmp_path / "none")


def test_pieces_may_cut_a_character_and_get_no_space_in_front(tmp_path):
    assert load_tokenizer("bytes").pieces(b" \xe4\xb8") == [32, 0xE4, 0xB8]
    names = ["<unk>", "▁", "a", "b", "▁a", "ab"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(name, -1.0) for name in names], 0))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    unigram = load_tokenizer(str(tmp_path))
    assert [[names[at] for at in unigram.pieces(text)] for text in (b" aab", b"aab")] == [["▁a", "ab"], ["a", "ab"]]


@pytest.mark.parametrize(("tied", "rows", "frozen"), [(True, OLD, False), (False, OLD + 4, True), (False, 300, False)])
def test_a_step_equals_transformers_with_the_rows_set_by_hand(tied, rows, frozen, extended, tmp_path):
    model = save_base(tmp_path / "base", tie_word_embeddings=tied, vocab_size=rows)
    start = {name: grown(model.state_dict()[name], tied or name == HEAD) for name in (TABLE, HEAD)}
    model.resize_token_embeddings(max(rows, SIZE), mean_resizing=False)
    model.load_state_dict(start, strict=False)
    model.requires_grad_(not frozen)
    ends = model.get_input_embeddings().weight.requires_grad_(), model.lm_head.weight.requires_grad_()

    text = "the value of a café is what one pays for it, and no object"
    ids = torch.tensor([*transformers.AutoTokenizer.from_pretrained(extended).encode(text)[:32], 256])
    assert (ids >= OLD).sum() > 2
    loss = torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:])
    loss.backward()
    for weight in ends * frozen:
        weight.grad[:OLD] = 0
    norm = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]).norm()

    corpus = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": ids.tolist()}])
    run = keys(tmp_path / "base", tmp_path / "run", corpus, extended, "+stage=hd1", "train.steps=1", "optim.clip=0")
    run += ["train.global_batch=1", "data.valid_fraction=0", *["optim.frozen=[embeddings,head,backbone]"] * frozen]
    hdtrain("train", *run)
    (line,), saved = metrics(tmp_path / "run/hd1"), all_that_is_saved(tmp_path / "run/hd1")
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    hdtrain("export", tmp_path / "run/hd1", tmp_path / "export")
    exported = load_export(tmp_path / "export").state_dict()
    for name, key, weight in zip((TABLE, HEAD), ("embedding.0", "embedding.0" if tied else "head"), ends, strict=True):
        torch.testing.assert_close(saved[f"optimizer.exp_avg.{key}"], 0.1 * weight.grad, atol=1e-6, rtol=1e-4)
        assert torch.equal(exported[name][:OLD], start[name][:OLD]) == frozen
        assert (exported[name] != start[name])[ids[:-1][ids[:-1] >= OLD]].any(1).all()
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "export")) == SIZE


def test_the_value_before_is_that_of_the_base_on_its_own_tokens(base, extended, tmp_path, corpus):
    """The first text fits a sequence in either spelling. In bytes the second takes two, which overlap."""
    texts = {"short": "A value of the café", "long": "A value is the object of the value of the object"}
    sets = [
        f"data.valid_sets.{name}={write_jsonl(tmp_path / f'{name}.jsonl', [{'text': texts[name]}])}" for name in texts
    ]
    hdtrain("train", *keys(base, tmp_path / "run", corpus, extended, "+stage=hd1", "train.steps=0", *sets))
    before = json.loads((tmp_path / "run/hd1/expansion.json").read_text())["before"]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)

    def nats(ids):
        return torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")

    for name, text in texts.items():
        ids = torch.tensor([*text.encode(), 256])
        loss = nats(ids[:33]).sum().item() + (nats(ids[-33:])[33 - len(ids) :].sum().item() if len(ids) > 33 else 0)
        assert before[f"valid_bpb/{name}"] == pytest.approx(loss / math.log(2) / (len(ids) - 2), rel=1e-5)


def test_a_later_stage_grows_each_table_from_its_own_rows_and_keeps_the_moments(extended, tmp_path, corpus):
    run = small_run(tmp_path / "run", corpus, "model.layers=2", "model.mirror_layers=1", "model.vocab=257")
    run += ["optim.schedule_over=stage", "train.precision=bf16", "train.progressive=true"]
    hdtrain("train", *run, "+stage=hd2", "train.steps=2")
    grow = [*run, "+stage=hd4", "train.steps=0", f"data.tokenizer={extended}"]
    assert f"{len(SPELLINGS)} new tokens" in hdtrain("train", *grow).err
    before, after = (all_that_is_saved(tmp_path / "run" / stage) for stage in ("hd2", "hd4"))
    for key, source in {"head": "head", **{f"embedding.{at}": f"embedding.{at % 2}" for at in range(4)}}.items():
        expected = grown(before[f"optimizer.master.{source}"], key == "head")
        torch.testing.assert_close(after[f"optimizer.master.{key}"], expected, atol=1e-8, rtol=1e-6)
        assert torch.equal(after[f"model.{key}"], after[f"optimizer.master.{key}"].bfloat16())
        moments = after[f"optimizer.exp_avg_sq.{key}"]
        assert torch.equal(moments[:OLD], before[f"optimizer.exp_avg_sq.{source}"]) and not moments[OLD:].any()
    assert "finished" in hdtrain("train", *grow).err


CHAIN = "+stage=hd4", "train.steps=2", "checkpoint.every=1", "lora.rank=2", "optim.frozen=[embeddings]", STEADY_ADAM


@pytest.fixture(scope="module")
def chain(base, extended, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    hdtrain("train", *keys(base, folder, corpus, extended, *CHAIN, "checkpoint.keep=9"))
    return folder


def test_new_rows_of_frozen_tables_train_through_the_chain_and_resume_to_the_bit(
    chain, base, extended, corpus, tmp_path
):
    first, last = saved_tensors(chain / "hd2")["embedding.1"], saved_tensors(chain / "hd4")["embedding.3"]
    assert torch.equal(last[:OLD], saved_tensors(base)["embedding.0"]) and not torch.equal(last[OLD:], first[OLD:])

    shutil.copytree(chain, tmp_path / "run")
    for gone in ("hd4", "hd2/step_0000002"):
        shutil.rmtree(tmp_path / "run" / gone)
    run = keys(base, tmp_path / "run", corpus, extended, *CHAIN)
    (tmp_path / "words.txt").write_text("more")
    hdtrain("add-tokens", extended, tmp_path / "words.txt", tmp_path / "more")
    assert "only a stage's start can add them" in refusal("train", *run, f"data.tokenizer={tmp_path}/more")
    assert "new tokens" not in hdtrain("train", *run, "optim.offload=true").err
    assert_same_run(tmp_path / "run", chain)


def test_after_a_thaw_old_and_new_rows_each_count_their_own_steps(base, extended, corpus, tmp_path):
    """Else the old rows' first steps would be 3 to 6 times too long at this beta2."""
    run = keys(base, tmp_path, corpus, extended, "+stage=hd1", "train.steps=2", "checkpoint.every=1")
    run += ["optim.frozen=[embeddings,backbone]", "optim.frozen_steps=1", "optim.beta2=0.999", "optim.weight_decay=0"]
    hdtrain("train", *run, "optim.lr=0.01", STEADY_ADAM, "data.valid_sequences=0")
    before = saved_tensors(tmp_path / "hd1/step_0000001")["embedding.0"]
    saved, lr = all_that_is_saved(tmp_path / "hd1"), metrics(tmp_path / "hd1")[1]["lr"]
    steps = 1 + (torch.arange(SIZE)[:, None] >= OLD).double()
    first = saved["optimizer.exp_avg.embedding.0"] / (1 - 0.9**steps)
    second = saved["optimizer.exp_avg_sq.embedding.0"] / (1 - 0.999**steps)
    update = (before.double() - saved["model.embedding.0"]) / lr
    torch.testing.assert_close(update, first / (second.sqrt() + 1e-4), atol=1e-4, rtol=1e-3)


def copy_with_two_ids_swapped(folder, tokenizer, target):
    swapped = json.loads((tokenizer / "tokenizer.json").read_text())
    swapped["model"]["vocab"] |= {"a": 98, "b": 97}
    (shutil.copytree(folder, target) / "tokenizer.json").write_text(json.dumps(swapped))


def test_a_teacher_with_spare_rows_must_know_what_an_earlier_run_added(extended, corpus, tmp_path):
    save_base(base := tmp_path / "base", vocab_size=300)
    hdtrain("train", *keys(base, tmp_path, corpus, extended, "+stage=hd1", "train.steps=0", "data.valid_sequences=0"))
    run = keys(tmp_path / "hd1", tmp_path / "next", corpus, "null", "+stage=distill", "train.steps=1")
    copy_with_two_ids_swapped(base, extended, tmp_path / "swapped")
    for command in (["submit", "--dry-run", "cluster=cpu"], ["train"]):
        assert "never learnt" in refusal(*command, *run, f"distill.teacher={base}")
        assert "another vocabulary" in refusal(*command, *run, f"distill.teacher={tmp_path}/swapped")
        hdtrain(*command, *run, f"distill.teacher={tmp_path}/hd1")


def test_tokens_added_twice_reach_an_averaged_export(base, extended, corpus, tmp_path):
    (tmp_path / "words.txt").write_text("and")
    hdtrain("add-tokens", extended, tmp_path / "words.txt", more := tmp_path / "more")
    run = keys(base, tmp_path, corpus, extended, "+stage=hd4", f"stages.hd4.data.tokenizer={more}")
    run += ["optim.frozen=[embeddings]", "train.steps=3", "checkpoint.every=1", "checkpoint.keep=2"]
    hdtrain("train", *run)
    assert "finished" in hdtrain("train", *run).err
    hdtrain("export", tmp_path / "hd4", out := tmp_path / "export", "--average", 2)
    model, tokenizer = load_export(out), transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    table = model.get_input_embeddings().weight
    assert model.config.vocab_size == len(tokenizer) == len(table) == SIZE + 2
    assert tokenizer.encode("of and") == [OLD + SPELLINGS.index("of"), SIZE]
    one, other = (saved_tensors(each)["embedding.0"] for each in checkpoints(tmp_path / "hd4"))
    assert torch.equal(table[:OLD], saved_tensors(base)["embedding.0"]) and (one != other)[OLD:].any(1).all()
    torch.testing.assert_close(table, (one + other) / 2, atol=1e-7, rtol=1e-6)
    assert f"Added tokens: {SIZE + 2 - OLD}\n" in (out / "README.md").read_text()


def test_a_new_merge_starts_from_what_it_joins(base, corpus, tmp_path):
    settings = json.loads((base / "tokenizer.json").read_text())
    settings["model"]["vocab"] |= {"<|endoftext|>": 256, "ĠÃ": OLD}  # a space, and half a character
    settings["model"]["merges"] = [["Ġ", "Ã"]]
    (shutil.copytree(base, tmp_path / "merged") / "tokenizer.json").write_text(json.dumps(settings))
    hdtrain("train", *keys(base, tmp_path, corpus, tmp_path / "merged", "+stage=hd1", "train.steps=0"))
    old, new = (saved_tensors(each)["embedding.0"] for each in (base, tmp_path / "hd1"))
    torch.testing.assert_close(new[OLD:], 0.75 * old[[32, 0xC3]].mean(0, keepdim=True) + 0.25 * old.mean(0))


def test_sft_adds_special_tokens_to_an_export(chain, tmp_path):
    hdtrain("export", chain / "hd4", tmp_path / "export", "--no-check")
    (tmp_path / "words.txt").write_text("<|turn|>")
    hdtrain("add-tokens", tmp_path / "export", tmp_path / "words.txt", tmp_path / "chat", "--special")
    (tmp_path / "chat/chat_template.jinja").write_text(
        "{% for each in messages %}{{ each.content }}<|turn|>{% endfor %}"
    )
    turns = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "a value"}]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}] * 40)
    hdtrain("train", *keys(tmp_path / "export", tmp_path, chats, tmp_path / "chat", "+stage=sft", "train.steps=1"))
    hdtrain("export", tmp_path / "sft", tmp_path / "tuned")
    tuned = load_export(tmp_path / "tuned")
    assert tuned.config.vocab_size == SIZE + 1 and SIZE in tuned.generation_config.eos_token_id
    hdtrain("generate", tmp_path / "tuned", "the value", "--max-new-tokens", 2)


def test_what_cannot_take_new_tokens_is_refused_before_training(base, extended, corpus, tmp_path):
    run = keys(base, tmp_path / "run", corpus, extended, "train.steps=1")
    copy_with_two_ids_swapped(extended, extended, tmp_path / "swapped")
    for command in ("plan", "preview", "train"):
        message = refusal(command, *run, "+stage=hd2", f"data.tokenizer={tmp_path}/swapped")
        assert "the id 97 is 'a' there, and 'b' here" in message and "hdtrain add-tokens" in message
    assert "never learnt" in refusal("train", *run, "+stage=distill", f"distill.teacher={base}")
    only_hd2 = "data.tokenizer=null", f"stages.hd2.data.tokenizer={extended}"
    assert "give hd4 its data.tokenizer too" in refusal("plan", *run, "+stage=hd4", *only_hd2)
    hdtrain("prepare", corpus, "--tokenizer", base, "--output", tmp_path / "old", "--workers", 1)
    assert "Prepare it again" in refusal("train", *run, "+stage=hd2", f"data.train={tmp_path}/old")
    assert not (tmp_path / "run/hd2").exists()


def assert_layouts_equal_one_process(ranks, layouts, run, folder, **tolerances):
    """In the weights and moments, and in each source's curve from the base's value on."""
    hdtrain("train", *run, f"run.dir={folder}/one")
    commands = [["train", *run, f"run.dir={folder}/{at}", *each.split()] for at, each in enumerate(layouts)]
    (folder / "commands.json").write_text(json.dumps(commands))
    run_module(ranks, "tests.support.several_runs", folder / "commands.json")

    def figures(stage):
        lines = [*metrics(stage), json.loads((stage / "expansion.json").read_text())["before"]]
        shown = ("grad_norm", "valid_loss")
        return {f"{at} {key}": line[key] for at, line in enumerate(lines) for key in line if key.startswith(shown)}

    expected = folder / "one/hd2"
    for at, layout in enumerate(layouts):
        actual = folder / f"{at}/hd2"
        torch.testing.assert_close(all_that_is_saved(actual), all_that_is_saved(expected), **tolerances)
        if tolerances["atol"]:
            assert "2 valid_loss/cafes" in figures(actual)
            assert figures(actual) == pytest.approx(figures(expected), rel=1e-5), layout


@pytest.fixture
def blend(corpus, tmp_path):
    cafes = write_jsonl(tmp_path / "cafes.jsonl", [{"text": f"The value of the café is {at}."} for at in range(60)])
    return f"[{corpus},{cafes}]"


OF_TWO = "parallel.tp=2", "parallel.pp=2", "parallel.tp=1"
HELD = "+stage=hd2", "train.steps=2", "optim.frozen=[embeddings,head]", STEADY_ADAM


@pytest.mark.long
def test_layouts_equal_one_process(base, extended, blend, tmp_path):
    run = keys(base, tmp_path, blend, extended, *HELD, "lora.rank=2")
    assert_layouts_equal_one_process(2, OF_TWO, run, tmp_path, atol=1e-6, rtol=1e-4)


@pytest.mark.exhaustive
def test_the_start_in_bf16_is_the_same_in_each_layout(extended, corpus, tmp_path):
    save_base(tmp_path / "base", tie_word_embeddings=False, vocab_size=OLD + 4)
    run = keys(tmp_path / "base", tmp_path, corpus, extended, "+stage=hd2", "train.steps=0", "train.precision=bf16")
    assert_layouts_equal_one_process(2, OF_TWO, [*run, "data.valid_sequences=0"], tmp_path, atol=0, rtol=0)


@pytest.mark.exhaustive
def test_layouts_of_four_ranks_do_too_through_a_thaw(extended, blend, tmp_path):
    """With 520 rows, the new ones lie on two tensor-parallel ranks."""
    settings = {"vocab_size": 520, "num_hidden_layers": 4, "tie_word_embeddings": True}
    save_random_model(tmp_path / "base", "mixtral", **settings)
    load_tokenizer("bytes").save(tmp_path / "base")
    run = keys(tmp_path / "base", tmp_path, blend, extended, *HELD, "optim.frozen=[embeddings,backbone]")
    run += ["optim.frozen_steps=1", "model.moe.balance_loss=0"]
    layouts = "parallel.tp=2 parallel.cp=2", "parallel.pp=2 parallel.vpp=2", "parallel.ep=2 optim.offload=true"
    assert_layouts_equal_one_process(4, layouts, run, tmp_path, atol=1e-6, rtol=1e-4)
