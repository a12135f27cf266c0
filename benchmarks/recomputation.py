"""What `train.recompute=auto` repeats on GPUs of 80 GiB, and its plan beside the allocator's peak. No GPU is needed.

    python -m tests.null_gpu python -m benchmarks.recomputation [PART OF A SHAPE'S NAME …]

The FLOPs are the planner's count, which tests/model/test_recompute.py holds to torch's counter.
"""

import sys
from collections import Counter
from collections.abc import Sequence

from hdtrain.planner.hardware import GIB
from tests.null_gpu.shapes import SHORT_OF_MEMORY
from tests.null_gpu.steps import one_of


def main(wanted: Sequence[str]) -> None:
    print("| Shape | GPUs | Layers at each level | FLOPs repeated | Planned, GiB | Peak | Reserved |")
    print("|---|---:|---|---:|---:|---:|---:|")
    for name, (gpus, overrides) in SHORT_OF_MEMORY.items():
        if wanted and not any(part in name for part in wanted):
            continue
        with one_of(gpus, overrides) as rank:
            rank.step()
            step, estimate, planned = rank.step(), rank.estimate, rank.planned_memory
        counts = sorted(Counter(estimate.recomputation.levels).items())
        levels = ", ".join(f"{count} `{level.name.lower()}`" for level, count in counts)
        sizes = " | ".join(f"{size / GIB:.1f}" for size in (planned, step.peak, step.reserved))
        print(f"| {name} | {gpus} | {levels} | {estimate.repeated:.1%} | {sizes} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
