"""What tools expect of any model of Transformers."""

import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations.neftune import activate_neftune
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.post_training.support import FAMILY_OF, IDS, MAIN
from tests.support.commands import ROOT, scores, write_jsonl
from tests.support.hf import logprobs

TOKENS = torch.tensor([IDS, IDS[::-1]])
MASK = (torch.arange(len(IDS)) < torch.tensor([[len(IDS)], [20]])).long()


def load(folder, auto=transformers.AutoModelForCausalLM, **options):
    model, found = auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True, **options)
    assert set(found["missing_keys"]) <= {"score.weight"} and set(found["unexpected_keys"]) <= {"lm_head.weight"}
    return model


@pytest.mark.parametrize("kind", FAMILY_OF)
def test_each_auto_class_loads_every_weight_and_saves_them_as_they_were(kind, export_of, tmp_path):
    causal, bare = load(export_of(kind)), load(export_of(kind), transformers.AutoModel)
    hidden = bare(TOKENS, MASK).last_hidden_state
    torch.testing.assert_close(causal.lm_head(hidden), causal(TOKENS, MASK).logits, atol=0, rtol=0)
    assert torch.equal(bare(TOKENS, MASK, return_dict=False)[0], hidden)

    classifier = load(export_of(kind), transformers.AutoModelForSequenceClassification, num_labels=3, pad_token_id=0)
    labels = torch.tensor([2, 0])
    output = classifier(TOKENS * MASK, MASK, labels=labels)
    torch.testing.assert_close(output.logits, classifier.score(hidden[[0, 1], [-1, 19]]))
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))

    causal.save_pretrained(tmp_path)
    saved, exported = (load_file(folder / "model.safetensors") for folder in (tmp_path, export_of(kind)))
    torch.testing.assert_close(saved, exported, atol=0, rtol=0)


def test_an_earlier_export_with_experts_still_loads_beside_a_new_one(export_of):
    load(export_of("moe"))
    for old in ("cc1f096/export-mixtral", "53c2618/export"):
        assert load(ROOT / "tests/release" / old).config.num_experts


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [*MAIN, "latent"])
def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(kind, reentrant, export_of):
    def step(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.nbytes), x)[1], lambda x: x):
            loss = model(TOKENS, MASK, labels=TOKENS, use_cache=True, output_router_logits=True).loss
        loss.backward()
        return sum(kept), {name: weight.grad for name, weight in model.named_parameters()}

    plain, model = load(export_of(kind)).train(), load(export_of(kind)).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    (before, expected), (after, actual) = step(plain), step(model)
    assert after < before / 4
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("kind", MAIN)
def test_new_tokens_reach_every_table_and_hdtrain(kind, export_of, tmp_path):
    model = load(export_of(kind))
    before, vocab = model(TOKENS).logits, model.config.vocab_size
    size = model.resize_token_embeddings(vocab + 3, pad_to_multiple_of=16).num_embeddings
    torch.testing.assert_close(model(TOKENS).logits[..., :vocab], before)
    model.save_pretrained(tmp_path / "saved")
    ids = [*IDS, size - 1, vocab, 5]
    (found,) = scores(tmp_path / "saved", write_jsonl(tmp_path / "documents.jsonl", [{"input_ids": ids}]))
    torch.testing.assert_close(torch.tensor(found), logprobs(model, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", FAMILY_OF)
def test_layers_may_wait_on_disk(kind, export_of, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.scale_seq_embed_tokens_list": "disk", "model.norm": "cpu"}
    places |= {"lm_head": "cpu"} | {f"model.layers.{layer}": ("cpu", "disk")[layer > 0] for layer in range(4)}
    model, whole = (
        load(export_of(kind), device_map=places, offload_folder=tmp_path),
        load(export_of(kind), device_map="auto"),
    )
    assert next(model.model.layers[1].parameters()).is_meta
    torch.testing.assert_close(model(TOKENS).logits, whole(TOKENS).logits)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (model, whole)))


@pytest.mark.parametrize("kind", MAIN)
def test_pipelines(kind, export_of):
    def pipeline(task):
        return transformers.pipeline(task, model=str(export_of(kind)), trust_remote_code=True)

    generator = pipeline("text-generation")
    expected = generator.tokenizer.decode(generator.model.generate(TOKENS[:1], max_new_tokens=4)[0])
    assert generator(bytes(IDS).decode(), max_new_tokens=4, do_sample=False)[0]["generated_text"] == expected
    assert torch.tensor(pipeline("feature-extraction")("a list")).shape == (1, 6, 64)
    assert 0.5 <= pipeline("text-classification")("a list")[0]["score"] <= 1


@pytest.mark.parametrize("kind", ["moe", "hybrid"])
def test_the_balance_loss_is_transformers_own_over_every_row(kind, export_of):
    model = load(export_of(kind))
    config, plain = model.config, model(TOKENS, MASK, labels=TOKENS)
    output = model(TOKENS, MASK, labels=TOKENS, output_router_logits=True)
    streams = sum(count for layer, count in enumerate(config.hd_query_streams) if config.has_experts(layer))
    assert plain.aux_loss is None and len(output.router_logits) == streams
    expected = load_balancing_loss_func(output.router_logits, config.num_experts, config.num_experts_per_tok, MASK)
    torch.testing.assert_close(output.aux_loss, expected)
    assert config.router_aux_loss_coef > 0
    torch.testing.assert_close(output.loss, plain.loss + config.router_aux_loss_coef * expected)
    output.aux_loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if name.endswith("mlp.gate.weight"))


@pytest.mark.parametrize(("smoothing", "lora"), [(0.0, False), (0.1, False), (0.1, True)])
def test_the_trainer_teaches_the_next_token_over_accumulated_batches(smoothing, lora, export_of, tmp_path):
    model, documents = load(export_of("dense")), [TOKENS[0], TOKENS[1, :9]]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in documents])
    targets = torch.cat([ids[1:] for ids in documents])
    expected = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "label_smoothing_factor": smoothing}
    trainer = transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else model,
        transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", **settings),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in documents],
    )
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)


def test_neftune_reaches_every_stream_after_the_scale(export_of):
    model, entering = load(export_of("dense")), []
    model.model.embedding_scales[torch.float32] = 8.0
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: entering.append(inputs[0]))
    activate_neftune(model, 5.0)
    torch.manual_seed(0)
    for is_training in (False, True, True):
        model.train(is_training)(TOKENS)
    for noisy in entering[1:]:
        largest = (noisy - entering[0]).abs().amax((0, 1, 3))
        assert largest.tolist() == pytest.approx([5 / math.sqrt(len(IDS) * 64)] * 4, rel=0.01)


def test_a_model_can_be_made_from_its_config(export_of):
    config = transformers.AutoConfig.from_pretrained(export_of("hybrid"), trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    assert model(TOKENS, labels=TOKENS).loss.item() == pytest.approx(math.log(config.vocab_size), rel=0.05)
    assert model.model.layers[0].mlp.experts.down_proj.std().item() == pytest.approx(config.initializer_range, rel=0.1)


def test_what_has_no_meaning_is_refused_by_name(export_of):
    model = load(export_of("dense"))
    with pytest.raises(ValueError, match="no inputs_embeds: a token has an embedding for each stream"):
        model(inputs_embeds=torch.zeros(1, 3, 64))
    with pytest.raises(ValueError, match="no output_attentions"):
        model(TOKENS, output_attentions=True)
    cache = model(TOKENS, use_cache=True)[1]
    model.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="write to the cache twice"):
        model(TOKENS, past_key_values=cache)
