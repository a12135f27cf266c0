"""What test_replay.py runs on two ranks: programs that gloo runs to their end, whatever NCCL would make of them."""

import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from hdtrain.distributed import world
from tests.support.poison import poisoned
from tests.support.recording import of_all_ranks, recording

SIDE = 64


def both_send_first(rank):
    for handle in (dist.isend(torch.ones(4), 1 - rank), dist.irecv(torch.ones(4), 1 - rank)):
        handle.wait()


def both_send_first_in_a_batch(rank):
    operations = [dist.P2POp(call, torch.ones(4), 1 - rank) for call in (dist.isend, dist.irecv)]
    for handle in dist.batch_isend_irecv(operations):
        handle.wait()


def matched_by_tag(rank):
    call, sizes = (dist.irecv, (8, 4)) if rank else (dist.isend, (4, 8))
    for handle in [call(torch.ones(size), 1 - rank, tag=size) for size in sizes]:
        handle.wait()


def other_reductions(rank):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


def waits_for_the_device(rank):
    dist.all_reduce(torch.ones(4))
    world.synchronize()


def exchange(rank, before_wait=0):
    """Rank 0 sends three rows and rank 1 one. So many matmuls come before the wait, and one after it."""
    x, by_sender = torch.empty(SIDE, SIDE), [[SIDE - 3, 3], [1, SIDE - 1]]
    sent, received = by_sender[rank], [rows[rank] for rows in by_sender]
    handle = dist.all_to_all_single(torch.empty(sum(received), SIDE), x, received, sent, async_op=True)
    for _ in range(before_wait):
        x @ x
    handle.wait()
    x @ x


def exchange_beside_a_matmul(rank):
    exchange(rank, before_wait=1)


def reads_back(rank, non_blocking=False):
    x = torch.empty(SIDE, SIDE)
    on_host = x[0].to("cpu", non_blocking=non_blocking)
    x @ x
    on_host.sum().item()
    x @ x


def reads_back_later(rank):
    reads_back(rank, non_blocking=True)


def reads_before_the_wait(rank):
    x = torch.ones(4)
    handle = dist.all_reduce(x, async_op=True)
    dist.barrier()
    early = x.tolist()
    handle.wait()
    return early, x.tolist()


def writes_before_the_wait(rank):
    x = torch.ones(4)
    handle = dist.irecv(x, 0) if rank else dist.isend(x, 1)
    x.add_(1)
    try:
        handle.wait()
    except AssertionError as error:
        return str(error)


RECORDED = (
    *(both_send_first, both_send_first_in_a_batch, matched_by_tag, other_reductions, waits_for_the_device),
    *(exchange, exchange_beside_a_matmul, reads_back, reads_back_later),
)

if __name__ == "__main__":
    world.start()
    results = {}
    for program in RECORDED:
        with recording(compute=True) as record:
            program(dist.get_rank())
        results[program.__name__] = of_all_ranks(record)
    with poisoned():
        results |= {each.__name__: each(dist.get_rank()) for each in (reads_before_the_wait, writes_before_the_wait)}
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_bytes(pickle.dumps(results))
    world.stop()
