"""Programs that use hdtrain as a library, each in its own process: python -m tests.run.api_programs NAME …"""

import atexit
import logging
import os
import resource
import signal
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import hydra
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
        "hooks": sys.excepthook,
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), os.getcwd()),
        "matmuls": (torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision),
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
    with hydra.initialize(version_base=None):  # as in a program's own @hydra.main
        result = hdtrain.train([*SMALL, f"run.dir={folder}"], config_dir=folder, data=iter(TEXTS))
        assert hydra.compose(overrides=["+own=1"]).own == 1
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


def failing(hook, step, error, rank=0):
    """A callback that raises `error` on one rank, in a hook of that step."""
    import hdtrain

    def reach(name, at):
        if (name, at, dist.get_rank()) == (hook, step, rank):
            raise error

    class Fails(hdtrain.Callback):
        every_rank = True

        def on_stage_start(self):
            self.stage.model[0].register_forward_hook(lambda *unused: reach("in_forward", self.stage.step + 1))
            reach("on_stage_start", self.stage.step)

        @contextmanager
        def during_step(self, step):
            reach("before_step", step)
            yield
            reach("after_step", step)

        def on_step(self, metrics):
            reach("on_step", metrics["step"])

        def on_validation(self, metrics):
            reach("on_validation", metrics["step"])

        def on_stage_end(self, failed):
            reach("on_stage_end", self.stage.step)

    return Fails()


def errors_on_ranks(folder):
    """The later ones in a process group that the program made itself."""
    import pytest
    from tqdm import tqdm

    import hdtrain
    from hdtrain.run import heartbeat

    class Slow(hdtrain.Callback):
        def on_stage_end(self, failed):
            time.sleep(heartbeat.GRACE_SECONDS + 1)

    class Exports(hdtrain.Callback):
        def on_save(self, checkpoint):
            hdtrain.export(checkpoint, f"{folder}/export", check=False, overwrite=True)
            hdtrain.load(checkpoint).score(["a text"])

    def train(name, *callbacks, data=TEXTS):
        return hdtrain.train([*SMALL, "train.steps=5", f"run.dir={folder}/{name}"], data=data, callbacks=callbacks)

    def state():
        counts = {"groups": len(dist.distributed_c10d._world.pg_map), "exit hooks": atexit._ncallbacks()}
        return state_of_the_process() | counts

    def fails(error, saved, *callbacks, **arguments):
        before = state()
        with pytest.raises(error):
            train("disturbed", *callbacks, **arguments)
        changed = {name: (before[name], value) for name, value in state().items() if value != before[name]}
        assert not changed, changed
        assert max(Path(folder, "disturbed/hd2").glob("step_*")).name == f"step_000000{saved}"

    tqdm(disable=True)  # the first bar adds an exit hook, and either rank may be the one that tokenises
    train("whole", Exports())
    fails(KeyError, 1, failing("on_step", 1, KeyError("mine")), Slow())
    fails(SystemExit, 2, failing("before_step", 3, SystemExit(0), rank=1))
    fails(ZeroDivisionError, 2, data=(1 / 0 for _ in TEXTS))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=2)
    fails(hdtrain.UserError, 3, failing("after_step", 3, hdtrain.UserError("mine"), rank=1))
    fails(OSError, 3, failing("in_forward", 4, OSError("on all ranks"), rank=dist.get_rank()))
    fails(KeyboardInterrupt, 5, failing("on_stage_end", 5, KeyboardInterrupt()))
    assert train("disturbed").finished
    dist.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
