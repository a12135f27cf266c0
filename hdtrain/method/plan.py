"""The plan: what each layer computes. Everything that depends on the method reads it; nothing derives it again.

A count of streams is either n, for all of them, or 1: the final stream alone, or stream 0 where that gives all K and V.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.errors import require
from hdtrain.method.layout import layer_kinds
from hdtrain.spec.layer import LayerParts, layer_parts

Cost = TypeVar("Cost")


class Streams(NamedTuple):
    """Some of a token's streams: its last `number`, or its first."""

    number: int
    first: bool = False


@dataclass(frozen=True)
class LayerPlan:
    index: int
    kind: str
    window: int | None  # tokens
    positions: str  # token (t), scaled (p / n) or physical (p)
    kv_source: int  # the layer from whose normalised input K and V are projected
    moe: bool
    input_streams: int
    key_streams: int
    query_streams: int  # also those of the MLP and of the output
    needed: tuple[int, ...]  # streams of the output that the loss depends on: router statistics count these
    shared_kv: bool  # of earlier tokens, only stream 0 is seen
    single_kv: bool = False  # only stream 0 has K and V, and every stream reads those

    @property
    def queries(self) -> Streams:
        return Streams(self.query_streams)

    @property
    def keys(self) -> Streams:
        return Streams(self.key_streams, first=self.single_kv)

    @property
    def cross_stream(self) -> bool:
        return self.kind != "intra"

    @property
    def mirrored(self) -> bool:
        return self.kv_source != self.index


@dataclass(frozen=True)
class Plan:
    model: ModelConfig
    hd: HDConfig
    streams: int
    layers: tuple[LayerPlan, ...]

    @cached_property
    def parts(self) -> tuple[LayerParts, ...]:
        """What each layer is made of."""
        return layer_parts(self.model)

    @property
    def shares_kv(self) -> bool:
        return any(layer.shared_kv for layer in self.layers)

    @property
    def supervised_streams(self) -> int:
        """Those that have logits in training."""
        return self.streams if self.hd.supervise == "all" else 1

    def fed_by(self, source: int) -> list[LayerPlan]:
        """The layers whose K and V are projected from the input of layer `source`."""
        return [layer for layer in self.layers if layer.kv_source == source]

    def in_flight(self, boundary: int) -> list[LayerPlan]:
        """The mirror layers whose K and V exist, and are still unread, when layer `boundary` begins."""
        return [layer for layer in self.layers if layer.kv_source < boundary <= layer.index]

    def of_each_layer(self, cost: Callable[[LayerPlan], Cost]) -> list[Cost]:
        """A cost that does not depend on a layer's place, worked out once for layers that are alike."""
        known = {index: cost(self.layers[index]) for index in set(self._first_alike)}
        return [known[index] for index in self._first_alike]

    @cached_property
    def _first_alike(self) -> list[int]:
        def kind(layer: LayerPlan) -> object:
            return id(self.parts[layer.index]), replace(layer, index=0, kv_source=int(layer.mirrored))

        kinds = [(kind(layer), *map(kind, self.fed_by(layer.index))) for layer in self.layers]
        return list(map(kinds.index, kinds))


def make_plan(model: ModelConfig, hd: HDConfig, streams: int) -> Plan:
    """Walks back from the loss, keeping the set of streams that it depends on."""
    kinds, every = layer_kinds(hd.layout, model), set(range(streams))
    parts = layer_parts(model)

    def computed(wanted: set[int]) -> int:
        return 1 if hd.skip and wanted == {streams - 1} else streams

    layers: list[LayerPlan] = []
    needed = {streams - 1} if hd.supervise == "final" else every
    read_of: dict[int, set[int]] = {index: set() for index in range(model.layers)}  # each layer's input, for K and V
    for index in reversed(range(model.layers)):
        kind = kinds[index]
        # A recurrent layer has no K and V to share, and keeps a state for each stream.
        may_share = streams > 1 and parts[index].mixer.softmax
        shared_kv = may_share and hd.kv == "shared"
        single_kv = may_share and hd.kv == "shared_intra" and kind == "intra"
        source = model.layers - 1 - index if index >= model.layers - model.mirror_layers else index
        keys = every if kind != "intra" else {0} if single_kv else needed | {0} if shared_kv else needed
        read_of[source] |= keys
        inputs = needed | read_of[index]
        layers.append(
            LayerPlan(
                index=index,
                kind=kind,
                window=_window(kind, index, model, hd),
                positions="token" if kind == "intra" else hd.positions,
                kv_source=source,
                moe=model.is_moe(index),
                input_streams=computed(inputs),
                key_streams=1 if single_kv else computed(keys),
                query_streams=computed(needed),
                needed=tuple(sorted(needed)),
                shared_kv=shared_kv,
                single_kv=single_kv,
            )
        )
        needed = inputs
    plan = Plan(model, hd, streams, tuple(reversed(layers)))
    _check_mirror(plan)
    return plan


def _check_mirror(plan: Plan) -> None:
    """The mirror moves K and V, which a recurrent layer does not keep."""
    for layer in plan.layers:
        for index in (layer.index, layer.kv_source):
            mixer = plan.parts[index].mixer
            require(
                mixer.softmax or not layer.mirrored,
                f"model.mirror_layers={plan.model.mirror_layers} has layer {layer.index} mirror layer "
                f"{layer.kv_source}, but layer {index} is a {mixer.title} layer. It keeps a running state in place of "
                "K and V, so only attention layers can mirror each other. Set model.mirror_layers=0.",
            )
        require(
            plan.parts[layer.index].mixer.settings == plan.parts[layer.kv_source].mixer.settings,
            f"model.mirror_layers={plan.model.mirror_layers} has layer {layer.index} mirror layer {layer.kv_source}, "
            "but only one of them has model.global_attention's heads. Set model.mirror_layers=0.",
        )


def _window(kind: str, index: int, model: ModelConfig, hd: HDConfig) -> int | None:
    if kind == "local":
        window = hd.window or model.window
        require(window, f"Layer {index} is local, but the model has no sliding window. Set hd.window, in tokens.")
        return window
    return model.window_of(index) if kind == "intra" else None
