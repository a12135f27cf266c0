"""Programs that use hdtrain as a library, each in its own process: python -m tests.run.api_programs NAME …"""

import logging
import os
import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

SMALL = [
    *("+stage=hd2", "train.progressive=false", "train.steps=3", "model.layers=2", "model.mirror_layers=1"),
    *("model.hidden=32", "model.head_dim=8", "data.seq_len=32", "data.valid_sequences=2"),
]
TEXTS = [f"the {n}th text of many" for n in range(200)]


def state_of_the_process():
    return {
        "torch": {name: getattr(torch, name) for name in ("tensor", "zeros", "ones", "empty", "empty_like")},
        "torch.cuda": {name: value for name, value in vars(torch.cuda).items() if callable(value)},
        "Tensor.type": vars(torch.Tensor).get("type"),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": [(each.handlers[:], each.level) for each in map(logging.getLogger, ("", "hdtrain", "megatron"))],
        "hidden modules": {name for name, module in sys.modules.items() if module is None},
        "limits": (torch.get_num_threads(), resource.getrlimit(resource.RLIMIT_NOFILE)),
        "random": torch.get_rng_state().tolist(),
        "ranks": dist.is_initialized(),
        "hooks": (sys.excepthook, torch.is_grad_enabled()),
        "threads": {each.name for each in threading.enumerate()} & {"data", "checkpoint", "heartbeat"},
    }


def scripted(x: torch.Tensor) -> torch.Tensor:
    return x + torch.zeros(2) + torch.ones(2)


def notebook(folder):
    # What these set when they are imported is their own affair.
    import torch._inductor.runtime.cache_dir_utils
    from transformers import PreTrainedModel, PreTrainedTokenizerFast  # noqa: F401

    torch._inductor.runtime.cache_dir_utils.cache_dir()
    before = state_of_the_process()

    import hdtrain

    class CtrlC(hdtrain.Callback):
        def on_step(self, metrics):
            if metrics["step"] == 2:
                signal.raise_signal(signal.SIGINT)

    def assert_unchanged():
        after = state_of_the_process()
        changes = {name: (before[name], after[name]) for name in before if before[name] != after[name]}
        assert not changes, changes

    hdtrain.load  # noqa: B018
    assert_unchanged()
    stopped = hdtrain.train([*SMALL, f"run.dir={folder}"], data=TEXTS, callbacks=[CtrlC()])
    assert not stopped.finished and stopped.checkpoint.name == "step_0000002" and len(stopped.metrics) == 2
    assert_unchanged()
    result = hdtrain.train([*SMALL, f"run.dir={folder}"], data=iter(TEXTS))
    assert result.finished and [line["step"] for line in result.metrics] == [1, 2, 3]
    assert len(hdtrain.load(result.checkpoint).generate(["the"], max_new_tokens=2)) == 1
    hdtrain.export(result.checkpoint, f"{folder}/export")
    assert_unchanged()
    assert torch.jit.script(scripted)(torch.ones(2)).tolist() == [2, 2]


def twice_on_ranks(folder):
    """In two layouts; then in process groups that the program made itself."""
    import hdtrain

    class Ranks(hdtrain.Callback):
        every_rank = True

        def on_save(self, checkpoint):
            Path(folder, f"{checkpoint.parent.parent.name}-{dist.get_rank()}").touch()

    def last_loss(name, *layout):
        result = hdtrain.train([*SMALL, f"run.dir={folder}/{name}", *layout], data=TEXTS, callbacks=[Ranks()])
        return result.metrics[-1]["loss"]

    losses = [last_loss("tp", "parallel.tp=2"), last_loss("pp", "parallel.pp=2")]
    assert not dist.is_initialized()
    if os.environ["RANK"] == "0":
        hdtrain.export(f"{folder}/tp/hd2", f"{folder}/export")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=2)
    losses.append(last_loss("dp"))
    dist.barrier()
    assert max(losses) - min(losses) < 1e-4, losses


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
