"""What test_overlap.py runs on two ranks."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from hdtrain.config.schema import ParallelConfig
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.doctor.training import check_training
from hdtrain.optim import shards
from tests.support.commands import hdtrain, small_run
from tests.support.dispatch import as_on_a_cluster

OVERLAP_RUN = ["+stage=hd2", "train.progressive=false", "train.steps=3", "train.valid_every=2", "checkpoint.every=2"]
OVERLAP_CASES = {
    "tied head, accumulation": ["model.tied_head=true", "train.micro_batch=1"],
    "expert parallel, recomputed, bf16": [
        "parallel.ep=2",
        "train.recompute=true",
        "train.precision=bf16",
        "optim.clip=0",
    ],
    "interleaved pipeline": ["parallel.pp=2", "parallel.vpp=2", "model.tied_head=true"],
    "pipeline": ["parallel.pp=2"],
    "tables without a gradient": ["hd.layout=[intra,intra,intra,intra,intra,intra]"],
}


def train_with_and_without_overlap(folder, corpus):
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Buckets

    shards.BUCKET_ELEMENTS = 2000  # many buckets, as in a real model
    for at, overrides in enumerate(OVERLAP_CASES.values()):
        for mode in ("on", "off"):
            run, switches = folder / f"{at}-{mode}", [f"parallel.overlap={mode}"]
            with patch.object(
                Buckets, "finish_param_sync", autospec=True, side_effect=Buckets.finish_param_sync
            ) as wait:
                hdtrain("train", *small_run(run, corpus, *OVERLAP_RUN, *overrides, *switches))
            world.on_first_rank(partial((run / "waits").write_text, str(wait.call_count)))


def check_with_and_without_a_late_gather(folder):
    from megatron.core.distributed import DistributedDataParallel

    execution, on_time = (
        Execution(parallel=ParallelConfig(overlap="on")),
        DistributedDataParallel._make_forward_pre_hook,
    )

    def late(wrapper):
        wait, tables = on_time(wrapper), set(wrapper.module.embedding.modules())
        return lambda module, *rest: None if module in tables else wait(module, *rest)

    with world.layout(execution.parallel):
        passed = [check_training(execution)[0].passed]
        with patch.object(DistributedDataParallel, "_make_forward_pre_hook", late):
            passed.append(check_training(execution)[0].passed)
    world.on_first_rank(partial((folder / "checks").write_text, str(passed)))


if __name__ == "__main__":
    with patch.object(world, "stop"), as_on_a_cluster("aa"):  # ranks cannot meet twice through one store
        train_with_and_without_overlap(Path(sys.argv[1]), sys.argv[2])
        check_with_and_without_a_late_gather(Path(sys.argv[1]))
    world.stop()
