"""One launch of two ranks for the tests of Transformer Engine, whose stub must precede Megatron."""

import gc
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

from tests.gpu import stub_te
from tests.gpu.stub_te import state

LAYOUTS = {
    "dp2-overlap": {"overlap": "on"},
    "tp2": {"tp": 2},
    "cp2-overlap": {"cp": 2, "overlap": "on"},
    "tp2-ep2": {"tp": 2, "ep": 2},
    "pp2-vpp2": {"pp": 2, "vpp": 2},
}
FAMILIES = ("gemma3_text", "gpt_oss", "qwen3_next")


def one_rank_without_rows():
    """Every row chooses the first two of six experts, so the second rank gets none."""
    from hdtrain.doctor.small_model import SteadyWeights

    read = SteadyWeights.read

    def with_one_sign(weights, key, box):
        block = read(weights, key, box)
        if key.startswith("embedding"):
            block[:, 0] = -2
        return block

    return patch.object(SteadyWeights, "read", with_one_sign)


def main(source, version, folder, corpus):
    stub_te.install(Path(source), version)

    from hdtrain.config.schema import ParallelConfig
    from hdtrain.distributed import libraries, settings, world
    from hdtrain.doctor.training import check_training
    from hdtrain.model.moe.exchange import Exchange
    from hdtrain.spec.recompute import Recomputation, Recompute
    from tests.families.cases import model_and_method
    from tests.support.commands import hdtrain, small_run
    from tests.support.dispatch import as_on_a_cluster

    gc.freeze()  # see `frozen_imports` in conftest.py
    libraries.transformer_engine_unsupported_reason = lambda: None

    def check(execution, like=None):
        state.fp8_products = state.fused_accumulations = state.rotations = 0
        spy = patch.object(Exchange, "_counts", autospec=True, side_effect=Exchange._counts)
        with world.layout(execution.parallel), spy as counted:
            findings = [{"passed": finding.passed, "text": str(finding)} for finding in check_training(execution, like)]
        counts = {name: count for name, count in vars(state).items() if type(count) is int}
        return {"findings": findings, "chunks": [len(call.args[-1]) for call in counted.call_args_list], **counts}

    with_te = partial(settings.Execution, transformer_engine="on")
    results = {name: check(with_te("fp32", ParallelConfig(**layout))) for name, layout in LAYOUTS.items()}
    bf16 = with_te("bf16", ParallelConfig(tp=2, ep=2))
    recomputed = Recomputation((Recompute.LAYER, Recompute.PROJECTIONS))
    with as_on_a_cluster("aa"):
        results |= {"bf16": check(bf16), "fp8": check(replace(bf16, fp8=True, recompute=recomputed))}
        results["recomputed"] = check(with_te("fp32", bf16.parallel, Recomputation((Recompute.PROJECTIONS,))))
    for family in FAMILIES:
        results[family] = check(with_te("fp32", ParallelConfig(tp=2, ep=2)), model_and_method(family)[0])
    with one_rank_without_rows():
        results["idle rank"] = check(replace(bf16, precision="fp32"))
        results["idle rank, fp8"] = check(replace(bf16, fp8=True))
    with patch.object(stub_te.RMSNorm, "forward", lambda norm, x: x * norm.weight):
        results["broken"] = check(replace(bf16, fp8=True))
    world.on_first_rank(lambda: (Path(folder) / "results.json").write_text(json.dumps(results)))

    common = ["train.steps=2", "model.output_gate=true", "data.valid_sequences=2"]
    for name, first, second in (("on-off", "on", "off"), ("off-on", "off", "on")):
        for stage, mode in (("hd1", first), ("hd2", second)):
            run = small_run(Path(folder) / name, corpus, *common, f"train.transformer_engine={mode}")
            hdtrain("train", f"+stage={stage}", *run)
    for stage in ("hd1", "hd2"):  # two commands, so that it has the schedule of the others
        hdtrain("train", f"+stage={stage}", *small_run(Path(folder) / "fp8", corpus, *common, "train.precision=fp8"))


if __name__ == "__main__":
    main(*sys.argv[1:])
