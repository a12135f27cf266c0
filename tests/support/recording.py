"""Writes down what one rank asks of its device and of the others, in order, for `replay.py`.

    with recording(compute=True) as record:     # on every rank, real or of torch's "fake" backend
        trainer.step(samples, lr)
    records = of_all_ranks(record)
    timeline = replay(records)                  # see there

| Event | From |
|---|---|
| `Call` | Any collective, send or receive of a process group; one for a whole `batch_isend_irecv` |
| `Wait` | A handle's `wait`, which a blocking call makes at once |
| `Copy`, then `Read` | `.cpu()`, `.item()`, `.tolist()` and so on; apart after `.to("cpu", non_blocking=True)` |
| `Synchronize` | `torch.cuda.synchronize`, in Megatron or as `world.synchronize` |
| `Compute` | With `compute=True`, the FLOPs and bytes of torch's operators. Or append your own |

Counting operators is slow, and rules out `train.fuse`. Without it, what is computed from a host's copy is taken for a
tensor of the device, so there may be more `Read`s than a GPU would see. All compute is taken to be on one stream.
"""

import math
import re
import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hdtrain.distributed import cpu, world


class Message(NamedTuple):
    source: int  # ranks are global
    target: int
    bytes: int


class Call(NamedTuple):
    kind: str  # a key of `COLLECTIVES`, or "send", "recv" or "batch"
    group: str
    ranks: tuple[int, ...]
    bytes: int  # of a collective's whole tensor; of all that an all-to-all or a point-to-point call sends to others
    messages: tuple[Message, ...] = ()  # of the latter two: from this rank and to it
    asynchronous: bool = False
    on_host: bool = False  # in a gloo group, also on a cluster
    detail: str = ""  # what else the ranks must agree on
    where: str = ""  # "folder/file.py:line function" of the caller


class Wait(NamedTuple):
    call: int  # its index in the record


class Copy(NamedTuple):
    where: str = ""


class Read(NamedTuple):
    copy: int
    where: str = ""


class Synchronize(NamedTuple):
    where: str = ""


class Compute(NamedTuple):
    operators: list[tuple[float, float]]  # FLOPs and bytes of each


# ProcessGroup's methods, under the names of every supported torch.
COLLECTIVES = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
        *("all_gather_single", "all_gather_single_coalesced"),
    ),
    "reduce_scatter": (
        *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
        *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    **{name: (name,) for name in ("broadcast", "reduce", "gather", "scatter", "barrier")},
}
METHODS = {
    method: kind
    for kind, methods in {**COLLECTIVES, "send": ("send",), "recv": ("recv",)}.items()
    for method in methods
    if hasattr(dist.ProcessGroup, method)
}
READERS = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
_READS_ON_A_CPU_ALONE = "hdkernels/grouped.py"  # CUDA's grouped kernels take the sizes on the device
_PLUMBING = re.compile(r"/(torch/|(contextlib|typing_extensions|support/recording|support/poison)\.py$)")


def tensors_in(*nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def is_asynchronous(kind, arguments):
    return kind in ("send", "recv") or getattr(arguments[-1], "asyncOp", True)


def _bytes(*nested):
    return sum(tensor.nbytes for tensor in tensors_in(nested))


def _caller():
    frame = sys._getframe(1)
    while _PLUMBING.search(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno} {frame.f_code.co_name}"


def _shares(tensors, sizes, count):
    """The bytes for each rank of one side of an all-to-all."""
    if isinstance(tensors, list):
        return [tensor.nbytes for tensor in tensors]
    row = math.prod(tensors.shape[1:]) * tensors.itemsize
    return [int(size) * row for size in sizes] if len(sizes) else [tensors.nbytes // count] * count


def _described(kind, group, arguments):
    ranks, own, messages = tuple(dist.get_process_group_ranks(group)), dist.get_rank(), []
    if kind in ("send", "recv"):
        ends = own, ranks[arguments[1]]
        messages = [Message(*(ends if kind == "send" else ends[::-1]), _bytes(arguments))]
    elif kind == "all_to_all":
        sizes = arguments[2:4] if len(arguments) > 3 else ((), ())
        arriving, leaving = (_shares(*side, len(ranks)) for side in zip(arguments, sizes, strict=False))
        messages = [Message(own, peer, size) for peer, size in zip(ranks, leaving, strict=True) if peer != own]
        messages += [Message(peer, own, size) for peer, size in zip(ranks, arriving, strict=True) if peer != own]
    if messages:
        size = sum(message.bytes for message in messages if message.source == own)
    elif kind in ("gather", "scatter"):  # only the root has the whole
        size = _bytes(arguments[kind == "gather"]) * len(ranks)
    else:
        size = max(map(_bytes, arguments), default=0)
    options = arguments[-1] if arguments else None
    detail = {str(tensor.dtype) for tensor in tensors_in(arguments)}
    detail |= {str(options.reduceOp.op)} if hasattr(options, "reduceOp") else set()
    detail |= {f"root {options.rootRank}"} if hasattr(options, "rootRank") else set()
    asynchronous, on_host = is_asynchronous(kind, [options]), group is world.host_group()
    return Call(
        kind, group.group_name, ranks, size, tuple(messages), asynchronous, on_host, " ".join(sorted(detail)), _caller()
    )


class _Handle:
    def __init__(self, work, record, call):
        self._work, self._record, self._call = work, record, call

    def wait(self, *arguments):
        self._record.append(Wait(self._call))
        return self._work.wait(*arguments)

    def __getattr__(self, name):
        return getattr(self._work, name)


class _Recorder(TorchDispatchMode):
    def __init__(self, record):
        super().__init__()
        self.record, self._batch = record, None
        self._on_host = {}  # by address: a storage, kept so that no other gets its address, and its unread `Copy`

    def calling(self, method, kind):
        def call(group, *arguments, **options):
            if group.size() > 1 and group is not world.background_group():
                described = _described(kind, group, (*arguments, *options.values()))
                work = method(group, *arguments, **options)
                if self._batch is not None:
                    self._batch.append(described)
                    return _Handle(work, self.record, len(self.record))
                self.record.append(described)
                if work is None:  # it has blocked
                    return self.record.append(Wait(len(self.record) - 1))
                return _Handle(work, self.record, len(self.record) - 1)
            return method(group, *arguments, **options)

        return call

    def batching(self, batch_isend_irecv):
        def call(operations):
            calls = self._batch = []
            handles = batch_isend_irecv(operations)
            self._batch, messages = None, tuple(each.messages[0] for each in calls)
            self.record.append(
                calls[0]._replace(kind="batch", bytes=sum(each.bytes for each in calls), messages=messages)
            )
            return handles

        return call

    def reading(self, method):
        def read(tensor, *arguments, **options):
            self._read(tensor)
            return method(tensor, *arguments, **options)

        return read

    def copying(self, method):
        """A tensor is copied to the host only where that is spelt out: `world.device()` is the CPU here too."""

        def copy(tensor, *arguments, **options):
            result = method(tensor, *arguments, **options)
            named = [each for each in (*arguments, options.get("device")) if isinstance(each, str)]
            if (method.__name__ == "cpu" or "cpu" in named) and not self._is_on_host(tensor):
                result = result.clone()
                self.record.append(Copy(_caller()))
                self._keep_on_host(result, len(self.record) - 1)
                if not options.get("non_blocking"):
                    self._read(result)
            return result

        return copy

    def synchronize(self, *arguments):
        self.record.append(Synchronize(_caller()))

    def _is_on_host(self, tensor):
        return tensor.untyped_storage()._cdata in self._on_host

    def _keep_on_host(self, tensor, copy=None):
        self._on_host[tensor.untyped_storage()._cdata] = tensor.untyped_storage(), copy

    def _read(self, tensor):
        if self._is_on_host(tensor):
            if (copy := self._on_host[tensor.untyped_storage()._cdata][1]) is not None:
                self.record.append(Read(copy, _caller()))
                self._keep_on_host(tensor)
        elif not (where := _caller()).startswith(_READS_ON_A_CPU_ALONE):
            self.record += [Copy(where), Read(len(self.record), where)]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, inputs = operator(*args, **kwargs or {}), tensors_in(args, kwargs)
        name = operator.overloadpacket.__name__
        if (
            operator.namespace == "c10d"
            or operator.is_view
            or any(word in name for word in ("empty", "view", "scalar_dense"))
        ):
            return result
        if inputs and all(map(self._is_on_host, inputs)):
            for tensor in inputs:
                self._read(tensor)
            for tensor in tensors_in(result):
                self._keep_on_host(tensor)
        else:
            if not (self.record and isinstance(self.record[-1], Compute)):
                self.record.append(Compute([]))
            self.record[-1].operators.append(_cost(name, args, inputs, result))
        return result


def _cost(name, arguments, inputs, result):
    if name.rstrip("_") in ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm"):
        left, right = [tensor for tensor in tensors_in(arguments) if tensor.dim() > 1][-2:]
        return 2 * left.numel() * right.shape[-1], _bytes(arguments, result)
    if "flash_attention" in name:
        is_backward = "backward" in name
        queries, keys = inputs[is_backward : is_backward + 2]
        is_causal = any(each is True for each in arguments)
        return (10 if is_backward else 4) * queries.numel() * keys.shape[-2] / (1 + is_causal), _bytes(inputs, result)
    if name in ("index", "index_select", "gather", "embedding"):
        return 0, 2 * _bytes(result)
    if name in ("index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_"):
        return 0, 3 * _bytes(inputs[1:])
    return 0, _bytes(arguments, result)


@contextmanager
def recording(record=None, compute=False):
    """Gives the list of this rank's events, which grows until the block ends. It may go on with an earlier one."""
    recorder = _Recorder([] if record is None else record)
    torch._dynamo.trace_rules.get_tensor_method()  # cached; made under the patches, it would lack torch's own methods
    with ExitStack() as patches:

        def wrap(owner, name, wrapper, *arguments):
            patches.enter_context(mock.patch.object(owner, name, wrapper(getattr(owner, name), *arguments)))

        for name, kind in METHODS.items():
            wrap(dist.ProcessGroup, name, recorder.calling, kind)
        wrap(dist, "batch_isend_irecv", recorder.batching)
        for name in READERS:
            wrap(torch.Tensor, name, recorder.reading)
        for name in ("cpu", "to"):
            wrap(torch.Tensor, name, recorder.copying)
        for owner in (cpu._CUDA, world):
            patches.enter_context(mock.patch.object(owner, "synchronize", recorder.synchronize))
        if compute:
            patches.enter_context(recorder)
        yield recorder.record


def of_all_ranks(record):
    """Call on every rank, once the recording has ended."""
    records = [None] * dist.get_world_size()
    dist.all_gather_object(records, record)
    return records
