"""PEFT and bitsandbytes on exports."""

import copy
from itertools import product

import peft
import pytest
import torch
import transformers

from hdtrain.stored import open_model
from tests.post_training.support import FAMILY_OF, IDS, MAIN, base_config, make_trainer, train_and_check
from tests.support.commands import hdtrain, refusal, scores, write_jsonl
from tests.support.hf import greedy_without_cache, logprobs, randomize, save_random_model

QUANTISED = {
    8: transformers.BitsAndBytesConfig(load_in_8bit=True),
    4: transformers.BitsAndBytesConfig(load_in_4bit=True),
}
TOKENS = torch.tensor([IDS])


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def adapted(model, **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings))


@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize("kind", FAMILY_OF)
def test_every_adapter_has_a_gradient_and_merging_changes_no_logit(kind, targets, export_of, tmp_path):
    plain = load(export_of(kind))(TOKENS).logits
    model = adapted(load(export_of(kind)), target_modules=targets)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    logits, expected = model.eval()(TOKENS).logits, logprobs(model, IDS)
    assert (logits - plain).abs().max() > 0.01
    generated = model.generate(TOKENS, max_new_tokens=5, min_new_tokens=5)[0, len(IDS) :]
    assert generated.tolist() == greedy_without_cache(model, IDS, 5)

    model.save_pretrained(tmp_path / "adapter")
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(TOKENS).logits, logits, atol=1e-4, rtol=0)
    merged.save_pretrained(tmp_path / "merged")
    documents = write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": IDS}])
    for saved in ("adapter", "merged"):
        torch.testing.assert_close(torch.tensor(scores(tmp_path / saved, documents)[0]), expected, atol=1e-4, rtol=0)


def test_experts_and_routers_can_be_adapted_by_name(export_of):
    model = adapted(load(export_of("moe")), target_modules=[], target_parameters=["experts.down_proj", "gate.weight"])
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    logits = model.eval()(TOKENS).logits
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["dense", "plain"])
def test_an_adapter_may_have_its_own_scale_and_whole_modules(family, export_of, tmp_path):
    randomize(transformers.AutoModelForCausalLM.from_config(base_config("moe"))).save_pretrained(tmp_path / "plain")
    base = tmp_path / "plain" if family == "plain" else export_of(family)
    model = adapted(
        load(base), target_modules=["o_proj"], use_rslora=True, lora_alpha=3, modules_to_save=["input_layernorm"]
    )
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad and weight.dim() == 1):
            weight += 0.3
    model.eval().save_pretrained(tmp_path / "adapter")
    (found,) = scores(tmp_path / "adapter", write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": IDS}]))
    torch.testing.assert_close(torch.tensor(found), logprobs(model, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_an_adapter_that_means_more_is_refused(settings, named, export_of, tmp_path):
    adapted(load(export_of("moe")), **settings).save_pretrained(tmp_path / "adapter")
    message = refusal("score", tmp_path / "adapter", write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": IDS}]))
    assert named in message and "merge_and_unload" in message


OTHER_TABLE, TIE = "scale_seq_embed_tokens_list.2", {"ensure_weight_tying": True}
# The settings, and whether a tied head stays so.
AT_THE_ENDS = {
    "neither": ({}, True),
    "table": ({"modules_to_save": ["embed_tokens"]}, False),
    "head": ({"modules_to_save": ["lm_head"]}, False),
    "both": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "table, tied": ({"modules_to_save": ["embed_tokens"], **TIE}, True),
    "head, tied": ({"modules_to_save": ["lm_head"], **TIE}, True),
    "adapted table": ({"target_modules": ["embed_tokens"]}, False),
    "adapted head": ({"target_modules": ["lm_head"]}, False),
    "both adapted": ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    "adapted, tied": ({"target_modules": ["embed_tokens", "lm_head"], **TIE}, True),
    "adapted table, whole head": ({"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}, False),
    "tokens": ({"trainable_token_indices": IDS[2::-1]}, True),
    "tokens of the head": ({"trainable_token_indices": {"lm_head": IDS[:3]}}, False),
    "the same tokens": ({"trainable_token_indices": {"embed_tokens": IDS[:3], "lm_head": IDS[:3]}}, True),
    "other tokens": ({"trainable_token_indices": {"embed_tokens": IDS[:3], "lm_head": IDS[3:5]}}, False),
    "tokens, whole head": (
        {"trainable_token_indices": {"embed_tokens": IDS[:3]}, "modules_to_save": ["lm_head"]},
        False,
    ),
    "another table": ({"modules_to_save": [OTHER_TABLE]}, True),
    "tokens of two tables": ({"trainable_token_indices": {"embed_tokens": IDS[:3], OTHER_TABLE: IDS[3:5]}}, True),
}


def cases_at_the_ends():
    for case, kind, new_tokens in product(AT_THE_ENDS, ("dense", "moe"), (0, 3)):
        if (case, kind) != ("tokens, whole head", "dense"):  # PEFT cannot run it on any tied model
            is_quick = (kind, new_tokens) == ("dense", 0) or "whole head" in case
            yield pytest.param(case, kind, new_tokens, marks=() if is_quick else pytest.mark.long)


@pytest.mark.parametrize(("case", "kind", "new_tokens"), list(cases_at_the_ends()))
def test_an_adapter_of_the_tables_or_the_head_scores_as_in_peft(case, kind, new_tokens, export_of, tmp_path):
    """The dense model ties its head."""

    def base():
        model = load(export_of(kind))
        model.resize_token_embeddings(model.config.vocab_size + new_tokens, mean_resizing=False)
        return model

    settings, stays_tied = copy.deepcopy(AT_THE_ENDS[case])
    model = adapted(base(), **{"target_modules": ["q_proj"]} | settings)
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.normal_(std=0.1)
    model.eval().save_pretrained(tmp_path)
    ids = [*IDS, model.config.vocab_size - 1, *IDS[:3]]
    expected = logprobs(model, ids)
    if new_tokens and kind == "moe" and case in ("adapted table", "adapted head"):  # PEFT does not save the other
        assert "but it lacks" in refusal("export", tmp_path, tmp_path / "export")
        return
    again = peft.PeftModel.from_pretrained(base(), tmp_path)
    torch.testing.assert_close(logprobs(again, ids), expected, atol=1e-4, rtol=0)
    (found,) = scores(tmp_path, write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": ids}]))
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-4, rtol=0)
    assert open_model(str(tmp_path)).model.tied_head == (stays_tied and kind == "dense")


def test_an_adapter_that_unties_and_resizes_a_plain_base_is_exported_and_trained_on(tmp_path):
    """Gemma's table scales what it looks up."""
    save_random_model(tmp_path / "base", "gemma3_text", tie_word_embeddings=True)
    base = load(tmp_path / "base")
    size = base.resize_token_embeddings(base.config.vocab_size + 2).num_embeddings
    model, ids = adapted(base, target_modules=["embed_tokens", "q_proj"]).eval(), [5, size - 1, 7, 9, size - 2] * 4
    model.save_pretrained(tmp_path / "adapter")
    hdtrain("export", tmp_path / "adapter", tmp_path / "export")
    torch.testing.assert_close(logprobs(load(tmp_path / "export"), ids), logprobs(model, ids), atol=1e-4, rtol=0)
    run = f"init.checkpoint={tmp_path}/adapter", f"run.dir={tmp_path}/run", "train.steps=0", "train.peak_tflops=1"
    hdtrain("train", "+stage=hd1", *run)
    (found,) = scores(tmp_path / "run/hd1", write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": ids}]))
    torch.testing.assert_close(torch.tensor(found), logprobs(model, ids), atol=1e-4, rtol=0)


def converted(model):
    """How many weights are quantised in each layer. Families join their projections differently."""
    return [
        sum(each.in_features * each.out_features for each in layer.modules() if "bitsandbytes" in type(each).__module__)
        for layer in model.model.layers
    ]


@pytest.mark.parametrize("bits", QUANTISED)
@pytest.mark.parametrize("kind", FAMILY_OF)
def test_bitsandbytes_converts_what_it_converts_in_the_base(kind, bits, export_of, tmp_path):
    transformers.AutoModelForCausalLM.from_config(base_config(kind)).save_pretrained(tmp_path / "base")
    model, base = (load(each, quantization_config=QUANTISED[bits]) for each in (export_of(kind), tmp_path / "base"))
    assert converted(model) == converted(base) and all(converted(model))
    model.train()  # else bitsandbytes repacks 4-bit weights on some CPUs, which takes widths of 32 alone
    error = (logprobs(model, IDS) - logprobs(load(export_of(kind)), IDS)).abs().mean()
    assert 0 < error < {8: 0.02, 4: 0.15}[bits]
    assert model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3).shape == (1, len(IDS) + 3)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logprobs(load(tmp_path / "saved").train(), IDS), logprobs(model, IDS))
    assert "dequantize()" in refusal("export", tmp_path / "saved", tmp_path / "again")


@pytest.mark.parametrize("kind", MAIN)
def test_qlora_trains(kind, export_of, tmp_path):
    model = peft.prepare_model_for_kbit_training(load(export_of(kind), quantization_config=QUANTISED[4]))
    trainer = make_trainer("SFT", None, tmp_path / "run", lora=True, model=model)
    train_and_check(trainer)
    trainer.save_model(tmp_path / "adapter")
    documents = write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": IDS}])
    assert scores(tmp_path / "adapter", documents) != scores(export_of(kind), documents)
