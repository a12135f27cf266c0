"""Builds the host code of flash-attn 2, which checks the arguments: python -m tests.stack.flash2_host SOURCE FOLDER

Its kernels would take hours to compile, so the functions that launch them do nothing.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

from tests.null_gpu.build import SITE

LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "torch_python")


def build(source, host_code, target):
    folders = [*cpp_extension.include_paths(), *SITE.glob("nvidia/*/include"), sysconfig.get_path("include")]
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    folders += [toolkit, toolkit / "cccl", source / "csrc/cutlass/include", host_code.parent / "src"]
    # Its own build asks for C++17, which torch's headers refuse from 2.14 on.
    flags = ["-std=c++20", "-O0", "-w", "-fPIC", f"-DTORCH_EXTENSION_NAME={target.stem}"]
    compiled, launchers = target.with_suffix(".o"), target.with_suffix(".c")
    subprocess.check_call(["g++", "-c", *flags, *(f"-I{folder}" for folder in folders), host_code, "-o", compiled])
    missing = subprocess.check_output(["nm", "--undefined-only", "--just-symbols", compiled], text=True).split()
    launchers.write_text("".join(f"void {name}() {{}}\n" for name in missing if "run_mha" in name))
    links = [f"-L{SITE / 'torch/lib'}", *(f"-l{name}" for name in LIBRARIES)]
    subprocess.check_call(["gcc", "-shared", "-fPIC", compiled, launchers, *links, "-lstdc++", "-o", target])


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    shutil.copytree(source / "flash_attn", folder / "flash_attn", ignore=shutil.ignore_patterns("cute"))
    build(source, source / "csrc/flash_attn/flash_api.cpp", folder / "flash_attn_2_cuda.so")
