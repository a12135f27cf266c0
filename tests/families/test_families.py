"""One suite for every family. tests/parallel/test_layouts.py runs each on several ranks."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from hdtrain.config.model import HDConfig
from hdtrain.data.sample import pack
from hdtrain.distributed.settings import Execution
from hdtrain.families import families
from hdtrain.families.context import extended
from hdtrain.hf.config import model_config
from hdtrain.hf.export import export_config
from hdtrain.hf.modeling.configuration import CACHE_NAME
from hdtrain.inference.score import score
from hdtrain.method.plan import make_plan
from hdtrain.model.batch import Batch
from hdtrain.model.initial_weights import Replicated
from hdtrain.partition.parameters import backbone_parameters, vocabulary_parameters
from hdtrain.spec.recompute import Recomputation
from hdtrain.spec.tensors import is_trained
from hdtrain.step.pipeline import build_chunks
from hdtrain.stored import open_model
from tests.families.cases import CASES, hf_config, model_and_method
from tests.support.commands import hdtrain, saved_tensors
from tests.support.hf import greedy_without_cache, load_export, logprobs, save_random_model, save_stream_model
from tests.support.models import assert_same_tensors, gradients_of, random_weights

pytestmark = pytest.mark.parametrize("family", CASES, scope="module")

DOCUMENTS = [np.random.RandomState(size).randint(261, size=size) for size in (150, 1, 2, 41)]
BOTH_CACHES = pytest.mark.parametrize("kv", ["separate", "shared"])


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    """A random model of Transformers, and the folder that it saved."""
    folder = tmp_path_factory.mktemp(family)
    return save_random_model(folder, family), folder


def build(model, hd, streams, weights, **execution):
    return build_chunks(make_plan(model, hd, streams), Execution(**execution), 1, weights)[0]


def weights_for(model):
    """A tied table of unit variance would give log-probabilities near −30, where float32 is not good to 1e-4."""
    weights = random_weights(model, 3, 0)
    weights["embedding.0"] /= model.hidden**0.5 if model.tied_head else 1
    return weights


def packed_pass(built, documents=DOCUMENTS):
    """Each document's log-probabilities, and the gradients of their sum, without the balance loss."""
    lengths = list(map(len, documents))
    loss, found = built.eval()(Batch([pack(documents, sum(lengths))]))
    loss.backward()
    return [part[:-1] for part in found.split(lengths)], gradients_of(built)


def saved_gradients(model, folder):
    """Those of a Transformers model, under our names."""
    gradients = copy.deepcopy(model)
    for target, source in zip(gradients.parameters(), model.parameters(), strict=True):
        target.data = torch.zeros_like(source) if source.grad is None else source.grad
    gradients.save_pretrained(folder)
    return {key: value for key, value in saved_tensors(folder).items() if is_trained(key)}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, check_dtype=False)


def targets_of(logits, ids):
    return logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def test_one_stream_has_the_log_probabilities_and_gradients_of_transformers(family, base, one_rank, tmp_path):
    theirs, stored = copy.deepcopy(base[0]), open_model(str(base[1]))
    expected = [targets_of(theirs(ids[None], use_cache=False).logits, ids) for ids in map(torch.tensor, DOCUMENTS)]
    (-torch.cat(expected).sum()).backward()
    actual, gradients = packed_pass(build(stored.model, stored.hd, 1, stored.weights))
    assert_close(actual, expected)
    assert_same_tensors(gradients, saved_gradients(theirs, tmp_path), 1e-4)


def see_only_stream_0(attention, n, of_own_token):
    def masked(module, arguments, keywords):
        row = torch.arange(keywords["attention_mask"].shape[-1])
        unseen = ((row // n != row[:, None] // n) | of_own_token) & (row % n > 0)
        return arguments, keywords | {"attention_mask": keywords["attention_mask"].masked_fill(unseen, -torch.inf)}

    attention.register_forward_pre_hook(masked, with_kwargs=True)


def test_sharing_in_intra_layers_is_transformers_with_a_mask_of_stream_0(family, base, one_rank, tmp_path):
    assert_is_transformers_over_all_rows(family, "shared_intra", base, tmp_path)


@BOTH_CACHES
def test_crossing_streams_are_transformers_run_over_all_rows(family, kv, base, one_rank, tmp_path):
    assert_is_transformers_over_all_rows(family, kv, base, tmp_path)


def assert_is_transformers_over_all_rows(family, kv, base, tmp_path):
    """With windows n times as wide. Only a recurrent layer is made to see each stream apart."""
    is_intra = kv == "shared_intra"
    n, stored, ids = 3, open_model(str(base[1])), torch.tensor(DOCUMENTS[3])
    wider = {"sliding_window": n * stored.model.window} if stored.model.window else {}
    theirs = transformers.AutoModelForCausalLM.from_config(
        hf_config(family, **wider), attn_implementation="eager"
    ).eval()
    theirs.load_state_dict(base[0].state_dict())
    for layer in theirs.model.layers:
        if (mixer := getattr(layer, "linear_attn", getattr(layer, "mamba", None))) is not None:

            def stream_by_stream(hidden_states, forward=mixer.forward, **unused):
                apart = forward(hidden_states[0].unflatten(0, (-1, n)).transpose(0, 1))
                return apart.transpose(0, 1).reshape(hidden_states.shape)

            mixer.forward = stream_by_stream
        elif kv != "separate":
            see_only_stream_0(layer.self_attn, n, of_own_token=is_intra)
    # Stream k looks a token up k rows further on, so that the tables differ.
    rows = (ids[:, None] + torch.arange(n)).flatten() % 261
    positions = torch.arange(len(rows))[None] // (n if is_intra else 1)
    logits = theirs(rows[None], torch.ones_like(positions), position_ids=positions, use_cache=False).logits
    expected = targets_of(logits[:, n - 1 :: n], ids)
    (-expected.sum()).backward()

    weights = saved_tensors(base[1])
    weights |= {f"embedding.{stream}": weights["embedding.0"].roll(-stream, 0) for stream in range(n)}
    hd = HDConfig(layout="intra" if is_intra else "every:1", positions="physical", kv=kv)
    (actual,), gradients = packed_pass(build(stored.model, hd, n, weights), [ids.numpy()])
    gradients["embedding.0"] += sum(gradients.pop(f"embedding.{stream}").roll(stream, 0) for stream in range(1, n))
    assert_close(actual, expected)
    assert_same_tensors(gradients, saved_gradients(theirs, tmp_path), 1e-4)


def test_right_after_expansion_an_intra_model_equals_its_base(family, base, one_rank):
    stored = open_model(str(base[1]))
    grown = build(stored.model, HDConfig(layout="intra", skip=False), 4, Replicated(stored.weights, 1))
    assert_close(torch.tensor(next(score(grown.eval(), [DOCUMENTS[0].tolist()]))), logprobs(base[0], DOCUMENTS[0]))


def assert_packed_equals_alone(family, fuse):
    model, hd = model_and_method(family)
    weights = weights_for(model)
    together, gradients = packed_pass(build(model, hd, 3, weights, recompute=Recomputation.of_setting(True), fuse=fuse))
    plain = build(model, replace(hd, skip=False), 3, weights)
    alone = [packed_pass(plain, [document]) for document in DOCUMENTS]
    assert_close(together, [found[0] for found, _ in alone])
    assert_same_tensors(gradients, alone[-1][1], 1e-4)  # the passes have added up


def test_packed_documents_with_the_skip_equal_lone_ones_without(family, one_rank):
    assert_packed_equals_alone(family, fuse=False)


@BOTH_CACHES
@torch.no_grad()
def test_the_export_equals_the_trainer_with_and_without_its_cache(family, kv, one_rank, tmp_path):
    model, hd = model_and_method(family)
    hd = replace(hd, kv=kv)
    weights, documents = weights_for(model), [DOCUMENTS[0][:80].tolist(), DOCUMENTS[3].tolist()]
    expected = list(map(torch.tensor, score(build(model, hd, 3, weights).eval(), documents)))
    out = save_stream_model(tmp_path / "out", model, hd, 3, weights)
    torch.testing.assert_close(dict(saved_tensors(out)), dict(weights), atol=0, rtol=0)
    exported = load_export(out)
    assert_close([logprobs(exported, ids) for ids in documents], expected)

    packed, positions = torch.tensor(documents[0] + documents[1]), torch.cat([torch.arange(80), torch.arange(41)])
    found = targets_of(exported(packed[None], position_ids=positions[None], use_cache=False).logits, packed)
    assert_close([found[:79], found[80:]], expected)

    ids, mask = torch.tensor([documents[0], [7] * 39 + documents[1]]), torch.arange(80) >= torch.tensor([[0], [39]])
    cache, logits = None, []
    for start, stop in pairwise((0, 66, 67, 68, 75, 76, 80)):
        output = exported(ids[:, start:stop], mask[:, :stop].long(), **{CACHE_NAME: cache})
        cache = output[CACHE_NAME]
        logits.append(output.logits)
    first, second = torch.cat(logits, 1)
    assert_close([targets_of(first[None], ids[0]), targets_of(second[None, 39:], ids[1, 39:])], expected)

    prompt = torch.tensor([documents[1][:9]])
    assert exported.generate(prompt, max_new_tokens=5)[0, 9:].tolist() == greedy_without_cache(exported, prompt[0], 5)
    beams = {"max_new_tokens": 4, "num_beams": 3}
    assert torch.equal(exported.generate(prompt, **beams), exported.generate(prompt, use_cache=False, **beams))


def test_one_stream_exports_as_its_own_family(family, base, tmp_path):
    hdtrain("export", base[1], tmp_path / "out")
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    own_class = transformers.Gemma4ForCausalLM if family == "gemma4_unified_text" else type(base[0])
    assert type(exported) is own_class and not any(report.values()) and not list(tmp_path.glob("out/*.py"))
    torch.testing.assert_close(logprobs(exported, DOCUMENTS[0]), logprobs(base[0], DOCUMENTS[0]), atol=1e-6, rtol=0)


def test_the_planner_counts_the_parameters_of_the_published_model(family):
    config = transformers.AutoConfig.for_model(families()[family].transformers_type, **CASES[family].published)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    plan = make_plan(model_config(config.to_dict(), family), HDConfig(), 1)
    assert backbone_parameters(plan) + vocabulary_parameters(plan) == theirs
    assert theirs == pytest.approx(CASES[family].billions * 1e9, rel=0.01)
    assert CASES.keys() == families().keys()


def test_a_longer_context_is_what_transformers_makes_of_the_config_that_we_write(family, base, one_rank):
    stored = open_model(str(base[1]))
    longer = extended(stored.model, 512, 2048)
    config = export_config(longer, HDConfig(layout="count:0"), 1)
    if family == "phi3":  # its config has no YaRN, so it needs the modeling file
        assert "auto_map" in config
        return
    config = transformers.AutoConfig.for_model(**config | {"pad_token_id": None})
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.load_state_dict(base[0].state_dict())
    found = next(score(build(longer, stored.hd, 1, stored.weights).eval(), [DOCUMENTS[0].tolist()]))
    assert_close(torch.tensor(found), logprobs(theirs, DOCUMENTS[0]))
