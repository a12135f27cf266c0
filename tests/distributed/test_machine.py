"""What a rank needs of its machine: GPUs, file descriptors, an interface and a cache folder."""

import os
import resource
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hdtrain import process
from hdtrain.config.kernels import KernelChoice
from hdtrain.config.model import ModelConfig
from hdtrain.distributed import network, world
from hdtrain.doctor import inference
from hdtrain.errors import UserError
from hdtrain.fusion import compiler
from tests.support.commands import hdtrain, refusal, small_run


@pytest.mark.parametrize(
    ("environment", "overrides"),
    [({"SLURM_GPUS_ON_NODE": "8"}, []), ({"SLURM_JOB_GPUS": "0"}, []), ({}, ["cluster.gpus_per_node=4"])],
)
def test_a_job_that_asked_for_gpus_does_not_train_on_the_cpu(tmp_path, corpus, monkeypatch, environment, overrides):
    for name, value in {"SLURM_JOB_ID": "7", **environment}.items():
        monkeypatch.setenv(name, value)
    run = ["train", "+stage=hd1", *small_run(tmp_path / "run", corpus, "train.steps=1")]
    assert "This job asked for GPUs" in refusal(*run, *overrides) and not (tmp_path / "run").exists()
    hdtrain(*run, "cluster.gpus_per_node=0")


@pytest.fixture
def file_limit(monkeypatch):
    limits = [1024, 4096]
    monkeypatch.setattr(resource, "getrlimit", lambda kind: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", lambda kind, new: limits.__setitem__(slice(None), new))
    return limits


def test_the_limit_on_open_files_is_raised_or_named(file_limit):
    network.allow_sockets(3000)
    assert file_limit == [4096, 4096]
    with pytest.raises(UserError, match=r"needs 6,256 open files, but may have 4,096\. Raise `ulimit -Hn`"):
        network.allow_sockets(6000)


def test_megatron_makes_no_gloo_groups_of_its_own(one_rank):
    from megatron.core import parallel_state

    with pytest.raises(AssertionError, match="not initialized"):
        parallel_state.get_data_parallel_group_gloo()
    assert world.host_group() is not None


@pytest.mark.parametrize(("rank", "master_is", "given"), [(0, "127.0.1.1", None), (1, "192.0.2.1", None), (1, "", "x")])
def test_gloo_listens_where_the_first_node_is_reached(monkeypatch, rank, master_is, given):
    """The first node knows its own name as loopback. The network is made up, and no socket is opened."""
    interfaces = {"lo": "127.0.0.1", "eth0": "198.51.100.5", "ib0": "192.0.2.5"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(network, "_address_of", lambda host: master_is or "192.0.2.1")
    monkeypatch.setattr(network, "_own_address_towards", {"192.0.2.1": "192.0.2.5", "127.0.1.1": "127.0.0.1"}.get)
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "node0"} | ({"GLOO_SOCKET_IFNAME": given} if given else {}))
    store = dist.HashStore()
    store.set("hdtrain/master", "192.0.2.1")  # by the last rank
    network.choose_interface(store, rank, 3)
    assert os.environ["GLOO_SOCKET_IFNAME"] == (given or "ib0")


def test_the_route_to_this_machine_is_loopback(monkeypatch):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"})
    network.choose_interface(dist.HashStore(), 1, 2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"


@pytest.mark.parametrize("given", [{}, {"TORCHINDUCTOR_CACHE_DIR": "/mine", "TRITON_CACHE_DIR": "/also-mine"}])
def test_compiler_caches_belong_to_one_node_unless_the_user_chose(monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    compiler.keep_caches_on_this_node()
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert os.environ[name] == given[name] if given else socket.gethostname() in os.environ[name].split("/")


@pytest.mark.parametrize("is_a_command", [False, True])
def test_loading_on_cuda_moves_the_caches_only_in_a_command(monkeypatch, is_a_command):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(process, "is_ours", is_a_command)
    monkeypatch.setattr(inference, "available_backends", lambda *unused, **also_unused: {})
    choice = KernelChoice(startup_check=False)
    inference.generation_kernels(ModelConfig(), torch.device("cuda", 0), torch.bfloat16, choice)
    assert ("TRITON_CACHE_DIR" in os.environ) == is_a_command
