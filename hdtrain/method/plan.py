"""The plan: what each layer computes. Everything that depends on the method reads it; nothing derives it again.

A count of streams is either n, for all of them, or 1, for the final stream alone.
"""

from dataclasses import dataclass, replace

from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.errors import require
from hdtrain.method.layout import layer_kinds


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
    needed_streams: int  # of the output, those that the loss depends on: router statistics count these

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

    def fed_by(self, source: int) -> list[LayerPlan]:
        """The layers whose K and V are projected from the input of layer `source`."""
        return [layer for layer in self.layers if layer.kv_source == source]

    def in_flight(self, boundary: int) -> list[LayerPlan]:
        """The mirror layers whose K and V exist, and are still unread, when layer `boundary` begins."""
        return [layer for layer in self.layers if layer.kv_source < boundary <= layer.index]


def make_plan(model: ModelConfig, hd: HDConfig, streams: int) -> Plan:
    kinds = layer_kinds(hd.layout, model)
    layers: list[LayerPlan] = []
    needed = 1
    for index in reversed(range(model.layers)):
        kind = kinds[index]
        source = model.layers - 1 - index if index >= model.layers - model.mirror_layers else index
        keys = needed if kind == "intra" else streams
        read_later = [layer.key_streams for layer in layers if layer.kv_source == index]
        inputs = max(needed, keys if source == index else 1, *read_later)
        layers.append(
            LayerPlan(
                index=index,
                kind=kind,
                window=_window(kind, index, model, hd),
                positions="token" if kind == "intra" else hd.positions,
                kv_source=source,
                moe=model.is_moe(index),
                input_streams=inputs,
                key_streams=keys,
                query_streams=needed,
                needed_streams=needed,
            )
        )
        needed = inputs
    if not hd.skip:
        layers = [replace(layer, input_streams=streams, key_streams=streams, query_streams=streams) for layer in layers]
    return Plan(model, hd, streams, tuple(reversed(layers)))


def _window(kind: str, index: int, model: ModelConfig, hd: HDConfig) -> int | None:
    if kind == "local":
        window = hd.window or model.window
        require(window, f"Layer {index} is local, but the model has no sliding window. Set hd.window, in tokens.")
        return window
    return model.window_of(index) if kind == "intra" else None
