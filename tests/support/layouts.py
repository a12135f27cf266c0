"""Training steps under any layout, reduced to whole tensors. As a script, runs a list of cases on several ranks."""

import gc
import json
import pickle
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from hdtrain.config.compose import compose
from hdtrain.data.sample import NO_TARGET, pack
from hdtrain.distributed import world
from hdtrain.distributed.placement import placed_buffers, slices_of
from hdtrain.distributed.settings import execution_of
from hdtrain.method.plan import make_plan
from hdtrain.objectives import objective_of
from hdtrain.optim import shards
from hdtrain.partition.ranks import check_layout, micro_batch_size
from hdtrain.partition.reference import ReferencePlan
from hdtrain.spec.trainable import Trainable
from hdtrain.step.pipeline import build_chunks, run_schedule
from hdtrain.step.trainer import Trainer
from tests.families.cases import CASES, model_and_method
from tests.support.dispatch import as_on_a_cluster
from tests.support.models import (
    STEADY_ADAM,
    owned_gradients,
    random_adapters,
    random_samples,
    random_weights,
    whole_tensors,
)
from tests.support.poison import poisoned
from tests.support.recording import recording

# n=4, seven layers of all kinds, a mirror, a dense layer among the MoE ones, an odd vocabulary, two KV heads.
MODEL = [
    *("+stage=hd4", "model.layers=7", "model.hidden=16", "model.heads=4", "model.kv_heads=2", "model.head_dim=8"),
    *("model.vocab=37", "model.ffn_hidden=24", "model.mirror_layers=3", "model.window=null", "hd.window=3"),
    *("model.moe.hidden=8", "model.moe.dense_layers=[1]", "model.moe.balance_loss=0.1"),
    *("hd.layout=[intra,local,intra,full,local,intra,full]", "data.seq_len=24", "train.global_batch=4"),
    STEADY_ADAM,
]
STEPS = 3
STILL = ("shared_intra", "batch", "awkward-batch")  # the weights stay, so that the definition gives every step


def from_all_ranks(pieces):
    """Whole tensors, on rank 0. Where several ranks hold the same block, they must agree to the bit."""
    gathered = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object([(block, values.detach().float().numpy().copy()) for block, values in pieces], gathered)
    pieces = [(block, torch.from_numpy(values)) for of_rank in gathered or [] for block, values in of_rank]
    tensors = whole_tensors(pieces)
    differing = {
        block.key for block, values in pieces if not torch.equal(tensors[block.key][block.box], values.float())
    }
    assert not differing, f"copies differ between ranks: {differing}"
    return dict(tensors)


def awkward_samples(seed, count, length, vocab):
    """One document over all ranks; padding alone on all but one; one-token documents; answers at the very end alone."""
    text = np.random.RandomState(seed).randint(vocab, size=(count, length + 1))
    prompted = pack([text[3]], length)
    prompted.targets[:-2] = NO_TARGET
    return [pack([text[0]], length), pack([text[1, :3]], length), pack(text[2, :length, None], length), prompted]


def pairs_of(samples):
    """Each sequence as two pairs, with padding."""
    return [pack(np.split(sample.tokens[:-1], [4, 9, 17]), len(sample.tokens)) for sample in samples]


def reference_chunks(config, variant):
    """The teacher is dense, of another width and depth, and has another n. The reference is like the model."""
    if variant not in ("distill", "dpo"):
        return []
    changes = ["model.moe.experts=0", "model.hidden=32", "model.layers=6", "hd.layout=intra-full", "stage.streams=2"]
    other = compose([*MODEL, *changes * (variant == "distill")])
    plan = make_plan(other.model, other.hd, other.stage.streams)
    execution = replace(execution_of(config), parallel=ReferencePlan("", plan, True).layout(config.parallel))
    weights = random_weights(other.model, plan.streams, seed=1)
    weights.update({key: value / 4 for key, value in weights.items() if value.dim() == 2 and "layers" in key})
    return build_chunks(plan, execution, config.data.seq_len, weights)


def samples_of(config, variant, step):
    draw = awkward_samples if variant in ("awkward", "awkward-shared", "awkward-batch") else random_samples
    samples = draw(step, config.train.global_batch, config.data.seq_len, config.model.vocab)
    if variant == "uneven":
        return [draw(step, 1, length, config.model.vocab)[0] for length in (24, 8, 16, 12)]
    return pairs_of(samples) if variant == "dpo" else samples


def scores(chunks, samples, micro_batch):
    """The count and the summed loss of a forward pass alone, with a last micro-batch that is smaller."""
    totals = run_schedule(chunks, samples, micro_batch, train=False)
    dist.all_reduce(totals)
    return totals.tolist()


def run_steps(overrides, variant=None, watched=nullcontext):
    """Each step runs inside `watched()`."""
    from megatron.core import parallel_state

    balance_loss_alone = variant == "balance"
    config = compose([*MODEL, *overrides])
    variant = variant and variant.removesuffix("-lora")
    if variant in CASES:
        config.model, config.hd = model_and_method(variant)
    # A wait for one bucket would cover a missing wait for its other weights. Between ranks, so many are slow.
    bucket = 1 if world.size() == config.parallel.tp * config.parallel.pp else 2000
    with world.layout(config.parallel), mock.patch.object(shards, "BUCKET_ELEMENTS", bucket):
        check_layout(config, dist.get_world_size())
        weights = random_weights(config.model, 4, seed=0)
        # At full size these weights amplify rounding: the order of a sum alone moves a gradient by 6e-6 in fp32,
        # and one process in bf16 is 7% from itself in fp32.
        weights.update({key: value / 4 for key, value in weights.items() if value.dim() == 2 and "layers" in key})
        offset = int(config.model.zero_centered_norms)  # a norm on a part's output would undo that
        weights.update({key: (value + offset) / 4 - offset for key, value in weights.items() if "post_norm" in key})
        if balance_loss_alone:
            weights["final_norm"].zero_()  # so no gradient of the next-token loss reaches the layers
        if variant == "idle":
            for bias in (value for key, value in weights.items() if key.endswith("expert_bias")):
                bias[:2] += 10  # so no row goes to the other experts
        plan = make_plan(config.model, config.hd, 4)
        weights.update(random_adapters(config.model, config.lora, seed=0))
        chunks = build_chunks(plan, execution_of(config), config.data.seq_len, weights, config.lora)
        micro_batch, objective = micro_batch_size(config, dist.get_world_size()), objective_of(config)
        trainer = Trainer(
            chunks, config.optim, micro_batch, objective, reference_chunks(config, variant), Trainable.of(config)
        )
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        steps = []
        for step in range(1 if balance_loss_alone else 2 if variant in CASES else STEPS):
            samples = samples_of(config, variant, step)[rank::ranks]
            with watched():
                result = trainer.step(samples, lr=0 if variant in STILL else 1e-3)
            assert result.finite, f"Step {step} is not finite: under poison, something was read too early."
            gradients = from_all_ranks(owned_gradients(trainer.optimizer))
            steps.append({"gradients": gradients, **vars(result)})
        with watched():
            twice = [each for each in samples for _ in range(2)]
            scored = scores(chunks, twice[: len(twice) - (rank == ranks - 1)], 2) if variant == "uneven" else []
        if chunks[0].config.overlap_data_parallel:
            trainer.optimizer.publish_masters()  # else they are gathered in the next step
        tensors = [tensor for chunk in chunks for tensor in (*chunk.parameters(), *placed_buffers(chunk))]
        trained = from_all_ranks(piece for tensor in tensors for piece in slices_of(tensor))
        return {"steps": steps, "initial": dict(weights), "weights": trained, "scores": scored}


if __name__ == "__main__":
    gc.freeze()  # see `frozen_imports` in conftest.py
    folder = Path(sys.argv[1])
    for name, (nodes, overrides, variant) in json.loads((folder / "cases.json").read_text()).items():
        print("case", name, file=sys.stderr)
        record = []
        with poisoned(empty="train.fuse=on" not in overrides), as_on_a_cluster(nodes):
            outcome = run_steps(["parallel.overlap=on", *overrides], variant, partial(recording, record))  # as on a GPU
        (folder / f"{name}.{dist.get_rank()}.record").write_bytes(pickle.dumps(record))
        if dist.get_rank() == 0:
            torch.save(outcome, folder / f"{name}.pt")
    world.stop()
