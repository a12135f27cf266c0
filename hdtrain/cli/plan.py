"""Checks a run's configuration and models its sizes and costs. It needs no GPU and no text, and builds no model."""

import argparse
import json
import logging
import math
import re
from dataclasses import replace

from hdtrain.cli.arguments import add_config_arguments
from hdtrain.cli.plan_text import as_text
from hdtrain.config.compose import compose
from hdtrain.errors import require
from hdtrain.planner.hardware import CARDS, Hardware, hardware_of
from hdtrain.planner.proposal import propose

log = logging.getLogger(__name__)

_RATES = {
    "tflops": "what one GPU sustains on large matmuls",
    "node_bandwidth": "GB/s from one GPU, within a node",
    "network_bandwidth": "GB/s from one GPU, between nodes",
    "host_bandwidth": "GB/s between a GPU and its host, for optim.offload",
    "memory_bandwidth": "GB/s within one GPU, on its data sheet",
    "launch_microseconds": "that the host takes for each kernel",
    "peak_tflops": "on the GPU's data sheet, for MFU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "as for hdtrain train")
    parser.add_argument("--gpus", type=int, metavar="N", help="default: the cluster's, or as few as are found to fit")
    parser.add_argument("--gpu", metavar="NAME", help=f"{', '.join(CARDS)} (default: cluster.gpu_type, or h100)")
    parser.add_argument("--memory", metavar="GIB", help="of one GPU (default: the card's, or cluster.gpu_memory)")
    parser.add_argument("--host-memory", metavar="GIB", help="of one node (default: cluster.memory, or enough)")
    parser.add_argument("--price", type=float, metavar="N", help="of one GPU for an hour, in any currency")
    parser.add_argument("--document-length", type=int, metavar="TOKENS", help="default: one fills each sequence")
    parser.add_argument(
        "--mfu", type=float, metavar="SHARE", help="for days and GPU-hours (default: each modelled step's)"
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="layouts to list (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON, with all layouts that fit")
    group = parser.add_argument_group("assumed hardware")
    group.add_argument("--node-gpus", type=int, metavar="N", help=f"cluster.gpus_per_node, or {Hardware.node_gpus}")
    for name, meaning in _RATES.items():
        group.add_argument(_flag(name), type=float, metavar="N", help=f"{meaning} (h100: {getattr(Hardware, name):g})")


def run(options: argparse.Namespace) -> None:
    for name in ("gpus", "document_length", "top", "node_gpus", "price", *_RATES):
        value = getattr(options, name)
        require(value is None or 0 < value < math.inf, f"{_flag(name)} is {value}, but must be above 0.")
    require(options.mfu is None or 0 < options.mfu <= 1, f"--mfu is {options.mfu}, but is a share, such as 0.4.")
    cluster = compose(options.overrides, config_dir=options.config_dir).cluster  # mistakes need not wait for torch
    gpus = options.gpus or (cluster.ranks if cluster.gpus_per_node else None)
    given = {name: getattr(options, name) for name in ("node_gpus", *_RATES)}
    given |= {f"{name}_gib": _gib(name, getattr(options, name)) for name in ("memory", "host_memory")}
    hardware = replace(hardware_of(cluster, options.gpu), **{name: value for name, value in given.items() if value})

    from hdtrain.run.chain import has_text, resolve_chain
    from hdtrain.training.plugins import reference_plan

    chain = resolve_chain(options.overrides, options.config_dir)
    for config in {repr(each.data): each for each in chain.stages}.values():
        has_text(config)  # refuses unfinished shards, also where no choice needed the text
    for choice in chain.choices:
        log.info("%s", choice)
    proposal = propose(
        chain.stages, hardware, gpus, options.document_length, options.mfu, reference_plan, options.price
    )
    print(json.dumps(proposal, indent=1) if options.json else as_text(proposal, options.top))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _gib(name: str, text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d*\.?\d+) ?(?:G|GB|GiB)?", text, re.IGNORECASE)
    size = float(match[1]) if match else 0
    whose = "one GPU" if name == "memory" else "one node"
    require(size > 0, f"{_flag(name)} is {text!r}. Give the GiB of {whose}, such as {_flag(name)} 80.")
    return size
