"""Megatron-core made ready for this machine. Import this package before any of Megatron's."""

import logging
import warnings

import torch

# Megatron warns at import, and again at every build, about each optional library that is missing.
warnings.filterwarnings("ignore", module=r"megatron\.")
warnings.filterwarnings("ignore", module=r"(cutlass|quack)\.")  # of flash-attn 4's code, whenever it compiles
warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+` is deprecated")  # Megatron's calls, not ours
for name in ("megatron", "torch.utils.cpp_extension"):
    logging.getLogger(name).setLevel(logging.ERROR)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from hdtrain.engine import libraries

    libraries.hide_unusable()
    if not torch.cuda.is_available():
        from hdtrain.engine import cpu

        cpu.adapt()
    from hdtrain.engine import versions

    versions.mend()
