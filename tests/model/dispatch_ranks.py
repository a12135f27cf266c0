"""Run on four ranks by test_dispatch.py."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hdtrain.config.compose import compose
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.model import recompute
from hdtrain.model.moe.dispatch import Dispatcher
from hdtrain.partition.dispatch import copies_sent
from hdtrain.spec.recompute import Recompute
from tests.support.cases import run_cases
from tests.support.dispatch import as_on_a_cluster
from tests.support.recording import Read, of_all_ranks, recording
from tests.support.replay import Machine, replay

RANKS, ROWS, EXPERTS, TOP_K, HIDDEN = 4, 400, 16, 5, 24
SETTINGS = [f"model.moe.experts={EXPERTS}", f"model.moe.top_k={TOP_K}", f"parallel.ep={RANKS}"]
SHARE = EXPERTS // RANKS


def drawn(rank, count, experts):
    """Rows, weights, choices among the first `experts`, and the gradient of the result."""
    random = partial(torch.rand, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)
    choices = random(count, experts).argsort(1)[:, :TOP_K]
    return random(count, HIDDEN).requires_grad_(), random(count, TOP_K).requires_grad_(), choices, random(count, HIDDEN)


def is_as_defined(nodes, counts, folder, experts=EXPERTS):
    """`counts` are each rank's rows. Returns the timeline of the calls, and every rank's choices."""
    config = compose(SETTINGS)
    matrices = torch.randn(EXPERTS, HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrices.requires_grad_()
    with as_on_a_cluster(nodes), world.layout(config.parallel):
        rank, dispatcher = dist.get_rank(), Dispatcher(config.model, Execution(parallel=config.parallel))
        own, seen = slice(rank * SHARE, (rank + 1) * SHARE), []

        def run_experts(rows, weights, groups):
            seen.append(groups)
            parts = zip(rows.split(groups.sizes), matrices[own], strict=True)
            return torch.cat([(part @ matrix).tanh() for part, matrix in parts]) * weights

        rows, weights, choices, grad = drawn(rank, counts[rank], experts)
        with recording(compute=True) as record:
            out = dispatcher.start(rows, weights, choices, run_experts)()
            gradients = torch.autograd.grad(out, [rows, weights, matrices], grad)
        with torch.inference_mode():
            assert torch.equal(dispatcher.start(rows, weights, choices, run_experts)(), out)
        with recompute.recording(Recompute.DISPATCH) as recipes:
            again = dispatcher.start(rows, weights, choices, run_experts)()
        recipes.free([again])
        assert all(map(torch.equal, torch.autograd.grad(again, [rows, weights, matrices], grad), gradients))
        machine = Machine(flops=1e12, network=Machine.node, node_gpus=nodes.count("a"), latency=0)
        timeline = replay(of_all_ranks(record), machine, cold=True)

    assert all(
        min(each.sizes) > 0 and each.ends.tolist() == torch.tensor(each.sizes).cumsum(0).tolist() for each in seen
    )
    assert not timeline.never_waited_for()
    everyones = [drawn(each, count, experts) for each, count in enumerate(counts)]
    for each, (rows, weights, choices, grad) in enumerate(everyones):
        expected = (torch.einsum("ri,rkio->rko", rows, matrices[choices]).tanh() * weights[..., None]).sum(1)
        expected.backward(grad)
        if each == rank:
            torch.testing.assert_close([out, *gradients[:2]], [expected, rows.grad, weights.grad])
    torch.testing.assert_close(gradients[2][own], matrices.grad[own])
    return timeline, [choices for _, _, choices, _ in everyones]


def a_row_goes_once_to_each(nodes, folder):
    """To each other node that needs it, and from where it enters a node, to each other rank there that does."""
    timeline, choices = is_as_defined(nodes, [ROWS] * RANKS, folder)
    size, within, across = nodes.count("a"), 0, 0
    for source, owners in enumerate(each // SHARE for each in choices):
        for needing in map(set, owners.tolist()):
            across += len({owner // size for owner in needing} - {source // size})
            within += sum(owner % size != source % size for owner in needing)

    def rows_sent(across_nodes):
        """Out and back in both passes; the weights and choices out, and their gradient back."""
        sent = timeline.sent(lambda call: call.kind == "all_to_all", across_nodes)
        return sent / (8 * (4 * HIDDEN + 2 * 2 * TOP_K))

    padding = 3 * RANKS  # a row in each chunk's message from each rank
    assert rows_sent(True) == across + padding * (RANKS - size)
    assert rows_sent(False) - rows_sent(True) == within + padding * (size - 1) * (1 if size == RANKS else 2)
    planned = copies_sent(compose(SETTINGS).model, RANKS, size)
    assert planned == pytest.approx((within / (RANKS * ROWS), across / (RANKS * ROWS)), rel=0.03)
    assert timeline.hidden(lambda call: call.kind == "all_to_all") > 0.5
    assert len([read for _, _, read in timeline.events(Read) if "exchange.py" in read.where]) == RANKS


CASES = {
    "one node": partial(a_row_goes_once_to_each, "aaaa"),
    "two nodes": partial(a_row_goes_once_to_each, "aabb"),
    "a node for each rank": partial(a_row_goes_once_to_each, "abcd"),
    "uneven nodes": partial(is_as_defined, "aaab", [31] * RANKS),
    "nodes that take ranks in turn": partial(is_as_defined, "abca", [4] * RANKS),
    "an idle node and idle experts": partial(is_as_defined, "aabb", [20] * RANKS, experts=6),
    "ranks with other numbers of rows": partial(is_as_defined, "aabb", [9, 30, 17, 3]),
    "and of chunks": partial(is_as_defined, "aabb", [30, 1, 2, 30]),
}

if __name__ == "__main__":
    run_cases(CASES, Path(sys.argv[1]))
    world.stop()
