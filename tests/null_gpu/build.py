"""Builds device.cpp against the CUDA libraries that torch has brought."""

import re
import subprocess
import sysconfig
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
CUDA = SITE / "nvidia/cu13"
REPLACED = ("cu13/lib/libcudart.so.13", "cu13/lib/libcublas.so.13", "cu13/lib/libcublasLt.so.13")
REPLACED += ("nccl/lib/libnccl.so.2",)
LEFT_REAL = {"ncclGetVersion", "ncclGetErrorString", "ncclGetLastError"}


def unsupported_reason():
    return None if (CUDA / "include/cuda.h").exists() else "needs a build of torch for CUDA 13"


def _function_names():
    """Only those that the installed libraries define: a symbol that is missing there must be missed here too."""
    names = set(re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text()))
    libraries = [SITE / "nvidia" / library for library in REPLACED]
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", *libraries], text=True)
    return names | set(re.findall(r" [TW] (_*(?:cuda|cublas|nccl)[A-Z]\w+)", symbols)) - LEFT_REAL


def build_library(folder):
    """Returns the library's path. It has the driver's name, so that `dlopen` finds it too."""
    successes, library = folder / "successes.cpp", folder / "libcuda.so.1"
    aliases = (f'[[gnu::weak, gnu::alias("success")]] long {name}();' for name in sorted(_function_names()))
    successes.write_text('extern "C" {\nstatic long success() { return 0; }\n' + "\n".join(aliases) + "}\n")
    # torch's CUDA headers lack crt/, and Triton's have it.
    headers = [f"-I{CUDA / 'include'}", f"-I{SITE / 'triton/backends/nvidia/include'}"]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *headers]
    subprocess.check_call(["g++", *flags, Path(__file__).with_name("device.cpp"), successes, "-o", library])
    return library
