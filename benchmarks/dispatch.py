"""The bytes that one layer's dispatch sends, and how much of their time a modelled H100 hides. No GPU is needed.

    python -m benchmarks.dispatch

Real ranks dispatch rows of Qwen3-30B-A3B in bf16, forward and backward, to experts that are drawn at random. The calls
are recorded, and replayed by NCCL's rules. Experts take the time of their matmuls alone, and compute nothing here.
"""

import sys
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from hdtrain.config.compose import compose
from hdtrain.config.schema import Config
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import make_plan
from hdtrain.model.moe.dispatch import Dispatcher
from hdtrain.planner.activations import MicroBatch
from hdtrain.planner.hardware import Hardware
from hdtrain.planner.traffic import dispatch_seconds
from tests.support.dispatch import as_on_a_cluster
from tests.support.processes import run_module
from tests.support.recording import Compute, of_all_ranks, recording
from tests.support.replay import H100, replay

ROWS = 4 * 4096  # at HD4
FEWER = 16  # so many times fewer rows are sent, and the machine is as much slower
MACHINE = replace(H100, **{rate: getattr(H100, rate) / FEWER for rate in ("flops", "memory", "node", "network")})
MACHINES = {
    "the host far ahead": MACHINE,
    "15 µs of the host for each operator": replace(MACHINE, launch=15e-6),
    "CUDA_DEVICE_MAX_CONNECTIONS=1": replace(MACHINE, one_queue=True),
}


class ModelledExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, width: int, record: list[Any]) -> torch.Tensor:
        ctx.record, ctx.flops = record, 2 * rows.numel() * width
        record.append(Compute([(2 * ctx.flops, 0), (0, 0), (ctx.flops, 0)]))
        return rows

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.record.append(Compute([(share * ctx.flops, 0) for share in (1, 0, 1, 2, 2)]))
        return grad, torch.empty(len(grad), 1), None, None


def is_dispatch(call: Any) -> bool:
    return "moe/" in call.where


def planned_waits(config: Config) -> float:
    plan = make_plan(config.model, config.hd, 4)
    batch, layer = MicroBatch(plan, config.parallel, ROWS // 4, width=2), plan.layers[0]
    forward = ROWS * config.model.moe.top_k * 6 * config.model.hidden * config.model.moe.hidden / H100.flops
    return sum(dispatch_seconds(batch, layer, Hardware(), 2, beside) for beside in (forward, 2 * forward))


def on_a_rank() -> None:
    ranks = world.size()
    config = compose(["model=qwen3-30b-a3b", f"parallel.ep={ranks}"])
    model, moe = config.model, config.model.moe
    node_of = torch.arange(ranks) // H100.node_gpus
    with as_on_a_cluster("".join(map(str, node_of.tolist()))), world.layout(config.parallel):
        torch.manual_seed(rank := dist.get_rank())
        weights, choices = torch.rand(ROWS // FEWER, moe.experts).topk(moe.top_k)
        rows = torch.zeros(len(choices), model.hidden, dtype=torch.bfloat16, requires_grad=True)
        dispatcher = Dispatcher(model, Execution("bf16", config.parallel))
        with recording(compute=True) as record:

            def experts(rows: torch.Tensor, weights: torch.Tensor, groups: Any) -> torch.Tensor:
                return ModelledExperts.apply(rows, weights, moe.hidden, record)

            sums = dispatcher.start(rows, weights.requires_grad_(), choices, experts)()
            torch.autograd.grad(sums, [rows, weights], sums)
        owners, across = choices // len(dispatcher.local_experts), ranks > H100.node_gpus
        leaving = node_of[owners] != node_of[rank] if across else owners != rank
        # Out and back in both passes, with its weight and that one's gradient.
        plain = of_all_ranks(int(leaving.sum()) * (4 * rows[0].nbytes + 2 * weights.itemsize))
        records = of_all_ranks(record)
    if rank == 0:
        share = sum(plain) / replay(records, MACHINE, cold=True).sent(is_dispatch, across)
        print(f"ep={ranks}: 1/{share:.2f} of the bytes{' across nodes' * across} of one row for each chosen expert")
        for name, machine in MACHINES.items():
            timeline = replay(records, machine)
            hidden, exposed = timeline.hidden(is_dispatch), sum(timeline.exposed().values())
            times = f"{1e3 * timeline.seconds:.1f} ms, of which {1e3 * exposed:.1f} in waits"
            print(f"  modelled, with {name}: {hidden:.0%} hidden; {times}")
        print(f"  the planner has {1e3 * planned_waits(config):.1f} ms in waits")
    world.stop()


if __name__ == "__main__":
    if sys.argv[1:] == ["rank"]:
        on_a_rank()
    else:
        for count in (8, 16):
            print(run_module(count, "benchmarks.dispatch", "rank"), end="")
