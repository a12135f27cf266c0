"""Stops a run when its validation loss no longer falls.

python examples/callback.py +stage=hd2 train.valid_every=10
hdtrain train +stage=hd2 'train.callbacks=[examples/callback.py:EarlyStopping]'
"""

import math
import sys

import hdtrain


class EarlyStopping(hdtrain.Callback):
    def __init__(self, patience=2):
        self.patience = patience

    def on_stage_start(self):
        self.best, self.waited = math.inf, 0

    def on_validation(self, metrics):
        loss = metrics["valid_loss"] or math.inf  # None if it is not finite
        self.best, self.waited = (loss, 0) if loss < self.best else (self.best, self.waited + 1)
        if self.waited >= self.patience:
            self.stage.request_stop()

    def on_save(self, checkpoint):
        print(f"{checkpoint} is complete. The best validation loss so far is {self.best:.4f}.")


if __name__ == "__main__":
    result = hdtrain.train(sys.argv[1:], callbacks=[EarlyStopping()])
    print("finished" if result.finished else "stopped early", result.checkpoint)
