"""A pipelined step over the ideal one, in which no rank ever waits. No GPU is needed.

    python -m benchmarks.pipeline_replay                          # the figures of docs/reference/performance.md
    python -m benchmarks.pipeline_replay model=qwen3-8b parallel.pp=4 parallel.vpp=2

Each rank's calls are those of the real schedule, replayed by NCCL's rules. Compute is its FLOPs at one rate.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from hdtrain.config.compose import compose
from hdtrain.method.plan import make_plan
from hdtrain.partition.flops import TRAINING_PASSES
from hdtrain.partition.timeline import step_length
from tests.support.replay import Machine, replay
from tests.support.schedules import chunk_flops, pipeline_records

ROUNDS = 8  # micro-batches of one sequence, for each pipeline rank
SHRINK = 4096  # a message here has so many times fewer elements, and the network is as much slower
MACHINE = Machine(flops=400e12, network=40e9 / SHRINK, node_gpus=1)  # neighbours in a pipeline are on other nodes
LAYOUT = ["experiment=welm-617b", "parallel=tp8-pp8-ep32"]
CASES = [LAYOUT, [*LAYOUT, "parallel.vpp=2"]]
HEADER = ("Layout", "Bubble and imbalance alone", "Replayed, with free messages", "Replayed, at 40 GB/s")


def over_ideal(overrides: Sequence[str]) -> list[float]:
    config = compose(["+stage=hd4", *overrides])
    plan, parallel, length = (
        make_plan(config.model, config.hd, config.stage.streams),
        config.parallel,
        config.data.seq_len,
    )
    flops, micro_batches = chunk_flops(plan, parallel, length), ROUNDS * parallel.pp
    records = pipeline_records(plan, parallel, length, [([length] * micro_batches, True)], SHRINK)
    real = replace(MACHINE, one_queue=parallel.tp > 1)
    replayed = [
        replay(records, each).seconds * each.flops for each in (replace(real, network=math.inf, latency=0), real)
    ]
    ideal = TRAINING_PASSES * ROUNDS * sum(flops)
    return [each / ideal for each in (step_length(flops, parallel.pp, micro_batches), *replayed)]


def main(overrides: Sequence[str]) -> None:
    print(f"Modelled, not measured.\n\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for case in [overrides] if overrides else CASES:
        print(f"| {' '.join(case)} | {' | '.join(f'{ratio:.3f}' for ratio in over_ideal(case))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
