"""The memory that a teacher or a reference takes beside the model that trains."""

from dataclasses import replace

from hdtrain.partition.parameters import end_parameters, layer_parameters
from hdtrain.partition.pipeline import split_layers
from hdtrain.partition.reference import ReferencePlan
from hdtrain.planner import activations
from hdtrain.planner.activations import MicroBatch


def weight_bytes(reference: ReferencePlan, batch: MicroBatch, seq_len: int) -> list[int]:
    """On each pipeline rank. `batch` is the trained model's."""
    plan, parallel = reference.plan, reference.layout(batch.parallel)
    held, own = [0] * parallel.pp, batch.trainable.unfrozen if reference.is_the_base else dict
    for chunk, span in enumerate(split_layers(plan, parallel, seq_len)):
        layers = (layer_parameters(plan, plan.layers[index], parallel, own) for index in span)
        held[chunk % parallel.pp] += sum(layers, end_parameters(plan, span, parallel.tp, own)).total * batch.width
    return held


def kept_bytes(reference: ReferencePlan, batch: MicroBatch, micro_batches: int) -> int:
    """On the last pipeline rank. In a pipeline it runs the whole step first."""
    per_token = reference.plan.model.hidden * batch.width if reference.keeps_hidden_states else activations.FLOAT32
    return batch.tokens * per_token * (micro_batches if batch.parallel.pp > 1 else 1)


def workspace_bytes(reference: ReferencePlan, batch: MicroBatch) -> float:
    """While it runs, the trained model holds no activations."""
    own = replace(batch, plan=reference.plan, parallel=reference.layout(batch.parallel), given_trainable=None)
    return max(
        activations.layer_activations(own, layer) + activations.waiting_gradients(own, layer)
        for layer in reference.plan.layers
    )
