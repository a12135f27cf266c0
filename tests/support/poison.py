"""Makes memory that a GPU would not have written yet NaN, where a CPU and gloo have long put the right values."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from hdtrain.optim.optimizer import Optimizer
from tests.support.recording import METHODS, is_asynchronous, tensors_in

# isort: split
from megatron.core.distributed import param_and_grad_buffer as buffers


def _poison(tensor):
    tensor.data.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)


class _InFlight:
    """The call runs on copies. Until its wait, its outputs are NaN, and none of its tensors may change."""

    def __init__(self, method, group, arguments, has_outputs):
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
        self._work = method(group, *copies)
        self._results = list(zip(tensors_in(arguments[0]), tensors_in(copies[0]), strict=True)) * has_outputs
        for output, _ in self._results:
            _poison(output)
        self._before = [(tensor, tensor.detach().nan_to_num()) for tensor in tensors_in(arguments)]

    def wait(self):
        self._work.wait()
        assert all(torch.equal(now.detach().nan_to_num(), before) for now, before in self._before), (
            "A tensor was written or freed while a call still used it."
        )
        for output, result in self._results:
            output.data.copy_(result)
        self._before = self._results = ()
        return True


def _delayed(method, kind):
    def call(group, *arguments, **options):
        arguments = (*arguments, *options.values())
        if kind == "barrier" or not is_asynchronous(kind, arguments):
            return method(group, *arguments)
        return _InFlight(method, group, arguments, has_outputs=kind != "send")

    return call


@contextmanager
def _weights_until_gathered():
    """From the optimizer's step until their gather starts, whose outputs then are NaN like any other's."""
    step, start, true_weights = Optimizer.step, buffers._ParamAndGradBucketGroup.start_param_sync, {}

    def step_and_poison(optimizer, *arguments):
        assert not true_weights, "Some weights were not gathered for this step."
        step(optimizer, *arguments)
        for chunk in (chunk for chunk in optimizer.wrapped if chunk.ddp_config.overlap_param_gather):
            for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
                for bucket in group.buckets:
                    true_weights[bucket] = bucket.param_data.clone()
                    _poison(bucket.param_data)

    def restore_and_start(group, *arguments, **options):
        for bucket in true_weights.keys() & group.buckets:
            bucket.param_data.data.copy_(true_weights.pop(bucket))
        return start(group, *arguments, **options)

    with (
        mock.patch.object(Optimizer, "step", step_and_poison),
        mock.patch.object(buffers._ParamAndGradBucketGroup, "start_param_sync", restore_and_start),
        mock.patch.object(buffers, "dist_all_gather_func", dist.all_gather_into_tensor),  # a lone rank's too
    ):
        yield


@contextmanager
def poisoned(empty=True):
    """Asynchronous calls' outputs, weights that await their gather, and `torch.empty`.

    The last is torch's deterministic mode, under which the compiler would write other kernels: leave it out if fused.
    """
    with ExitStack() as patches:
        patches.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.use_deterministic_algorithms(empty)
        patches.enter_context(_weights_until_gathered())
        for name, kind in METHODS.items():
            delayed = _delayed(getattr(dist.ProcessGroup, name), kind)
            patches.enter_context(mock.patch.object(dist.ProcessGroup, name, delayed))
        yield
