"""TRL's trainers on two ranks, which Accelerate joins: FOLDER, then KIND=EXPORT for each export."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.post_training.support import make_trainer, train_and_check
from tests.support.cases import run_cases

TRAINERS = ("SFT", "DPO", "Reward", "GRPO")


def trains_alike_on_both_ranks(name, export, lora, folder):
    trainer = make_trainer(name, export, folder, lora)
    assert trainer.accelerator.num_processes == 2
    train_and_check(trainer)
    own = torch.cat([weight.detach().flatten().float() for weight in trainer.model.parameters()])
    dist.all_gather(both := [torch.empty_like(own) for _ in range(2)], own)
    assert torch.equal(*both)


if __name__ == "__main__":
    cases = {
        f"{kind}-{name}-{lora}": partial(trains_alike_on_both_ranks, name, export, lora)
        for kind, export in (each.split("=") for each in sys.argv[2:])
        for name in TRAINERS
        for lora in (False, True)
    }
    run_cases(cases, Path(sys.argv[1]))
