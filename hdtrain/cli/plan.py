"""Checks a run's configuration and models its sizes and costs. It needs no GPU, builds no model and reads no data."""

import argparse
import json
import logging
import math
import re

from hdtrain.cli.arguments import add_config_arguments
from hdtrain.cli.plan_text import as_text
from hdtrain.config.compose import compose
from hdtrain.errors import require
from hdtrain.planner.proposal import propose
from hdtrain.planner.traffic import Hardware

log = logging.getLogger(__name__)

_RATES = {
    "tflops": "what one GPU sustains on matmuls",
    "node_bandwidth": "GB/s from one GPU, within a node",
    "network_bandwidth": "GB/s from one GPU, between nodes",
    "peak_tflops": "on the GPU's data sheet, for MFU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "as for hdtrain train")
    parser.add_argument("--gpus", type=int, metavar="N", help="default: the cluster's, or as few as are found to fit")
    parser.add_argument("--memory", metavar="GIB", help="of one GPU (default: cluster.gpu_memory, 80)")
    parser.add_argument("--document-length", type=int, metavar="TOKENS", help="default: one fills each sequence")
    parser.add_argument(
        "--mfu", type=float, metavar="SHARE", help="for days and GPU-hours (default: the modelled step's)"
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="layouts to list (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON, with all layouts that fit")
    group = parser.add_argument_group("assumed hardware, for the order of the layouts")
    group.add_argument("--node-gpus", type=int, metavar="N", help=f"cluster.gpus_per_node, or {Hardware.node_gpus}")
    for name, meaning in _RATES.items():
        default = getattr(Hardware, name)
        group.add_argument(_flag(name), type=float, default=default, metavar="N", help=f"{meaning} ({default:g})")


def run(options: argparse.Namespace) -> None:
    for name in ("gpus", "document_length", "top", "node_gpus", *_RATES):
        value = getattr(options, name)
        require(value is None or 0 < value < math.inf, f"{_flag(name)} is {value}, but must be above 0.")
    require(options.mfu is None or 0 < options.mfu <= 1, f"--mfu is {options.mfu}, but is a share, such as 0.4.")
    cluster = compose(options.overrides, config_dir=options.config_dir).cluster  # mistakes need not wait for torch
    gpus = options.gpus or (cluster.ranks if cluster.gpus_per_node else None)
    node_gpus = options.node_gpus or cluster.gpus_per_node or Hardware.node_gpus
    memory = cluster.gpu_memory if options.memory is None else _gib(options.memory)
    hardware = Hardware(memory, node_gpus, **{name: getattr(options, name) for name in _RATES})

    from hdtrain.training.budget import toy_budget_warnings
    from hdtrain.training.chain import resolve_chain
    from hdtrain.training.plugins import frozen_plan

    stages = resolve_chain(options.overrides, options.config_dir).stages
    for warning in toy_budget_warnings(stages, stages):
        log.warning("%s", warning)
    proposal = propose(stages, hardware, gpus, options.document_length, options.mfu, frozen_plan)
    print(json.dumps(proposal, indent=1) if options.json else as_text(proposal, options.top))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _gib(text: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+) ?(?:G|GB|GiB)?", text, re.IGNORECASE)
    size = float(match[1]) if match else 0
    require(size > 0, f"--memory is {text!r}. Give the GiB of one GPU, such as --memory 80.")
    return size
