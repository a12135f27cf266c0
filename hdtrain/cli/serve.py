"""Serves a model through OpenAI's routes for models, completions and chat."""

import argparse
import logging
import os
import shlex
import threading

from hdtrain.cli.arguments import add_kernel_arguments, kernel_choice
from hdtrain.errors import require

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a stage, checkpoint or Hugging Face folder, or a hub name")
    add("--host", default="127.0.0.1", metavar="H", help="default: 127.0.0.1, this machine alone")
    add("--port", type=int, default=8000, metavar="P", help="default: 8000; 0 takes a free one")
    add("--api-key", metavar="KEY", help="that requests must bring (default: $HDTRAIN_API_KEY)")
    add("--served-model-name", metavar="NAME", help="what requests call the model (default: MODEL)")
    add("--max-model-len", type=int, metavar="N", help="tokens of prompt and completion (default: the model's context)")
    add("--dtype", choices=("fp32", "bf16"), help="default: bf16 on CUDA, fp32 on a CPU; under vLLM, its own choice")
    add("--engine", choices=("hdtrain", "vllm"), default="hdtrain", help="vllm hands over to `vllm serve`")
    add("--vllm-args", type=shlex.split, default=[], metavar="ARGS", help="such as --vllm-args='-tp 2'")
    add_kernel_arguments(parser, transformer_engine=False)


def run(options: argparse.Namespace) -> int:
    from hdtrain.serving.handover import find_vllm, run_vllm
    from hdtrain.serving.listening import base_url, listen

    api_key = os.environ.get("HDTRAIN_API_KEY") if options.api_key is None else options.api_key
    require(api_key is None or api_key.strip(), "The API key is empty. Give one, or unset HDTRAIN_API_KEY.")
    api_key, name, length = (
        api_key and api_key.strip(),
        options.served_model_name or options.model,
        options.max_model_len,
    )
    require(length is None or length > 1, f"--max-model-len is {length}, but must be above 1.")
    require(options.engine == "vllm" or not options.vllm_args, "--vllm-args needs --engine vllm.")
    require(
        options.engine != "vllm" or options.attention == "auto",
        "vLLM has kernels of its own, so --attention does not apply. Choose one with --vllm-args.",
    )
    vllm = find_vllm() if options.engine == "vllm" else None

    with listen(options.host, options.port, api_key) as listener:
        url, port = base_url(listener), listener.getsockname()[1]
        if vllm is None:
            from aiohttp import web

            from hdtrain.inference.model import Model
            from hdtrain.serving.app import Routes
            from hdtrain.serving.engine import Engine
            from hdtrain.stored import open_finished

            threading.stack_size(2**24)  # whatever `ulimit -s` is, far more than a schema's trial has
            model = Model(open_finished(options.model), dtype=options.dtype, kernels=kernel_choice(options))
            application = Routes(Engine(model, length), name, api_key).application()
            log.info("Serving %s at %s", name, url)
            web.run_app(application, sock=listener, print=None, handler_cancellation=True, shutdown_timeout=1)
            return 0

    dtype = {"fp32": "float32", "bf16": "bfloat16", None: None}[options.dtype]
    flags = {"host": options.host, "port": port, "served-model-name": name, "max-model-len": length, "dtype": dtype}
    arguments = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    log.info("vLLM will serve %s at %s", name, url)
    return run_vllm(vllm, options.model, options.dtype, [*arguments, *options.vllm_args], api_key)
