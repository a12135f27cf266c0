"""From `hd.layout` to a kind for each layer."""

import re
from typing import Any

from hdtrain.config.model import ModelConfig
from hdtrain.errors import UserError, require

KINDS = ("intra", "local", "full")


def layer_kinds(layout: Any, model: ModelConfig) -> list[str]:
    """`layout` is a list with a kind for each layer, or one of these rules:

    every:K           windowed layers are local; every Kth of the others is full, counted from the last
    count:K           the same, with K full layers spread evenly
    auto              every:4
    intra-local-full  these kinds in turn; a single kind holds for all layers
    """
    if isinstance(layout, list):
        require(
            len(layout) == model.layers,
            f"hd.layout has {len(layout)} entries, but the model has {model.layers} layers.",
        )
        for kind in layout:
            require(kind in KINDS, f"hd.layout has the entry {kind!r}. Choose from: {', '.join(KINDS)}.")
        return list(layout)
    rule = "every:4" if layout == "auto" else str(layout)
    if set(turns := rule.split("-")) <= set(KINDS):
        return [turns[layer % len(turns)] for layer in range(model.layers)]

    unwindowed = [layer for layer in reversed(range(model.layers)) if model.window_of(layer) is None]
    if match := re.fullmatch(r"every:([1-9]\d*)", rule):
        full = unwindowed[:: int(match[1])]
    elif match := re.fullmatch(r"count:(\d+)", rule):
        count = int(match[1])
        require(
            count <= len(unwindowed),
            f"hd.layout asks for {count} full layers, but only {len(unwindowed)} layers have no sliding window.",
        )
        full = [unwindowed[index * len(unwindowed) // count] for index in range(count)]
    else:
        raise UserError(
            f"hd.layout is {layout!r}. Give a list of {', '.join(KINDS)}, or a rule: "
            "auto, every:K, count:K, one kind, or kinds in turn such as intra-local-full."
        )
    return ["full" if layer in full else "intra" if layer in unwindowed else "local" for layer in range(model.layers)]
