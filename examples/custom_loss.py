"""A focal loss, which weighs down the tokens that the model already predicts well.

python examples/custom_loss.py +stage=hd2
hdtrain train +stage=hd2 train.objective=examples/custom_loss.py:FocalLoss custom.gamma=1
"""

import sys

import hdtrain


class FocalLoss(hdtrain.Objective):
    metrics = ("next_token",)  # goes into metrics.jsonl as objective/next_token

    def __init__(self, gamma=2.0):
        self.gamma = gamma

    @classmethod
    def from_config(cls, config):
        return cls(config.custom.get("gamma", 2.0))

    def loss(self, logprobs, batch):
        # Sum, and do not average: hdtrain divides by the targets of the whole step, on all ranks.
        losses = -((1 - logprobs.exp()) ** self.gamma) * logprobs
        return {"loss": (losses * batch.loss_mask).sum(), "next_token": -logprobs.sum()}


if __name__ == "__main__":
    result = hdtrain.train(sys.argv[1:], objective=FocalLoss())
    print(result.checkpoint, result.metrics[-1]["loss"])
