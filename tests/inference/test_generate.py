import json
import subprocess
import sys

import pytest
import torch
import transformers

import hdtrain as api
from hdtrain.bench.decode import decode_section
from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.hf.tokens import generation_settings, transformers_tokenizer
from hdtrain.inference.completion import Transcript
from tests.support.commands import hdtrain, refusal, scores, write_jsonl
from tests.support.hf import greedy_without_cache, load_export, save_byte_model, save_random_model

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}{{ '>' if add_generation_prompt }}"
)
PROMPTS = ["A", "A longer prompt, é", "<|endoftext|> is one token"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("generate") / "model", chat_template=TEMPLATE)


def generated(*arguments):
    return [json.loads(line) for line in hdtrain("generate", *arguments).out.splitlines()]


def test_batches_files_and_streams_all_give_the_uncached_greedy_text(folder, tmp_path):
    exported = load_export(folder)
    prompts = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(PROMPTS).input_ids
    expected = [greedy_without_cache(exported, prompt, 12) for prompt in prompts]
    lines = generated(folder, *PROMPTS, "--max-new-tokens=12", "--batch-size=2")
    assert [line["token_ids"] for line in lines] == expected
    assert [line["text"] for line in lines] == [bytes(ids).decode(errors="replace") for ids in expected]
    assert [line["prompt"] for line in lines] == PROMPTS
    file = write_jsonl(tmp_path / "prompts.jsonl", [{"text": prompt} for prompt in PROMPTS])
    assert generated(folder, "--prompts", file, "--max-new-tokens=12") == lines
    assert hdtrain("generate", folder, PROMPTS[1], "--max-new-tokens=12").out == lines[1]["text"] + "\n"


def test_each_prompt_stops_at_its_own_end_token(folder):
    model = api.load(folder)
    free = [completion.token_ids for completion in model.generate(PROMPTS, max_new_tokens=12)]
    end = next(token for token in free[0][2:] if token not in free[1])
    model.module.generation_config.eos_token_id = [256, end]
    first, second, _ = model.generate(PROMPTS, max_new_tokens=12)
    assert (first.token_ids, first.ended) == (free[0][: free[0].index(end)], True)
    assert (second.token_ids, second.ended) == (free[1], False)


def test_sampling_follows_the_models_distribution_and_the_seed(folder):
    model = api.load(folder)
    top, state = model.module(torch.tensor([[65]])).logits[0, 0].topk(3), torch.get_rng_state()
    options = {"max_new_tokens": 1, "temperature": 0.5, "top_k": 3, "batch_size": 500}
    drawn = [completion.token_ids[0] for completion in model.generate(["A"] * 1000, seed=1, **options)]
    shares = [drawn.count(token) / 1000 for token in top.indices.tolist()]
    assert shares == pytest.approx((top.values / 0.5).softmax(0).tolist(), abs=0.05) and len(set(drawn)) == 3
    assert drawn[:500] != drawn[500:] and torch.equal(torch.get_rng_state(), state)

    sample = [folder, "A", "--json", "--temperature=1", "--top-p=0.9", "--max-new-tokens=20"]
    assert generated(*sample, "--seed=3") == generated(*sample, "--seed=3") != generated(*sample, "--seed=4")
    assert generated(*sample) != generated(*sample)


def test_streamed_text_never_splits_a_character():
    pieces = []
    tokenizer = transformers_tokenizer(load_tokenizer("bytes"))
    transcript = Transcript([[65]], 4, tokenizer, 256, lambda *piece: pieces.append(piece))
    for token in [*"a流é".encode(), 256, 66]:
        transcript.put(torch.tensor([token]))
    transcript.end()
    assert pieces == [(4, "a"), (4, "流"), (4, "é")] and transcript.completions[0].text == "a流é"


def test_chat_goes_through_the_template(folder):
    (line,) = generated(folder, "Hi<|endoftext|>", "--chat", "--json", "--max-new-tokens=6")
    assert line["token_ids"] == greedy_without_cache(load_export(folder), [*b"user:Hi<|endoftext|>", 256, *b">"], 6)


def test_generation_also_stops_at_the_token_that_closes_a_reply(tmp_path):
    tokenizer = transformers_tokenizer(load_tokenizer("bytes"))
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("<|endoftext|>", "<|end|>\n")
    tokenizer.save_pretrained(tmp_path)
    assert generation_settings(load_tokenizer(str(tmp_path)))["eos_token_id"] == [256, 257]


def test_the_api_scores_as_the_trainer_and_exports(folder, tmp_path):
    documents = write_jsonl(tmp_path / "d.jsonl", [{"text": PROMPTS[1]}, {"input_ids": [1, 2, 3]}, {"text": "a"}])
    api.export(folder, tmp_path / "out")
    actual = api.load(tmp_path / "out").score([PROMPTS[1], torch.tensor([1, 2, 3]), "a"])
    assert actual == [pytest.approx(line, abs=1e-4) for line in scores(folder, documents)]
    for mistake, named in (("text", "not one string"), ([[257]], "outside the vocabulary"), ([1, 2], "neither a text")):
        with pytest.raises(api.UserError, match=named):
            api.load(folder).score(mistake)


def test_loading_allocates_no_second_copy(folder):
    """Weights that were made off the meta device would also have been drawn at random."""
    state = torch.get_rng_state()
    assert api.load(folder).module.device.type == "cpu"
    assert torch.equal(torch.get_rng_state(), state)


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, hdtrain; assert 'torch' not in sys.modules"], check=True)


def test_mistakes_are_named(folder, tmp_path):
    assert "Give either prompts" in refusal("generate", folder)
    assert "Prompt 2 is empty" in refusal("generate", folder, "a", "")
    assert "not text" in refusal("generate", folder, "caf\udce9")
    assert "temperature above 0" in refusal("generate", folder, "a", "--top-k=5")
    assert "max_new_tokens is 0" in refusal("generate", folder, "a", "--max-new-tokens=0")
    assert "no chat template" in refusal("generate", save_byte_model(tmp_path / "plain"), "a", "--chat")
    save_random_model(tmp_path / "bare", "llama")
    assert "no tokenizer" in refusal("generate", tmp_path / "bare", "a")


def test_the_decode_benchmark_has_a_row_for_each_case(folder, tmp_path):
    save_random_model(tmp_path, "qwen3_moe")
    for model, columns in ((tmp_path, ["Transformers", "n=1", "n=4"]), (folder, ["n=1", "n=3"])):
        lines = decode_section(str(model), [1, 2], [5]).markdown.splitlines()
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
        assert header[2:-1] == [f"{name}, tokens/s" for name in columns]
        assert [row[:2] for row in rows] == [["5", "1"], ["5", "2"]]
        assert all(float(row[-1][:-1]) == pytest.approx(100 * float(row[-2]) / float(row[-3]), abs=2) for row in rows)
