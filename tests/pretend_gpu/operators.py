"""The dispatcher's side: CUDA's and NCCL's rules for each operator's arguments, and where its results go."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_gpu import kernels, runtime
from tests.pretend_gpu.memory import GPU, DeviceMistake, destination, is_on_device, put_on_device, tensors

aten = torch.ops.aten
CROSS_DEVICES = {aten.copy_, aten._foreach_copy_, aten.set_, aten.is_same_size, aten._has_compatible_shallow_copy_type}
TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_HOST_SCALARS = {aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_, aten.floor_divide}
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.mv, aten._grouped_mm}


class DeviceOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            given = tensors(args, kwargs)
            if operator.namespace == "c10d":
                _check_collective(operator, args, given)
                return operator(*args, **kwargs)
            reads_device = any(map(is_on_device, given))
            if reads_device:
                _check_devices(operator, args, kwargs)
            result = (kernels.STAND_INS.get(operator, operator) if reads_device else operator)(*args, **kwargs)

            implied = reads_device if given else destination.implied
            if implied if destination.named is None else destination.named:
                existing = {tensor.untyped_storage()._cdata for tensor in given}
                for tensor in tensors(result):
                    if tensor.untyped_storage()._cdata not in existing:
                        put_on_device(tensor)
            return result


def _check_devices(operator, args, kwargs):
    kind, strays = operator.overloadpacket, [tensor for tensor in tensors(args, kwargs) if not is_on_device(tensor)]
    if kind in PRODUCTS and not args[0].is_floating_point():
        raise DeviceMistake(f"{operator} is not implemented on CUDA for {args[0].dtype}")
    if kind in CROSS_DEVICES:
        return
    if kind in TAKE_HOST_INDICES and is_on_device(args[0]):
        strays = [tensor for tensor in tensors(args[2:]) if tensor.dim() and not is_on_device(tensor)]
    elif _takes_host_scalars(operator):
        written = [id(tensor) for tensor in _written(operator, args, kwargs)]
        strays = [tensor for tensor in strays if tensor.dim() or id(tensor) in written]
    if strays:
        shape = list(strays[0].shape)
        raise DeviceMistake(f"Expected all tensors to be on the same device, but {operator} got {GPU} and cpu {shape}")


def _takes_host_scalars(operator):
    if torch.Tag.pointwise in operator.tags or operator.overloadpacket in TAKE_HOST_SCALARS:
        return True
    # In inference mode, an operator that is made of others arrives here whole.
    return "foreach" in operator.name() or operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd")


def _written(operator, args, kwargs):
    parameters = operator._schema.arguments
    values = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    return tensors([values.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write])


def _check_collective(operator, args, given):
    group = dist.ProcessGroup.unbox(next(value for value in args if isinstance(value, torch.ScriptObject)))
    if group.group_name not in runtime.nccl_groups or operator.overloadpacket is torch.ops.c10d.barrier:
        return
    for tensor in given:
        if not is_on_device(tensor):
            raise DeviceMistake(f"No backend type associated with device type cpu, in NCCL's {operator}")
        if not tensor.is_contiguous():
            raise DeviceMistake(f"Tensors must be contiguous, in NCCL's {operator}")
