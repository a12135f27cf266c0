"""Every layout trains the model that one process trains.

Under context parallelism this covers four faults that other trainers have had: a loss scaled by cp (the gradients are
raw), RoPE positions of packed documents (every batch has several), padding that drops keys, and targets that are
shifted after the slicing (the `awkward` cases, with one document over all ranks and a length that needs padding).

The ranks overlap their messages as on a GPU, under `poison.py`, and their calls are replayed by NCCL's rules.
"""

import json
import pickle
from collections import defaultdict
from functools import cache

import pytest
import torch

from hdtrain.config.compose import compose
from tests.families.cases import CASES as FAMILIES
from tests.families.cases import NEW_PARTS, model_and_method
from tests.support import reference
from tests.support.layouts import MODEL, STILL, run_steps, samples_of
from tests.support.models import Weights, assert_same_tensors
from tests.support.muon import assert_updated_as_torch_would
from tests.support.processes import run_module
from tests.support.replay import assert_runs_on_nccl
from tests.support.selection import selected_parameters

AWKWARD = ("optim.clip=0", "data.seq_len=23", "train.micro_batch=1", "model.heads=3", "model.kv_heads=1")
SIGMOID = (
    *("optim.clip=0", "model.moe.router=sigmoid", "model.moe.expert_bias=true", "model.moe.renormalize=false"),
    *("model.moe.balance_loss=0", "model.moe.shared_hidden=8", "model.tied_head=true", "model.output_gate=true"),
    *("model.qkv_bias=true", "model.output_bias=true", "model.rope.dims=4"),
)
LORA = ("lora.rank=3", "lora.alpha=6")
# Clipping is off, so that the gradients are raw.
MODELS = {
    "softmax": ("optim.clip=0",),
    "sigmoid": SIGMOID,
    "clipped": ("optim.clip=0.1", "model.tied_head=true", "parallel.overlap=off"),
    "uneven": ("optim.clip=0", "train.micro_batch=1"),  # each sequence has another length, and all are scored too
    "bf16": ("optim.clip=0", "train.precision=bf16", "model.moe.top_k=4"),  # all experts: rounding cannot reroute
    "all-shared": ("optim.clip=0", "hd.supervise=all", "hd.kv=shared"),
    "sum": ("optim.clip=0", "hd.supervise=sum"),
    "shared": ("optim.clip=0", "hd.kv=shared"),
    "shared_intra": ("optim.clip=0", "hd.kv=shared_intra"),
    "bf16-shared_intra": ("optim.clip=0", "train.precision=bf16", "model.moe.top_k=4", "hd.kv=shared_intra"),
    "balance": ("optim.clip=0",),
    "batch": ("optim.clip=0", "model.moe.balance_over=batch"),
    "recipe": (
        *("optim.clip=0.1", "model.tied_head=true", "optim.z_loss=0.01", "optim.frozen=[attention,experts]"),
        *("optim.table_lr_factor=3", "optim.table_weight_decay=1"),
    ),
    "idle": ("optim.clip=0", "model.moe.router=sigmoid", "model.moe.expert_bias=true"),  # see `run_steps`
    # For context parallelism: one sequence at a time, of a length that no cp divides, and three heads.
    "awkward": AWKWARD,
    "awkward-shared": (*AWKWARD, "hd.kv=shared", "hd.positions=physical"),
    "awkward-batch": (*AWKWARD, "model.moe.balance_over=batch", "model.moe.router=sigmoid"),
    "distill": (*SIGMOID, "train.objective=distill", "distill.temperature=2", "distill.next_token=0.25"),
    "dpo": (*SIGMOID, "model.moe.balance_loss=0.1", "train.objective=dpo", "data.pairs=true", "train.micro_batch=1"),
    "muon": (*SIGMOID, "optim.name=muon"),
    "lora": (*SIGMOID, *LORA, "optim.clip=0.1", "optim.offload=true"),
    "adapters-alone": ("optim.clip=0", *LORA, "lora.targets=[q,v,up]", "optim.frozen=[embeddings]"),
    "tables-alone": ("optim.clip=0", "model.tied_head=true", "optim.frozen=[backbone,head]"),
}
MODELS |= dict.fromkeys(FAMILIES, ("optim.clip=0",))
MODELS |= {f"{family}-lora": ("optim.clip=0", *LORA) for family in FAMILIES}
WITH_EXPERTS = [family for family in FAMILIES if model_and_method(family)[0].moe.experts]
DENSE = [family for family in FAMILIES if family not in WITH_EXPERTS]
BOTH = ("softmax", "sigmoid")
RECURRENT = ("qwen3_next", "granitemoehybrid")
# name: ranks, overrides, models
LAYOUTS = {
    "tp2": (2, ["parallel.tp=2"], (*BOTH, "balance")),
    "tp2-experts-whole": (2, ["parallel.tp=2", "parallel.etp=1"], ("softmax",)),
    "tp2-no-skip": (2, ["parallel.tp=2", "hd.skip=false"], BOTH),
    "pp2": (2, ["parallel.pp=2"], (*BOTH, "clipped", "recipe")),
    "pp2-recompute": (2, ["parallel.pp=2", "train.recompute=true", "parallel.split=[1,6]"], BOTH),
    "pp2-interleaved": (2, ["parallel.pp=2", "parallel.vpp=2"], BOTH),
    "ep2": (2, ["parallel.ep=2"], (*BOTH, "balance", "idle")),
    "ep2-chunks": (2, ["parallel.ep=2"], (*BOTH, "idle", "bf16", "recipe", "lora", "gpt_oss")),
    "dp2": (2, [], (*BOTH, "clipped", "bf16", "recipe")),
    "tp2-ep2": (2, ["parallel.tp=2", "parallel.ep=2"], (*BOTH, "clipped", "balance", "recipe")),
    "families-tp2": (2, ["parallel.tp=2"], (*DENSE, "gpt_oss")),
    "families-tp2-ep2": (2, ["parallel.tp=2", "parallel.ep=2"], WITH_EXPERTS),
    "families-pp2": (2, ["parallel.pp=2", "parallel.split=[1,3]"], ("deepseek_v3", "gemma4_text", "qwen3_next")),
    "cp2": (2, ["parallel.cp=2"], (*BOTH, "balance", "bf16", "awkward", "awkward-shared", "gpt_oss", *RECURRENT)),
    "cp2-ep2-recompute": (2, ["parallel.cp=2", "parallel.ep=2", "train.recompute=true"], ("softmax", "deepseek_v3")),
    "cp4": (4, ["parallel.cp=4"], ("softmax", "awkward", "awkward-shared", "sum", "recipe", *FAMILIES)),
    "cp2-dp2": (4, ["parallel.cp=2"], ("softmax", "clipped")),
    "tp2-cp2-ep4": (4, ["parallel.tp=2", "parallel.cp=2", "parallel.ep=4"], (*BOTH, "balance", "all-shared")),
    "families-tp2-cp2": (4, ["parallel.tp=2", "parallel.cp=2", "train.recompute=true"], NEW_PARTS),
    "cp2-pp2-interleaved": (4, ["parallel.cp=2", "parallel.pp=2", "parallel.vpp=2"], ("sigmoid", "awkward")),
    "families-tp4": (4, ["parallel.tp=4"], NEW_PARTS),
    "families-tp2-pp2": (4, ["parallel.tp=2", "parallel.pp=2", "train.recompute=true"], DENSE),
    "families-tp2-pp2-ep2": (
        4,
        ["parallel.tp=2", "parallel.pp=2", "parallel.ep=2", "train.recompute=true"],
        WITH_EXPERTS,
    ),
    "pp4": (4, ["parallel.pp=4", "parallel.split=even"], (*BOTH, "recipe")),
    "tp4": (4, ["parallel.tp=4"], BOTH),
    "pp2-dp2-interleaved": (4, ["parallel.pp=2", "parallel.vpp=3"], ("sigmoid",)),
    "tp2-ep2-experts-split": (4, ["parallel.tp=2", "parallel.ep=2", "parallel.etp=2"], ("softmax",)),
    "tp2-pp2-ep2": (
        4,
        ["parallel.tp=2", "parallel.pp=2", "parallel.ep=2"],
        (*BOTH, "bf16", "all-shared", "sum", "shared"),
    ),
    "tp4-recompute": (4, ["parallel.tp=4", "parallel.ep=4", "train.recompute=true"], (*BOTH, "idle")),
    "ep4-two-nodes": (4, ["parallel.ep=4", "train.recompute=true"], (*BOTH, "idle")),
    "ep4-experts-split-two-nodes": (8, ["parallel.tp=2", "parallel.ep=4", "parallel.etp=2"], ("sigmoid",)),
    "tp2-pp2-ep2-dp2": (8, ["parallel.tp=2", "parallel.pp=2", "parallel.ep=2"], (*BOTH, "clipped")),
    "everything": (
        8,
        ["parallel.tp=2", "parallel.pp=2", "parallel.ep=2", "parallel.vpp=2", "train.recompute=true"],
        (*BOTH, "recipe"),
    ),
}
# The node of each rank. In these layouts, rows also travel in chunks.
NODES = {"ep2-chunks": "aa", "ep4-two-nodes": "aabb", "ep4-experts-split-two-nodes": "aaaabbbb"}
UNFUSED = [(layout, model) for layout, (_, _, models) in LAYOUTS.items() for model in models]
EXTENDED = ("dp2", "tp2", "pp2-interleaved", "ep2", "cp2", "tp2-cp2-ep4", "tp4", "tp2-pp2-ep2", "everything")
UNFUSED += [(layout, model) for layout in EXTENDED for model in ("distill", "dpo")]
SAVING = (*EXTENDED, "pp2-recompute", "tp2-experts-whole", "tp2-ep2-experts-split", "pp4")
UNFUSED += [(layout, model) for layout in SAVING for model in ("lora", "adapters-alone", "tables-alone")]
UNFUSED += [(layout, model) for layout in (*EXTENDED, "pp2-recompute") for model in ("shared_intra", "batch")]
UNEVEN = ("pp2", "pp2-interleaved", "pp4", "cp2-pp2-interleaved", "everything")
UNFUSED += [(layout, "uneven") for layout in UNEVEN]
UNFUSED += [("tp2", "bf16-shared_intra"), ("cp2", "awkward-batch")]
UNFUSED += [("families-tp2", f"{family}-lora") for family in NEW_PARTS]
UNFUSED += [("families-tp2-cp2", f"{family}-lora") for family in FAMILIES]
# Each rank compiles, and eight add only data parallelism.
FUSED = [
    (layout, model) for layout, model in UNFUSED if LAYOUTS[layout][0] < 8 and model in (*BOTH, "all-shared", "idle")
]
FUSED += [("tp2", "distill"), ("tp2", "dpo"), ("tp2", "lora"), ("tp2", "shared_intra")]
FUSED += [("cp2", "awkward"), ("cp2", "awkward-shared"), ("cp2", "qwen3_next")]
FUSED += [("families-tp2" + "-ep2" * (family in WITH_EXPERTS), family) for family in NEW_PARTS]

# CI runs a model only where its own code meets a split, and once among several splits. The rest is `exhaustive`.
IN_CI = {
    "softmax": (
        *("tp2", "pp2", "ep2", "dp2", "cp2", "tp2-experts-whole", "tp2-no-skip", "pp2-recompute", "pp2-interleaved"),
        *("cp2-ep2-recompute", "cp4", "cp2-dp2", "tp2-ep2-experts-split"),
    ),
    "sigmoid": (
        *("tp2", "pp2", "ep2", "dp2", "cp2", "tp2-ep2", "pp2-interleaved", "tp4", "pp4", "tp2-cp2-ep4", "tp2-pp2-ep2"),
        *("cp2-pp2-interleaved", "pp2-dp2-interleaved", "tp2-pp2-ep2-dp2", "everything"),
        *("ep2-chunks", "ep4-two-nodes", "ep4-experts-split-two-nodes"),
    ),
    "clipped": ("dp2",),  # every case compares the norm, and "recipe" clips too
    "recipe": ("pp2", "dp2", "ep2-chunks", "tp2-ep2", "everything"),
    "bf16": ("dp2", "ep2-chunks", "cp2", "tp2-pp2-ep2"),
    "idle": ("ep2", "tp4-recompute"),
    "awkward": ("cp2", "cp4", "cp2-pp2-interleaved"),
    # The shapes of K and V, which ranks share out, send down the pipeline and exchange
    "uneven": ("pp2", "pp2-interleaved", "cp2-pp2-interleaved"),
    "shared": ("tp2-pp2-ep2",),
    "all-shared": ("tp2-cp2-ep4", "tp2-pp2-ep2"),
    "awkward-shared": ("cp2", "cp4"),
    "shared_intra": ("tp2", "pp2-recompute", "cp2", "tp2-pp2-ep2"),
    "bf16-shared_intra": ("tp2",),
    "sum": ("tp2-pp2-ep2",),
    # The ranks that share a sequence or a batch. A router counts before the experts' exchange, and once if recomputed
    "balance": ("tp2", "ep2", "cp2", "tp2-cp2-ep4"),
    "batch": ("dp2", "tp2", "pp2-recompute", "pp2-interleaved", "tp2-cp2-ep4"),
    "awkward-batch": ("cp2",),
    # The vocabulary, of which tp4 leaves one rank nothing; a reference's layout and schedule; sums over a document
    "distill": ("tp2", "pp2-interleaved", "ep2", "cp2", "tp4"),
    "dpo": ("tp2", "pp2-interleaved", "ep2", "cp2", "tp2-cp2-ep4", "everything"),
    # How a matrix is cut. Muon never looks beyond its pipeline rank, and takes cp for dp
    "muon": ("dp2", "tp2", "ep2", "tp2-cp2-ep4", "tp2-ep2-experts-split", "everything"),
    "lora": ("tp2", "ep2-chunks", "tp2-experts-whole", "pp2-recompute", "tp4", "tp2-ep2-experts-split", "everything"),
    # A projection, the embeddings, the experts, a chunk or a whole rank with nothing to train
    "adapters-alone": ("tp2", "pp2-recompute", "cp2"),
    "tables-alone": ("ep2", "pp2-interleaved", "pp4"),
    # Each kind of part is split once. Beyond that: more ranks than KV heads, a mirror's K and V, a state handed on
    "ministral3": ("families-tp2",),  # it alone scales its queries by position
    "olmo3": ("families-tp2", "families-tp4"),
    "gemma3_text": ("families-tp2", "families-tp2-pp2"),
    "gpt_oss": ("families-tp2", "families-tp2-ep2", "ep2-chunks", "cp2"),
    "gemma4_text": ("families-tp2-ep2", "families-pp2", "families-tp2-pp2-ep2"),
    "deepseek_v3": (
        *("families-tp2-ep2", "families-pp2", "cp2-ep2-recompute", "families-tp2-cp2", "families-tp2-pp2-ep2"),
    ),
    "qwen3_next": ("families-tp2-ep2", "families-pp2", "cp2", "cp4", "families-tp2-cp2"),
    "granitemoehybrid": ("families-tp2-ep2", "cp2", "cp4", "families-tp2-cp2"),
    **{f"{family}-lora": ("families-tp2",) for family in ("deepseek_v3", "gpt_oss", "gemma4_text", *RECURRENT)},
}
# A fused function calls no collective, so a layout only changes what it is given: part or none of the vocabulary, no
# rows, other ranks' keys, a tensor that the pipeline frees, frozen weights.
FUSED_IN_CI = {
    "sigmoid": ("tp4", "cp2", "pp2-recompute"),
    "idle": ("ep2-chunks",),
    **dict.fromkeys(("distill", "dpo", "lora"), ("tp2",)),
}


def case(layout, model, fuse):
    if layout not in (FUSED_IN_CI if fuse == "on" else IN_CI).get(model, ()):
        mark = pytest.mark.exhaustive
    else:
        mark = () if fuse == "off" and LAYOUTS[layout][0] == 2 else pytest.mark.long
    return pytest.param(layout, model, fuse, marks=mark)


CASES = [*(case(*each, "off") for each in UNFUSED), *(case(*each, "on") for each in FUSED)]
MUON = [*(case(each, "muon", "off") for each in (*EXTENDED, "tp2-ep2-experts-split")), case("tp2", "muon", "on")]


@pytest.fixture(scope="module")
def outcome_of(request, tmp_path_factory):
    """A rank takes seconds to start, so the selected cases share launches."""
    launches = defaultdict(set)
    for each in selected_parameters(request):
        launches[LAYOUTS[each["layout"]][0]].add((each["fuse"], each["layout"], each["model"]))

    @cache
    def launch(ranks):
        folder = tmp_path_factory.mktemp("layouts")
        cases = {  # the unfused first, so that a failing compiler does not hide them
            f"{layout}-{model}-{fuse}": [
                NODES.get(layout),
                [*MODELS[model], *LAYOUTS[layout][1], f"train.fuse={fuse}"],
                model,
            ]
            for fuse, layout, model in sorted(launches[ranks])
        }
        (folder / "cases.json").write_text(json.dumps(cases))
        return folder, run_module(ranks, "tests.support.layouts", folder, check=False)

    def outcome_of(layout, model, fuse):
        folder, launched = launch(LAYOUTS[layout][0])
        saved = folder / f"{layout}-{model}-{fuse}.pt"
        assert saved.exists(), launched[-6000:]
        records = [saved.with_suffix(f".{rank}.record").read_bytes() for rank in range(LAYOUTS[layout][0])]
        return torch.load(saved) | {"records": list(map(pickle.loads, records))}

    return outcome_of


@cache
def one_process(model):
    return run_steps(MODELS[model], model)


@pytest.mark.parametrize(("layout", "model", "fuse"), CASES)
def test_loss_norm_and_every_gradient_match_one_process(layout, model, fuse, outcome_of):
    """Copies of a tensor, such as a tied head on the last pipeline rank, are also checked to stay equal."""
    actual, expected = outcome_of(layout, model, fuse), one_process(model)
    tolerance = 2**-5 if model.startswith("bf16") else 1e-5  # bf16: eight roundings of 2**-8
    for mine, theirs in zip(actual["steps"], expected["steps"], strict=True):
        for name in ("loss", "grad_norm"):
            assert mine[name] == pytest.approx(theirs[name], rel=tolerance)
        assert mine["balance_loss"] == theirs["balance_loss"] or mine["balance_loss"] == pytest.approx(
            theirs["balance_loss"], rel=tolerance
        )
        assert mine["metrics"] == pytest.approx(theirs["metrics"], rel=tolerance, abs=tolerance)
        assert torch.equal(mine["expert_load"], theirs["expert_load"])
        assert_same_tensors(mine["gradients"], theirs["gradients"], tolerance)
    assert_same_tensors(actual["weights"], expected["weights"], tolerance)
    assert actual["scores"] == pytest.approx(expected["scores"], rel=tolerance)


@pytest.mark.parametrize(("layout", "model", "fuse"), [*CASES, *MUON])
def test_the_calls_would_run_on_nccl(layout, model, fuse, outcome_of):
    assert_runs_on_nccl(outcome_of(layout, model, fuse)["records"])


@cache
def by_definition(model):
    """Each step's gradients and balance loss. A balance over the batch goes by the load of the step before."""
    config, steps, loads = compose([*MODEL, *MODELS[model]]), [], None
    for step in range(len(one_process(model)["steps"])):
        exact, samples = Weights(one_process(model)["initial"]).differentiable(), samples_of(config, model, step)
        counts = [int((sample.targets >= 0).sum()) for sample in samples]
        total, _, loads = reference.objective(config.model, config.hd, 4, exact, samples, loads)
        (total / sum(counts)).backward()
        own = (reference.forward(config.model, config.hd, 4, exact, sample, loads)[1].item() for sample in samples)
        balance = sum(each * count for each, count in zip(own, counts, strict=True)) / sum(counts) / len(loads)
        steps.append(({key: value.grad for key, value in exact.items()}, balance))
    return steps


@pytest.mark.parametrize(("layout", "model", "fuse"), [case(*each, "off") for each in UNFUSED if each[1] in STILL])
def test_gradients_and_the_balance_loss_match_the_definition(layout, model, fuse, outcome_of):
    for step, (gradients, balance) in zip(outcome_of(layout, model, fuse)["steps"], by_definition(model), strict=True):
        assert_same_tensors(step["gradients"], gradients, 1e-5)
        assert step["balance_loss"] == pytest.approx(balance, rel=1e-5)


@pytest.mark.parametrize(("layout", "model", "fuse"), MUON)
def test_muon_does_with_a_layouts_gradients_what_torchs_does(layout, model, fuse, outcome_of):
    """Its bf16 iteration magnifies rounding, so after the first step gradients part from those of one process."""
    outcome = outcome_of(layout, model, fuse)
    gradients = [step["gradients"] for step in outcome["steps"]]
    assert_same_tensors(gradients[0], one_process("sigmoid")["steps"][0]["gradients"], 1e-5)
    optim = compose([*MODEL, *MODELS[model]]).optim
    assert_updated_as_torch_would(outcome["initial"], gradients, outcome["weights"], optim, lr=1e-3)


@pytest.mark.parametrize(
    ("layout", "model", "fuse"), [case(each, "sigmoid", "off") for each in ("tp2-ep2", "tp2-pp2-ep2-dp2")]
)
def test_the_clipping_norm_covers_every_tensor_once(layout, model, fuse, outcome_of):
    step = outcome_of(layout, model, fuse)["steps"][0]
    norm = torch.cat([gradient.flatten() for gradient in step["gradients"].values()]).double().norm()
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-6)


def test_ci_has_a_case_of_each_layout_and_of_each_model_that_repeats_no_other():
    """A new one would else be `exhaustive` unnoticed, as would a misspelt one."""
    run = {tuple(each.values) for each in (*CASES, *MUON) if pytest.mark.exhaustive not in each.marks}
    for fuse, chosen in (("off", IN_CI), ("on", FUSED_IN_CI)):
        assert {(layout, model, fuse) for model in chosen for layout in chosen[model]} <= run
    assert {layout for layout, _, _ in run} == LAYOUTS.keys()
    assert IN_CI.keys() >= {*NEW_PARTS, *(model for model in MODELS if model.removesuffix("-lora") not in FAMILIES)}


def test_the_balance_loss_has_a_gradient_of_its_own():
    gradients = one_process("balance")["steps"][0]["gradients"]
    assert gradients["layers.6.router"].any() and not gradients["layers.6.experts.0.down"].any()


def test_the_idle_case_leaves_a_rank_without_rows():
    load = one_process("idle")["steps"][-1]["expert_load"]
    assert load[:, :2].all() and not load[:, 2:].any()
