"""What a program needs from kernels or from other ranks, and the null GPU cannot compute. It imports little."""

import math
import os
import random
from types import SimpleNamespace

from tests.null_gpu import device

NCCL_ID_BYTES = 128

routing = SimpleNamespace(skew=0.0)  # the share by which the rows that reach a rank may differ from an even load
_random = random.Random(0)


def _shares(total, parts):
    """None is empty, and without skew they are even."""
    weights = [1 + routing.skew * _random.uniform(-1, 1) for _ in range(parts)]
    shares = [1 + int((total - parts) * weight / sum(weights)) for weight in weights]
    return [share + (at < total - sum(shares)) for at, share in enumerate(shares)]


def _supply_routing(dispatch):
    import numpy as np

    from hdtrain.model.moe.exchange import MOST_CHUNKS, Exchange

    on_this_rank, read_counts = dispatch.Dispatcher._on_this_rank, Exchange._counts

    def with_ends(self, rows, weights, choices, run_experts):
        experts = len(self._every_expert)
        with device.supplying(np.cumsum(_shares(choices.numel() + experts, experts), dtype=np.int32)):
            return on_this_rank(self, rows, weights, choices, run_experts)

    def with_counts(self, choices, first, chunk_rows):
        """All ranks share a node, and a row's experts are drawn at random."""
        ranks, experts, top_k = self._group.size(), self._experts, choices.shape[1]
        needed = 1 - math.comb(experts - experts // ranks, top_k) / math.comb(experts, top_k)
        counts = np.zeros((ranks, MOST_CHUNKS, 2 * ranks + experts), np.int32)
        for chunk, rows in enumerate(chunk_rows):
            loads = np.full((ranks, 1), rows * (1 + routing.skew * _random.uniform(-1, 1)))
            loads[self._group.rank()] = rows
            counts[:, chunk, : 2 * ranks] = loads * needed + np.repeat([1, 0], ranks)
            counts[:, chunk, 2 * ranks :] = loads / rows * _shares(rows * top_k, experts)
        with device.supplying(counts):
            return read_counts(self, choices, first, chunk_rows)

    dispatch.Dispatcher._on_this_rank, Exchange._counts = with_ends, with_counts


def _play_one_of_many(world):
    """Under NULL_GPU_ALONE, the other ranks of WORLD_SIZE do not exist. Each is taken to say what this one says.

    So are all ranks where objects travel through the device.
    """
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    class AgreeableStore(dist.Store):
        set = wait = delete_key = _always(True)
        add, check, get = _always(0), _always(False), _always(bytes(NCCL_ID_BYTES))

        def clone(self):
            return self

    def when_alone(owner, name, replacement):
        real = getattr(owner, name)
        setattr(owner, name, lambda *a, **k: (replacement if "NULL_GPU_ALONE" in os.environ else real)(*a, **k))

    def without_gloo(*args, backend=None, new_group=dist.new_group, **kwargs):
        return new_group(*args, backend="fake" if backend == "gloo" else backend, **kwargs)

    def gather_object(outcomes, own, group=None, real=dist.all_gather_object):
        if dist.get_backend(group) == "gloo":
            real(outcomes, own, group)
        else:
            outcomes[:] = [own] * len(outcomes)

    store, dist.all_gather_object = AgreeableStore(), gather_object
    when_alone(dist, "rendezvous", lambda *args, **kwargs: iter([(store, int(os.environ["RANK"]), None)]))
    when_alone(dist, "new_group", without_gloo)
    when_alone(world, "on_first_rank", lambda action, group=None: action())


def _always(answer):
    return lambda *args: answer


def _take_the_first_configuration(autotuner):
    """There is nothing to time, and flash-linear-attention would compile hundreds."""
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda self, arguments: prune(self, arguments)[:1]


AFTER_IMPORT = {
    "hdtrain.model.moe.dispatch": _supply_routing,
    "hdtrain.distributed.world": _play_one_of_many,
    "triton.runtime.autotuner": _take_the_first_configuration,
}
