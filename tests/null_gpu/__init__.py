"""A GPU that launches nothing, under which the real CUDA builds of torch and its libraries run all their host code.

    python -m tests.null_gpu torchrun launch/train.py +stage=hd4

What the host reads from the device is zero. docs/development.md says what that shows, and what it cannot.
"""

import os
from pathlib import Path

from tests.null_gpu.build import build_library


def environment(folder):
    """The variables that put a process, and all that it starts, on the null GPU. `folder` must be a throwaway."""
    here, library = Path(__file__).resolve().parent, build_library(folder)
    paths = filter(None, [here / "site", here.parents[1], os.environ.get("PYTHONPATH")])
    return {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        # Inductor folds constants on the device, so what it compiles here must never reach a real GPU.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "CUTE_DSL_CACHE_DIR": str(folder / "cute"),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(folder / "flash-attn"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
