"""The GPUs and machines that a plan assumes."""

import re
from dataclasses import dataclass, replace

from hdtrain.config.cluster import ClusterConfig
from hdtrain.errors import require
from hdtrain.partition.cards import data_sheet_tflops

GIB = 2**30
REACHED_BANDWIDTH = 0.9  # the share of the data sheet's that a kernel gets


@dataclass(frozen=True)
class Hardware:
    """The defaults are round figures for H100 nodes with one 400 Gb/s port for each GPU."""

    memory_gib: float = 80.0
    node_gpus: int = 8
    tflops: float = 700.0  # sustained, on large matmuls
    node_bandwidth: float = 300.0  # gigabytes a second from one GPU, within a node
    network_bandwidth: float = 40.0  # and between nodes
    peak_tflops: float = 989.0  # on the data sheet, which MFU is a share of
    host_bandwidth: float = 50.0  # and to or from its host
    host_memory_gib: float | None = None  # of a node; None is enough
    memory_bandwidth: float = 3350.0  # gigabytes a second within one GPU, on the data sheet
    attention_share: float = 0.47  # of `tflops`, for flash-attn 2
    launch_microseconds: float = 60.0  # of the host for a kernel: twice a fast core's, which had no real driver

    def memory_seconds(self, moved: float) -> float:
        return moved / (1e9 * REACHED_BANDWIDTH * self.memory_bandwidth)

    def seconds(self, sent: float, reach: int) -> float:
        """To send these bytes within a group that spreads over `reach` neighbouring ranks."""
        return sent / (1e9 * (self.node_bandwidth if reach <= self.node_gpus else self.network_bandwidth))


def _card(
    name: str, memory_gib: float, bandwidth: float, tflops: float, attention: float, pcie: int, nvlink: float = 0
) -> Hardware:
    host, peak = {4: 25.0, 5: 50.0}[pcie], data_sheet_tflops(name)
    assert peak
    card = Hardware(memory_gib, 8, tflops, nvlink or host / 2, peak_tflops=peak, host_bandwidth=host)
    return replace(card, memory_bandwidth=bandwidth, attention_share=attention)


# Memory and its bandwidth are the data sheets'. The sustained rates and the links' are assumed.
CARDS = {
    "h100": Hardware(),
    "h200": _card("H200", 140, 4800, 700, 0.47, pcie=5, nvlink=300),
    "h20": _card("H20", 96, 4000, 130, 0.8, pcie=5, nvlink=300),
    "b200": _card("B200", 179, 8000, 1400, 0.47, pcie=5, nvlink=600),
    "a100": _card("A100", 80, 2039, 250, 0.8, pcie=4, nvlink=200),
    "a100-40gb": _card("A100", 40, 1555, 250, 0.8, pcie=4, nvlink=200),
    "l40s": _card("L40S", 45, 864, 220, 0.8, pcie=4),
    "l4": _card("L4", 22.5, 300, 60, 0.8, pcie=4),
    "a6000": _card("RTX A6000", 48, 768, 120, 0.8, pcie=4),
    "rtx3090": _card("RTX 3090", 24, 936, 65, 0.8, pcie=4),
    "rtx4090": _card("RTX 4090", 24, 1008, 150, 0.8, pcie=4),
    "rtx5090": _card("RTX 5090", 32, 1792, 190, 0.8, pcie=5),
}


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|80gb|[\W_]", "", name.lower())


def find_card(name: str) -> Hardware | None:
    """However it is spelt, such as RTX 4090 or A100-80GB."""
    return next((card for known, card in CARDS.items() if _plain(known) == _plain(name)), None)


def hardware_of(cluster: ClusterConfig, card_name: str | None = None) -> Hardware:
    """The named card, or else that of cluster.gpu_type. A cluster.gpu_memory that was set wins over the latter's."""
    card = find_card(card_name or cluster.gpu_type or "")
    require(
        card or not card_name,
        f"--gpu is {card_name!r}. Choose from: {', '.join(CARDS)}. For another, give --memory and --tflops.",
    )
    hardware = card or Hardware()
    if not card_name and cluster.gpu_memory != ClusterConfig.gpu_memory:
        hardware = replace(hardware, memory_gib=cluster.gpu_memory)
    node_gpus = cluster.gpus_per_node or hardware.node_gpus
    return replace(hardware, node_gpus=node_gpus, host_memory_gib=_slurm_gib(cluster.memory or ""))


def _slurm_gib(memory: str) -> float | None:
    """Slurm takes a bare number for MiB, and 0 for all that a node has."""
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", memory.upper())
    return (int(match[1]) * 1024.0 ** ("KMGT".index(match[2] or "M") - 2) or None) if match else None
