"""GRPO on an export, with TRL.

python examples/grpo.py FOLDER [--streams 4 1] [--seeds 1 2 3]

The task is to name the largest of three digits. A small model first trains on text that names one of the three at
random, so it knows the form of an answer, and not the rule. The reward is measured on questions that it never saw.
"""

import argparse
import itertools
import os
import random
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

import hdtrain

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

QUESTIONS = [f"max {a} {b} {c}=" for a, b, c in itertools.product(range(10), repeat=3)]
random.Random(0).shuffle(QUESTIONS)
HELD_OUT, TRAINING = QUESTIONS[:200], QUESTIONS[200:]
RUN = ["data.seq_len=48", "train.global_batch=16", "data.valid_fraction=0", "train.progressive=false"]


def digits(question: str) -> list[str]:
    return [character for character in question if character.isdigit()]


def is_right(prompts: list[str], completions: list[str], **unused: Any) -> list[float]:
    return [float(answer == max(digits(question))) for question, answer in zip(prompts, completions, strict=True)]


def pretrained_export(folder: Path, streams: int, steps: int) -> Path:
    """Every n goes on from one base, for as many steps."""
    rng = random.Random(0)
    text = [question + rng.choice(digits(question)) for question in TRAINING * 10]

    def train(name: str, *overrides: str) -> str:
        run = [*RUN, f"run.dir={folder / name}", f"train.steps={steps}", *overrides]
        return str(hdtrain.train(run, data=text).checkpoint)

    base, export = train("base", "+stage=hd1", "model=narrow", "model.vocab=257"), folder / f"export-n{streams}"
    hdtrain.export(train(f"n{streams}", f"+stage=hd{streams}", f"init.checkpoint={base}"), export, overwrite=True)
    return export


@torch.no_grad()
def expected_reward(model: Any, tokenizer: Any) -> float:
    """The chance that a sample is right."""
    questions = tokenizer(HELD_OUT, return_tensors="pt").to(model.device)
    answers = tokenizer([max(digits(question)) for question in HELD_OUT], return_tensors="pt").input_ids
    return model(**questions).logits[:, -1].float().softmax(-1).cpu().gather(1, answers).mean().item()


def reinforce(export: Path, output: Path, seed: int, steps: int) -> tuple[float, float]:
    set_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(export, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(export, trust_remote_code=True)
    before = expected_reward(model, tokenizer)
    settings = GRPOConfig(
        str(output),
        max_steps=steps,
        learning_rate=5e-4,
        per_device_train_batch_size=64,
        max_completion_length=1,
        seed=seed,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_strategy="no",
        disable_tqdm=True,
    )
    questions = Dataset.from_dict({"prompt": TRAINING})
    trainer = GRPOTrainer(model, is_right, settings, train_dataset=questions, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(str(output))
    return before, expected_reward(model.eval(), tokenizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--streams", type=int, nargs="+", default=[4])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--steps", type=int, default=150, help="of each stage, and of GRPO")
    options = parser.parse_args()
    for streams in options.streams:
        export = pretrained_export(options.folder, streams, options.steps)
        for seed in options.seeds:
            before, after = reinforce(export, options.folder / f"grpo-n{streams}-seed{seed}", seed, options.steps)
            print(f"n={streams}, seed {seed}: the reward went from {before:.3f} to {after:.3f}", flush=True)
