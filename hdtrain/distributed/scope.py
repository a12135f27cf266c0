"""The settings under which Megatron is imported and run. It imports nothing of Megatron, so that it can go first."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from hdtrain import work_queues
from hdtrain.distributed.libraries import unusable_modules


@contextmanager
def megatron_scope() -> Iterator[None]:
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        # Megatron warns at import, and again at every build, about each optional library that is missing.
        warnings.filterwarnings("ignore", module=r"megatron\.")
        if work_queues.reorders_launches():  # it gives this advice on any device
            warnings.filterwarnings("default", f".*{work_queues.VARIABLE}")
        warnings.filterwarnings("ignore", module=r"(cutlass|quack)\.")  # flash-attn 4, whenever it compiles
        warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+` is deprecated")  # Megatron's calls
        # In float32 a master weight is a view, and torch warns whenever a frozen one is found without a gradient.
        warnings.filterwarnings("ignore", r"The \.grad attribute of a Tensor that is not a leaf")
        for logger in map(logging.getLogger, ("megatron", "torch.utils.cpp_extension")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        for name in unusable_modules():
            if name in sys.modules:
                restore.callback(sys.modules.__setitem__, name, sys.modules[name])
            restore.callback(sys.modules.pop, name, None)
            sys.modules[name] = None  # type: ignore[assignment]
        yield
