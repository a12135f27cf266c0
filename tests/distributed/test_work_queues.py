"""Every launcher sets CUDA_DEVICE_MAX_CONNECTIONS before torch is imported, with stand-ins for NVML and the driver."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from hdtrain import work_queues
from hdtrain.distributed.scope import megatron_scope

LIBRARY = """
#include <cstdlib>
extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** device) { *device = (void*)(1L << 40); return 0; }
int nvmlDeviceGetCudaComputeCapability(void* device, int* major, int*) {
    *major = device == (void*)(1L << 40) ? atoi(getenv("MAJOR")) : 0;
    return 0;
}
int cuDeviceGetCount(int*) { return atoi(getenv("DRIVER_STATUS")); }
}
"""
# It ends where torch would be imported, and so before anything could start the driver.
PROGRAM = """
import ctypes, json, os, runpy, sys

def watch(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(json.dumps(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")), flush=True)
        os._exit(0)

sys.addaudithook(watch)
if "DRIVER_STATUS" in os.environ:
    driver = ctypes.CDLL("libcuda.so.1")
"""
LAUNCHERS = {
    "torchrun": f"runpy.run_path({str(Path(__file__).parents[2] / 'launch/train.py')!r}, run_name='__main__')",
    "command": "sys.argv.insert(1, 'train'); runpy.run_module('hdtrain', run_name='__main__')",
    "trial": "sys.argv.insert(1, 'trial'); runpy.run_module('hdtrain', run_name='__main__')",
    "slurm": "runpy.run_module('hdtrain.cli.rank', run_name='__main__')",
    "python": "import hdtrain; hdtrain.train",
    "python, by an objective": "from hdtrain import Objective",
}
SLURM = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SLURM["SLURMD_NODENAME"] = "node1"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvidia")
    for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
        command = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, "-x", "c++", "-"]
        subprocess.run(command, input=LIBRARY, text=True, check=True)
    return folder


@pytest.mark.parametrize(
    ("launcher", "overrides", "environment", "expected"),
    [
        *((launcher, "parallel.tp=2", {}, "1") for launcher in LAUNCHERS),
        ("command", "parallel.ep=2", {}, None),
        ("command", "stages.hd4.parallel.tp=2", {}, "1"),
        ("command", "--multirun parallel.tp=1,2", {}, "1"),
        ("command", "parallel.tp=2", {"MAJOR": "10"}, None),
        ("command", "parallel.tp=2", {work_queues.VARIABLE: "32"}, "32"),
        ("python", "", {"WORLD_SIZE": "1"}, None),
        ("python", "", {"DRIVER_STATUS": "3"}, "1"),
        ("python", "", {"DRIVER_STATUS": "0"}, None),  # too late: it would only silence the warning
    ],
)
def test_the_value_when_torch_is_imported(libraries, launcher, overrides, environment, expected):
    inherited = {name: value for name, value in os.environ.items() if name != work_queues.VARIABLE}
    ranks = SLURM if launcher == "slurm" else {"WORLD_SIZE": "2"}
    environment = inherited | ranks | {"LD_LIBRARY_PATH": str(libraries), "MAJOR": "9"} | environment
    command = [sys.executable, "-c", PROGRAM + LAUNCHERS[launcher], "+stage=hd4", *overrides.split()]
    assert json.loads(subprocess.check_output(command, env=environment)) == expected


@pytest.mark.parametrize("is_hopper", [True, False])
def test_megatrons_warning_shows_where_it_is_true(is_hopper, monkeypatch):
    from megatron.core.tensor_parallel import layers

    linear = layers.linear_with_grad_accumulation_and_async_allreduce
    monkeypatch.delenv(work_queues.VARIABLE, raising=False)
    monkeypatch.setattr(work_queues, "reorders_launches", lambda: is_hopper)
    monkeypatch.setattr(linear, "warned", False)
    monkeypatch.setattr(layers.LinearWithGradAccumulationAndAsyncCommunication, "apply", lambda *arguments: None)
    with warnings.catch_warnings(record=True) as shown, megatron_scope():
        linear(None, None, None, gradient_accumulation_fusion=False, allreduce_dgrad=False, sequence_parallel=True)
    assert [work_queues.VARIABLE in str(each.message) for each in shown] == [True] * is_hopper
