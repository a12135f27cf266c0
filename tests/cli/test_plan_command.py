import json
import shlex

import pytest

from hdtrain.planner.estimate import Estimator
from hdtrain.planner.hardware import Hardware
from hdtrain.run.chain import resolve_chain
from tests.support.commands import hdtrain, refusal
from tests.support.hf import save_random_model

LARGE = ("+stage=hd4", "model=qwen3-30b-a3b", "data.seq_len=4096", "train.global_batch=64")
EIGHT_B = ("+stage=hd4", "model=qwen3-8b", "data.seq_len=4096")  # it has far fewer layouts to search


def plan(*arguments):
    return json.loads(hdtrain("plan", "--json", *arguments).out)


def test_the_text_has_every_part_and_nothing_is_written(tmp_path):
    out = hdtrain("plan", "+stage=hd4", "parallel.pp=2", f"run.dir={tmp_path}/run", "data.train=not-here-yet").out
    for part in ("KV from", "1,349,248 in total", "without the skip", "all full", "hd2", "On 2 GPUs", "sends on"):
        assert part in out
    answer = out.partition("\n\n")[0]
    assert all(part in answer for part in ("It fits", "In all", "n=1 baseline", "A checkpoint of hd4 takes"))
    assert "fastest first" in out
    assert not list(tmp_path.iterdir())


def test_like_layers_share_a_row():
    out = hdtrain("plan", *EIGHT_B, "--gpus", 4).out
    rows = [line.split()[:3] for line in out.splitlines() if " dense " in line]
    assert rows == [["0-2,4-6,…,32-34", "27", "intra"], ["3,7,…,31", "8", "full"], ["35", "1", "full"]]


def test_the_totals_are_the_stages_and_the_baseline_is_the_plan_of_one_stream():
    run = (
        "model=qwen3-1.7b",
        "data.seq_len=4096",
        "train.global_batch=64",
        "train.tokens=1e9",
        "--gpus",
        2,
        "--price",
        2,
    )
    chain, alone = plan("+stage=hd4", *run), plan("+stage=hd1", *run)
    assert chain["total"]["cost"] == pytest.approx(sum(stage["cost"] for stage in chain["stages"]))
    seconds = alone["total"]["steps"] * alone["recommended"]["step_seconds"]
    assert chain["baseline"]["cost"] == pytest.approx(2 * 2 * seconds / 3600)
    sizes = [stage["checkpoint_bytes"] for stage in chain["stages"]]
    assert sizes[-1] == 14 * chain["parameters"]["total"]
    longer = [size for size, stage in zip(sizes, chain["stages"], strict=True) if stage["days"] * 24 > 1.75]
    assert chain["total"]["kept_bytes"] == 2 * sum(sizes) + sum(longer)  # those keep their first after an hour too


def test_the_listed_layouts_fit_in_order_and_their_overrides_give_them():
    layouts = plan(*LARGE, "--gpus", 32, "--memory", "40GB")["layouts"]
    assert len(layouts) > 5 and all(layout["peak_memory"] <= 0.9 * 40 * 2**30 for layout in layouts)
    assert layouts == sorted(layouts, key=lambda layout: layout["step_seconds"])
    again = plan(*LARGE, *shlex.split(layouts[3]["overrides"]), "--gpus", 32, "--memory", 40)["layout"]
    assert again["shown_as"] == "configured" and {key: again[key] for key in layouts[3]} == layouts[3]


def test_a_split_is_capped_where_skipped_layers_would_overfill_a_rank():
    run = (*LARGE, "model.mirror_layers=24", "data.seq_len=256", "--gpus", 16, "--memory", 48)
    capped = next(layout for layout in plan(*run)["layouts"] if layout["split"] != "balanced")
    overrides = shlex.split(capped["overrides"])
    assert plan(*run, *overrides)["layout"]["fits"]
    assert not plan(*run, *overrides, "parallel.split=balanced")["layout"]["fits"]


def test_without_a_count_it_doubles_until_a_layout_fits():
    found = plan(*EIGHT_B)
    assert found["layout"]["shown_as"] == "fastest" and found["layout"]["fits"]
    assert plan(*EIGHT_B, "--gpus", found["gpus"] // 2)["layouts"] == []


def test_it_says_when_nothing_fits():
    out = hdtrain("plan", *EIGHT_B, "--gpus", 1).out
    assert "DOES NOT FIT" in out and "The least changes that would" in out


def test_short_documents_cost_less_attention():
    long, short = (plan("+stage=hd2", *more)["flops_per_token"] for more in ((), ("--document-length", 10)))
    assert short["all_full"] < long["all_full"]
    assert short["one_stream"] < short["planned"] < short["without_skip"]


def test_a_hugging_face_model_is_planned_from_its_config_alone(tmp_path):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(vocab_size=99, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=8)
    config.save_pretrained(tmp_path)
    planned = plan("+stage=hd2", f"init.checkpoint={tmp_path}")["parameters"]["total"]
    assert planned == Qwen3ForCausalLM(config).num_parameters() + 99 * 32


def test_a_cluster_gives_the_gpu_count():
    found = plan("+stage=hd4", "cluster.nodes=2", "cluster.gpus_per_node=4")
    assert (found["gpus"], found["hardware"]["node_gpus"]) == (8, 4)


@pytest.mark.parametrize(
    ("experiment", "stage", "gpus", "tokens"),
    [("welm-80b", "hd4", 256, 1.07e12), ("welm-617b", "hd4", 1024, 0.9e12), ("qwen3-8b", "hd8", 8, 3.7e10)],
)
def test_an_experiment_fits_the_gpus_that_it_names(experiment, stage, gpus, tokens):
    stages = resolve_chain(
        [f"+stage={stage}", f"experiment={experiment}", f"model={experiment}", "init.checkpoint=null"]
    )
    assert stages.stages[-1].stage.tokens == tokens
    for config in stages.stages:
        assert Estimator(config, Hardware(), [config.data.seq_len]).estimate(config, gpus).fits


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 0", "--gpus is 0, but must be above 0"),
        ("--memory lots", "Give the GiB of one GPU"),
        ("--tflops nan", "--tflops is nan"),
        ("parallel.tp=4 --gpus 2", "The nearest that works on 2 ranks is parallel.tp=2"),
        ("parallel.tp=3", "parallel.tp=3 does not divide model.heads (4)"),
        ("stages.hd2.parallel.pp=3 --gpus 2", "needs a multiple of 3 ranks"),
        ("--gpus 7", "train.global_batch=8 is no multiple of 7"),
        ("parallel.split=[1]", "parallel.split has 1 layers"),
        ("optim.rl=1", "There is no key optim.rl"),
    ],
)
def test_mistakes(arguments, message):
    assert message in refusal("plan", "+stage=hd4", *arguments.split())


def test_days_and_gpu_hours_follow_from_the_mfu():
    modelled = plan(*EIGHT_B, "--gpus", 8, "stage.tokens=1e9")
    last = modelled["stages"][-1]
    assert last["days"] == pytest.approx(last["steps"] * modelled["layout"]["step_seconds"] / 86400)
    for stage in plan(*EIGHT_B, "--gpus", 8, "--mfu", 0.5, "--peak-tflops", 200)["stages"]:
        assert stage["gpu_hours"] == pytest.approx(stage["flops"] / 100e12 / 3600) == 8 * 24 * stage["days"]
    assert "is a share" in refusal("plan", *LARGE, "--mfu", 40)


@pytest.mark.long
def test_context_parallelism_fits_welm_80b_at_256k_on_256_gpus():
    run = ("+stage=hd4", "experiment=welm-80b", "parallel=dp", "data.seq_len=262144", "train.global_batch=8")
    layouts = plan(*run, "--gpus", 256)["layouts"]
    assert layouts and all(layout["cp"] > 1 and layout["tp"] <= 8 for layout in layouts)
    assert f"parallel.cp={layouts[0]['cp']}" in layouts[0]["overrides"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--gpu", "h100"], [(1, "optim.offload"), (1, "lora.rank data.seq_len"), (4, "")]),
        (["--gpu", "A100-80GB", "--host-memory", "64"], [(1, "optim.offload lora.rank")]),
        pytest.param(
            ["--gpu", "a100-40gb"], [(1, "optim.offload lora.rank data.seq_len"), (8, "")], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_each_remedy_fits_and_has_no_change_to_spare(options, expected):
    remedies, found = plan(*EIGHT_B, "--gpus", 1, *options)["remedies"], []
    for remedy in remedies:
        words = shlex.split(remedy["overrides"])
        assert plan(*EIGHT_B, *words, "--gpus", remedy["gpus"], *options)["layout"]["shown_as"] == "configured"
        changes = [word for word in words if not word.startswith("parallel.")]
        for spared in changes:
            assert not plan(*EIGHT_B, *set(changes) - {spared}, "--gpus", remedy["gpus"], *options)["layouts"]
        assert remedy["fits"]
        found.append((remedy["gpus"], " ".join(change.partition("=")[0] for change in changes)))
    assert found[: len(expected)] == expected


def test_offloading_moves_the_state_to_the_host_and_takes_time():
    run = *EIGHT_B, "train.recompute=true", "--gpus", 1, "--memory", 400, "--host-bandwidth", 20
    plain, offloaded = (plan(*run, f"optim.offload={switch}") for switch in ("false", "true"))
    state = 12 * plain["parameters"]["total"]
    assert plain["layout"]["peak_memory"] - offloaded["layout"]["peak_memory"] == pytest.approx(state)
    assert state < offloaded["layout"]["host_memory"] < 1.1 * state
    assert offloaded["layout"]["step_seconds"] - plain["layout"]["step_seconds"] == pytest.approx(2 * state / 20e9)


def test_dpo_with_lora_is_planned_with_one_copy_of_the_base(tmp_path):
    save_random_model(tmp_path, "llama")
    run = "+stage=dpo", f"init.checkpoint={tmp_path}", "lora.rank=2", "optim.frozen=[embeddings]"
    with_reference, alone = plan(*run), plan(*run, "train.objective=next_token", "data.pairs=false")
    assert len({each["layout"]["ranks"][0]["memory"]["weights"] for each in (with_reference, alone)}) == 1


def test_a_card_and_its_price():
    found = plan(*EIGHT_B, "--gpu", "RTX 4090", "--gpus", 16, "--price", 0.4, "--tflops", 90)
    assert [found["hardware"][key] for key in ("memory_gib", "peak_tflops", "tflops")] == [24, 165, 90]
    assert all(stage["cost"] == pytest.approx(0.4 * stage["gpu_hours"]) for stage in found["stages"])
    hardware = plan(*EIGHT_B, "cluster=gpu", "cluster.gpu_type=a100", "cluster.memory=500G")["hardware"]
    assert (hardware["peak_tflops"], hardware["host_memory_gib"]) == (312, 500)
    assert "Choose from: h100" in refusal("plan", *EIGHT_B, "--gpu", "h10")
    assert "--price is -1" in refusal("plan", *EIGHT_B, "--price", -1)
    out = hdtrain("plan", *EIGHT_B, "--gpus", 1, "--price", 2).out
    assert "cost at 2" in out and "The least changes" in out and "optim.offload=true" in out
