"""The kernels that the pretend device launches, with the bytes and FLOPs of each, and the host's waits for it."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from tests.pretend_gpu.memory import DeviceMistake, tensors

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.mv, aten._grouped_mm}
NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten._local_scalar_dense, aten.set_, aten._has_compatible_shallow_copy_type),
}
WRITE_ONLY = {aten.zero_, aten.fill_, aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones}
GATHERS = {aten.index, aten.index_select, aten.gather, aten.embedding}
SCATTERS = {aten.scatter_, aten.scatter_add_, aten.index_add_, aten.index_put_}
REDUCTIONS = {aten.sum, aten.mean, aten.amax}
# Operators that take several kernels on CUDA. A radix sort has one for each byte of its keys, and three more.
KERNELS_IN = {aten.sort: 7, aten.topk: 2, aten._grouped_mm: 2}
# For the forward and the backward operator: the places of q and cu_seqlens, and the products for each pair of rows.
ATTENTION = {
    aten._flash_attention_forward: (0, 3, 2),
    aten._flash_attention_backward: (1, 6, 5),
    aten._cudnn_attention_forward: (0, 4, 2),
    aten._cudnn_attention_backward: (1, 9, 5),
}
LONGEST_ROW_ON_CHIP = 2**14


@dataclass(frozen=True)
class Launch:
    kind: str  # products, attention or other
    name: str
    bytes: int
    flops: int = 0
    kernels: int = 1


@dataclass
class Ledger:
    launches: list = field(default_factory=list)
    waits: list = field(default_factory=list)

    @property
    def kernels(self):
        return sum(launch.kernels for launch in self.launches)


_open = []  # ledgers
_fused = []  # while a compiled function runs: its operators


@contextmanager
def recording():
    _open.append(Ledger())
    try:
        yield _open[-1]
    finally:
        _open.pop()


def launch(*args, **kwargs):
    for ledger in _open:
        ledger.launches.append(Launch(*args, **kwargs))


def wait(reason):
    if _fused:
        raise DeviceMistake(f"A compiled function waits for the device: {reason}")
    for ledger in _open:
        ledger.waits.append(reason)


@contextmanager
def as_one_kernel():
    """Nothing inside is entered. It gives the operators that ran, each with its arguments."""
    _fused.append([])
    try:
        yield _fused[-1]
    finally:
        _fused.pop()


def size_of(*nested):
    """In bytes. A broadcast dimension is read once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors(nested)
    )


def written(op, args, kwargs):
    parameters = op._schema.arguments
    values = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    return tensors([values.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write])


def operator(op, args, kwargs, result):
    kind = op.overloadpacket
    if _fused:
        _fused[-1].append((kind, args))
    elif not _open or op.is_view or kind in NO_KERNEL:
        return
    elif kind in ATTENTION:
        launch("attention", kind.__name__, size_of(args, result), _attention_flops(kind, args, kwargs))
    elif kind in PRODUCTS:
        left, right = args[:2] if kind is aten._grouped_mm else tensors(args)[-2:]
        flops = 2 * left.numel() * (right.shape[-1] if right.dim() > 1 else 1)
        launch("products", kind.__name__, size_of(args, result), flops, KERNELS_IN.get(kind, 1))
    else:
        launch("other", kind.__name__, _bytes_moved(kind, args, result), kernels=KERNELS_IN.get(kind, 1))


def _bytes_moved(kind, args, result):
    if kind in WRITE_ONLY:
        return size_of(result)
    if kind in GATHERS:  # a row that is read again comes from the cache
        return min(size_of(args[0]), size_of(result)) + size_of(args[1:], result)
    if kind in SCATTERS:
        return size_of(args[1:]) + 2 * min(size_of(args[1:]), size_of(result))
    return size_of(args[1:] if kind is aten.copy_ else args, result)


def _attention_flops(kind, args, kwargs):
    """As if the documents were equally long: their lengths are on the device."""
    q_at, offsets_at, products = ATTENTION[kind]
    (rows, heads, size), documents = args[q_at].shape, len(args[offsets_at]) - 1
    length, left = rows // documents, kwargs.get("window_size_left", -1)
    reach = length if left < 0 else min(length, left + 1)
    return 2 * products * heads * size * documents * (reach * (reach + 1) // 2 + (length - reach) * reach)


def compiled_function(name, inputs, outputs, operators):
    """One kernel that reads each input and writes each output once, with Inductor's two exceptions.

    A sum over the rows is a kernel of its own that reads its operands again, and a second that adds the partial sums.
    A row too long to stay on the chip is read once for each reduction over it.
    """
    inputs, reductions = tensors(inputs), [args for kind, args in operators if kind in REDUCTIONS]
    given = {tensor.untyped_storage()._cdata for tensor in inputs}
    outputs = [tensor for tensor in tensors(outputs) if tensor.untyped_storage()._cdata not in given]
    long_rows = sum(x.shape[-1] > LONGEST_ROW_ON_CHIP and 0 not in dims for x, dims, *_ in reductions)
    launch("other", name, max(1, long_rows) * size_of(inputs) + size_of(outputs))
    for _, dims, *_ in reductions:
        if 0 in dims:
            launch("other", name, sum(sorted(map(size_of, inputs))[-2:]), kernels=2)
