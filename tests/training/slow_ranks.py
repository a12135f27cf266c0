"""One launch in which ranks are slow at chosen steps: python -m tests.training.slow_ranks FOLDER CORPUS LAYOUT …"""

import os
import socket
import sys
import time
from unittest import mock

import hdtrain
from hdtrain.data.loader.prefetch import Prefetcher
from hdtrain.distributed import world
from hdtrain.optim.optimizer import Optimizer
from tests.support.commands import small_run

PAUSE = 0.5
# A place's step is its index plus 2, as the first step warms up. Time between steps shows in the next one's line.
PLACES = ("data_time", "forward_time", "backward_time", "optimizer_time", "between")
STEPS = len(PLACES) + 2
FOR_GOOD = "for-good"


def slow_rank(place, ranks):
    return (PLACES.index(place) + 1) % ranks


def folder_name(layout):
    return layout.replace("=", "").replace(",", "-")


class Pauses(hdtrain.Callback):
    every_rank = True

    def on_stage_start(self):
        self._due = {place: at + 2 for at, place in enumerate(PLACES)}

        def after_forward(module, inputs, outputs):
            self.pause("forward_time")
            if (output := outputs[0] if isinstance(outputs, tuple) else outputs).requires_grad:
                output.register_hook(lambda gradient: self.pause("backward_time"))

        self.stage.model[0].layers[0].register_forward_hook(after_forward)

    def on_step(self, metrics):
        self.pause("between", metrics["step"])

    def pause(self, place, step=None):
        is_due = self._due.get(place) == (step or self.stage.step + 1)
        if is_due and int(os.environ["RANK"]) == slow_rank(place, world.size()):
            del self._due[place]
            time.sleep(PAUSE)


class PausesForGood(Pauses):
    def pause(self, place, step=None):
        if place == "optimizer_time" and os.environ["RANK"] == "1":
            time.sleep(PAUSE / 2)


def train(folder, corpus, layout):
    pauses = PausesForGood() if layout == FOR_GOOD else Pauses()
    keys = ["train.steps=12"] if layout == FOR_GOOD else [f"parallel.{each}" for each in layout.split(",")]
    settings = ("+stage=hd1", "model.layers=4", "model.mirror_layers=0", f"train.steps={STEPS}", *keys)

    def patched(owner, name, place):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (pauses.pause(place), original(*a, **k))[1])

    with patched(Prefetcher, "take", "data_time"), patched(Optimizer, "step", "optimizer_time"):
        hdtrain.train(small_run(f"{folder}/{folder_name(layout)}", corpus, *settings), callbacks=[pauses])


if __name__ == "__main__":
    socket.gethostname = lambda: f"node-{os.environ['RANK']}"
    world.start()
    for each in sys.argv[3:]:
        train(*sys.argv[1:3], each)
    world.stop()
