"""The plug-in in vLLM's own CUDA build, on the null GPU. It shows that the calls are taken, and no value."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.serving.test_vllm import CASES, NO_WINDOW, SHARED, Case, export_of, family
from tests.stack.conftest import ON_THE_NULL_GPU
from tests.stack.support import bash
from tests.support.commands import ROOT
from tests.support.selection import selected_parameters

pytestmark = pytest.mark.stack

GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [2, 8]}}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "moe_intermediate_size": 128}
ON_A_GPU = {
    "shared": Case(family("qwen3_moe", 1, head_dim=64), hd=SHARED, options=GRAPHS),
    "separate": Case(family("llama", 0, head_dim=64), hd=NO_WINDOW, options=GRAPHS),
    "latent, fp8": Case(family("deepseek_v3", 0, **LATENT), hd=NO_WINDOW, options={"quantization": "fp8"}),
    "mamba": replace(CASES["mamba"], options={}),
    "gemma 4": Case(family("gemma4_text", head_dim=256, global_head_dim=512), hd=SHARED),
    "deltanet": replace(CASES["shared, deltanet"], options={}),
}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    install = f"{sys.executable} -m venv {folder} && .ci/uv pip install --quiet --python {folder} ./vllm-plugin"
    bash(install, cwd=ROOT, PIP_FIND_LINKS="")  # a CPU build of torch among local wheels would be preferred
    yield folder
    shutil.rmtree(folder)


def confined(environment, script, *arguments, **variables):
    """With no network but its own loopback, and no usage statistics."""
    variables |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": f"{environment}/bin:{os.environ['PATH']}"}
    command = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", "python"]
    subprocess.run([*command, Path(__file__).with_name(script), *arguments], env=os.environ | variables, check=True)


@pytest.fixture(scope="module")
def results(request, environment, tmp_path_factory):
    root, launch = tmp_path_factory.mktemp("null-gpu"), {}
    for name in dict.fromkeys(each["name"] for each in selected_parameters(request) if "name" in each):
        folder, case = root / str(len(launch)), ON_A_GPU[name]
        launch[name] = {"model": str(export_of(case, folder)), "result": f"{folder}.json", "options": case.options}
    (root / "cases.json").write_text(json.dumps(list(launch.values())))
    null_gpu = json.loads(subprocess.check_output([environment / "bin/python", "-c", ON_THE_NULL_GPU, root], cwd=ROOT))
    # FlashInfer's sampler would be built with nvcc.
    own = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_CACHE_ROOT": str(root)}
    confined(environment, "vllm_steps.py", root / "cases.json", **null_gpu, **own)
    return {name: json.loads(Path(each["result"]).read_text()) for name, each in launch.items()}


@pytest.mark.parametrize("name", ON_A_GPU)
def test_the_gpu_runner_starts_and_takes_steps(results, name):
    result = results[name]
    assert "error" not in result, result["error"]
    assert result["runner"] == "vllm.v1.worker.gpu.model_runner"
    if name == "separate":  # a graph of 8 tokens has 32 rows in the layer that crosses streams
        assert (result["graph_rows"], result["shares_metadata"]) == ([8, 32], [False])


def test_the_kernel_for_latents_gives_the_values_of_the_cpus(environment):
    # With no device named at all, vLLM would put a placeholder in Triton's place.
    confined(environment, "vllm_latents.py", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
