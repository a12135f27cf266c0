"""The bytes that each pipeline rank of a layout holds, on its GPU and on its host."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from hdtrain.config.schema import Config
from hdtrain.method.plan import LayerPlan, Plan
from hdtrain.partition.parameters import Held, Select, end_parameters, layer_parameters, muon_workspace, vocab_per_rank
from hdtrain.partition.pipeline import layer_costs
from hdtrain.partition.ranks import data_parallel_size
from hdtrain.partition.reference import ReferencePlan
from hdtrain.partition.timeline import most_held
from hdtrain.planner import activations
from hdtrain.planner.activations import FLOAT32, MicroBatch
from hdtrain.planner.hardware import GIB
from hdtrain.planner.recomputation import Levels, least_recomputation
from hdtrain.planner.reference import kept_bytes, weight_bytes, workspace_bytes
from hdtrain.spec.recompute import Recomputation, Recompute
from hdtrain.spec.trainable import Trainable

PROCESS_BYTES = 4 * GIB  # of the host's memory for a rank's libraries and data


@dataclass(frozen=True)
class Memory:
    """Bytes on one GPU at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class Footprint:
    """Of one GPU of a pipeline rank."""

    held: Held
    trained: Held
    memory: Memory
    offloaded: int  # bytes of optimizer state
    on_host: int  # bytes, during a save
    levels: Levels  # of recomputation


@dataclass(frozen=True)
class _Layer:
    held: Held
    trained: Held
    kept: list[float]  # until the backward pass, at each level of recomputation
    workspace: list[float]
    price: float = 0  # of repeating it, for each of its streams
    received: int = 0  # by a chunk that begins here


class _State(NamedTuple):
    """Bytes of one rank's master weights and optimizer state."""

    on_device: int
    offloaded: int
    on_host: int  # with all else that the rank has there during a save


class MemoryModel:
    """Counts the memory of one stage's layouts. Many share their layers' sizes, so it remembers those."""

    def __init__(self, config: Config, plan: Plan, reference: ReferencePlan | None, width: int, usable: float) -> None:
        """`width` is the bytes of a weight, and `usable` those of a GPU that a plan may fill."""
        self.config, self.plan, self.reference, self.width, self.usable = config, plan, reference, width, usable
        self.trainable = Trainable.of(config)
        self._flops = layer_costs(plan, [config.data.seq_len])
        self._in_flight = cache(plan.in_flight)
        self._layers: dict[tuple[int, ...], list[_Layer]] = {}
        self._rope_bytes: dict[tuple[int, range], float] = {}

    def footprints(
        self, config: Config, gpus: int, batch: MicroBatch, spans: list[range], count: int
    ) -> list[Footprint]:
        """Of each pipeline rank, in a step of `count` micro-batches through the chunks `spans`."""
        pp, layers = config.parallel.pp, self._layers_of(batch)
        reference_weights = weight_bytes(self.reference, batch, config.data.seq_len) if self.reference else [0] * pp
        around = [self._around_layers(batch, span, layers) for span in spans]

        def footprint(rank: int) -> Footprint:
            indices = [index for span in spans[rank::pp] for index in span]
            held, trained, state = self._lasting(config, gpus, batch, spans[rank::pp])
            lasting = held.total * self.width + reference_weights[rank], trained.total * FLOAT32, state.on_device
            at_ends = max(
                (rank == 0) * activations.table_workspace(batch), (rank == pp - 1) * activations.head_workspace(batch)
            )
            between_passes = self._workspace_between_passes(batch)
            of_reference = kept_bytes(self.reference, batch, count) if self.reference and rank == pp - 1 else 0
            sent = max((layers[span.start].received for span in spans[rank + 1 :: pp]), default=0)
            # Where TE is installed, Megatron's linears too keep a placeholder gradient of each shape for good.
            libraries = activations.LIBRARY_BYTES + max(layers[index].trained.dense for index in indices) * self.width

            def memory(levels: Levels) -> Memory:
                kept = around.copy()
                for chunk in range(rank, len(spans), pp):
                    kept[chunk] += sum(layers[index].kept[levels[index]] for index in spans[chunk])
                in_flight = most_held(kept, rank, pp, count)
                in_layers = max(layers[index].workspace[level] for index, level in levels.items())
                # What runs while no activations are held counts only where it needs more than those.
                workspace = max(in_layers, at_ends, between_passes - in_flight)
                workspace += sent + (self.width < FLOAT32) * libraries
                return Memory(*lasting, activations=round(in_flight + of_reference), workspace=round(workspace))

            if config.train.recompute == "auto":
                levels = least_recomputation(
                    sorted(indices, key=lambda index: layers[index].price),
                    freed=lambda index, level: layers[index].kept[0] - layers[index].kept[level],
                    fits=lambda levels: memory(levels).total <= self.usable,
                )
            else:
                levels = {index: Recomputation.of_setting(config.train.recompute).of(index) for index in indices}
            return Footprint(held, trained, memory(levels), state.offloaded, state.on_host, levels)

        return list(map(footprint, range(pp)))

    def _lasting(self, config: Config, gpus: int, batch: MicroBatch, spans: list[range]) -> tuple[Held, Held, _State]:
        """The parameters of the rank with these chunks, those of them that train, and their state."""
        parallel, layers = config.parallel, self._layers_of(batch)
        own = [layers[index] for span in spans for index in span]
        held = sum((layer.held for layer in own), self._ends(spans, parallel.tp, dict))
        in_layers = sum((layer.trained for layer in own), Held())
        trained = in_layers + self._ends(spans, parallel.tp, self.trainable.trained)
        copies = data_parallel_size(parallel, gpus) * parallel.cp
        expert_dp = gpus // (parallel.expert_tp * parallel.ep * parallel.pp)
        owned = (each.dense / copies + each.experts / expert_dp for each in (trained, in_layers))
        return held, trained, self._optimizer_bytes(batch, *owned)

    def _ends(self, spans: list[range], tp: int, select: Select) -> Held:
        return sum((end_parameters(self.plan, span, tp, select) for span in spans), Held())

    def _optimizer_bytes(self, batch: MicroBatch, owned: float, in_layers: float) -> _State:
        """Of a rank that updates `owned` parameters. Under Muon, those `in_layers` have one moment and not two."""
        optim = self.config.optim
        if optim.offload:  # a save copies one slice at a time, twice; Muon's gradients take the place of a moment
            largest = vocab_per_rank(self.plan.model, batch.parallel.tp) * self.plan.model.hidden
            offloaded = round(3 * FLOAT32 * owned)
            return _State(0, offloaded, PROCESS_BYTES + offloaded + round(2 * FLOAT32 * min(largest, owned)))
        has_master = self.width < FLOAT32
        state = round(FLOAT32 * ((2 + has_master) * owned - (optim.name == "muon") * in_layers))
        return _State(state, 0, PROCESS_BYTES + state + round(self.width * owned))

    def _workspace_between_passes(self, batch: MicroBatch) -> float:
        muon = muon_workspace(self.plan) if self.config.optim.name == "muon" else 0
        return max(muon, workspace_bytes(self.reference, batch) if self.reference else 0)

    def _around_layers(self, batch: MicroBatch, span: range, layers: list[_Layer]) -> float:
        """What else a pass through a chunk holds. K and V that only pass through stay: all arrives as one tensor."""
        passing = [reader for reader in self._in_flight(span.start) if reader.index >= span.stop]
        head = activations.head_activations(batch) if span.stop == len(layers) else 0
        # An interleaved schedule has a send and a receive under way. One for each pass that is held covers them.
        sent = layers[span.stop].received if batch.parallel.vpp > 1 and span.stop < len(layers) else 0
        if (key := (batch.tokens, span)) not in self._rope_bytes:
            self._rope_bytes[key] = activations.rope_bytes(batch, span)
        return self._rope_bytes[key] + sum(map(batch.kv_bytes, passing)) + head + sent

    def _layers_of(self, batch: MicroBatch) -> list[_Layer]:
        parallel = batch.parallel
        key = parallel.tp, parallel.cp, parallel.ep, parallel.expert_tp, batch.tokens
        if key not in self._layers:
            alike = self.plan.of_each_layer(partial(self._layer, batch))
            self._layers[key] = [
                self._in_place(own, batch, layer) for own, layer in zip(alike, self.plan.layers, strict=True)
            ]
        return self._layers[key]

    def _layer(self, batch: MicroBatch, layer: LayerPlan) -> _Layer:
        saved, running = activations.layer_activations(batch, layer), activations.layer_workspace(batch, layer)
        freed = activations.freed_activations(batch, layer)
        return _Layer(
            held=layer_parameters(self.plan, layer, batch.parallel, self.trainable.with_adapters),
            trained=layer_parameters(self.plan, layer, batch.parallel, self.trainable.trained),
            kept=[saved - each for each in freed],
            workspace=[running + each for each in freed],
        )

    def _in_place(self, own: _Layer, batch: MicroBatch, layer: LayerPlan) -> _Layer:
        """With the K and V that are in flight there. The last layer's FLOPs include the head's."""
        workspace, price = own.workspace.copy(), self._flops[layer.index] / layer.query_streams
        workspace[Recompute.LAYER] += activations.waiting_gradients(batch, layer)
        return replace(own, workspace=workspace, price=price, received=batch.boundary_bytes(layer.index))
