"""The `hdtrain` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version

from hdtrain.cli import console
from hdtrain.cli.arguments import Parser
from hdtrain.errors import UserError

COMMANDS = {
    "train": "bring a run to the end of a stage",
    "trial": "train matched arms, and say whether streams pay",
    "plan": "sizes, costs and the layouts that fit; trains nothing",
    "submit": "send a run to Slurm",
    "prepare": "tokenise text into Megatron's indexed format",
    "add-tokens": "extend a model's tokenizer with the words of a file",
    "preview": "show a run's sequences as the model will get them",
    "rollback": "take a run back to a checkpoint, and skip the batches after it",
    "score": "log-probabilities of documents",
    "eval": "loss on your files, and lm-evaluation-harness tasks",
    "generate": "continue prompts",
    "export": "write a Hugging Face folder",
    "serve": "answer OpenAI's completion and chat requests",
    "probe": "measure what the streams do",
    "report": "compare runs on one HTML page",
    "bench": "measure speed and memory on this device",
    "doctor": "list versions, and check the kernels on this device",
}


def main(arguments: Sequence[str] | None = None) -> int:
    # torch.distributed.launch adds this flag; the same number is in the environment.
    launcher = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    launcher.add_argument("--local-rank", "--local_rank")
    _, arguments = launcher.parse_known_args(arguments)
    listing = "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
    top = Parser(
        prog="hdtrain",
        description=f"Continued pretraining with Hidden Decoding.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=version("hdtrain"))
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see hdtrain COMMAND --help")
    return run_command(top.parse_args(arguments[:1]).command, arguments[1:])


def run_command(name: str, arguments: Sequence[str], run: Callable[[argparse.Namespace], None] | None = None) -> int:
    """Returns the exit status. `run` takes the place of the command's own."""
    # Commands import torch only once they run, so that help and mistakes answer at once.
    command = import_module(f"hdtrain.cli.{name.replace('-', '_')}")
    parser = Parser(prog=f"hdtrain {name}", description=command.__doc__)
    command.add_arguments(parser)
    options = parser.parse_intermixed_args(arguments)
    console.set_up()
    try:
        parser.refuse_urls(options)
        return (run or command.run)(options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # else Python complains again at exit
        return 141
    except (UserError, OSError) as error:
        console.report_error(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
