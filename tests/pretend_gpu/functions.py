"""The Python side: `device` arguments, moves between host and device, and what a tensor says of itself."""

from types import FunctionType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _device

from tests.pretend_gpu.memory import (
    GPU,
    DeviceMistake,
    is_on_device,
    names_the_gpu,
    put_on_device,
    sending_to,
    tensors,
)

HOST = torch.device("cpu")
ATTRIBUTES = {
    Tensor.device.__get__: GPU,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: GPU.index,
}
HOST_ONLY = {
    Tensor.numpy: f"can't convert {GPU} device type tensor to numpy",
    Tensor.__array__: f"can't convert {GPU} device type tensor to numpy",
    Tensor.pin_memory: "only dense CPU tensors can be pinned",
}
FROM_PYTHON_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_parse_to = torch._C._nn._parse_to


def _move(tensor, device, dtype=None, copy=False, memory_format=None):
    to_device = is_on_device(tensor) if device is None else names_the_gpu(device)
    crossing = to_device != is_on_device(tensor)
    with sending_to(to_device, to_device):
        options = {"copy": copy or crossing, "memory_format": memory_format or torch.preserve_format}
        return tensor.to(HOST if to_device else device, dtype, **options)


def _to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = GPU if is_on_device(arguments[0]) else arguments[0].device, arguments[0].dtype, *arguments[1:]
    if arguments and type(arguments[0]) is int:
        arguments = GPU, *arguments[1:]
    if type(options.get("device")) is int:
        options["device"] = GPU
    device, dtype, _, memory_format = _parse_to(*arguments, **options)
    return _move(tensor, device, dtype, copy, memory_format)


MOVES = {
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: lambda tensor, device=None, non_blocking=False: _move(tensor, GPU),
    Tensor.cpu: lambda tensor: _move(tensor, HOST),
}


class DeviceFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in MOVES:
            return MOVES[function](*args, **kwargs)
        if function in (torch.device, _parse_to):
            if args and type(args[0]) is int:
                return GPU if function is torch.device else function(GPU, *args[1:], **kwargs)
            return function(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and is_on_device(args[0]):
            if function in ATTRIBUTES:
                return ATTRIBUTES[function]
            if function in HOST_ONLY and not kwargs.get("force"):
                raise DeviceMistake(HOST_ONLY[function])
            if function is Tensor.type and len(args) == 1 and not kwargs:
                return torch.empty(0, dtype=args[0].dtype).type().replace("torch.", "torch.cuda.")
            if function is Tensor.__deepcopy__:
                return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        if function is Tensor.pin_memory:
            return args[0].clone()
        if function == Tensor.grad.__set__ and len(set(map(is_on_device, tensors(args)))) > 1:
            raise DeviceMistake("assigned grad has data located on a different device")
        if isinstance(function, FunctionType) and (
            function.__module__ != "torch._tensor" or function is Tensor.backward
        ):
            with self:  # torch would switch this mode off for all that such a function calls
                return redispatch_function(function, types, args, kwargs)
        return _call(function, args, kwargs)


def _call(function, args, kwargs):
    device = kwargs.get("device")
    if device is None and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE  # of `with torch.device(…)`
    if function in (torch.as_tensor, torch.asarray) and isinstance(args[0], Tensor):
        return _move(args[0], device, kwargs.get("dtype"))
    named = None if device is None else names_the_gpu(device)
    on_device = any(map(is_on_device, tensors(args, kwargs))) if named is None else named
    if named:
        kwargs["device"] = HOST
    kwargs.pop("pin_memory", None)
    generator = kwargs.get("generator")
    if generator is not None and names_the_gpu(generator.device) != on_device:
        raise DeviceMistake(f"Expected a '{'cuda' if on_device else 'cpu'}' device type for generator")
    with sending_to(named, on_device):
        result = function(*args, **kwargs)
        if on_device and function in FROM_PYTHON_VALUES:
            return put_on_device(result if function is torch.tensor else result.clone())
    return result
