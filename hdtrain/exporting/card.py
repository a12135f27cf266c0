"""An export's README.md. Its last line has a checksum of the rest, which tells whether the user has changed it."""

import logging
import os
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from hdtrain.errors import printable, without_secrets
from hdtrain.hub import CARD
from hdtrain.stored import StoredModel
from hdtrain.training.lineage import Lineage

log = logging.getLogger(__name__)

_MARK = b"<!-- Written by hdtrain export, which keeps this file once it is edited. "
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LOSSES = {"loss": "Training loss", "valid_loss": "Validation loss", "valid_bpb": "Bits per byte"}


def write_card(staging: Path, out: Path, stored: StoredModel, lineage: Lineage, plain: bool) -> None:
    """Into `staging`, unless `out` has a card that is the user's."""
    if os.path.lexists(earlier := out / CARD):
        content = earlier.read_bytes() if earlier.is_file() else b""
        if content != _signed(content.rpartition(_MARK)[0]):
            log.warning("%s is yours, and stays as it is. For a new card, delete it and export again.", earlier)
            return
    tags = ["hdtrain", *["hidden-decoding"] * (stored.streams > 1)]
    data = ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        base_model=lineage.base,
        tags=tags,
        **lineage.license,
    )
    parts = [*_summary(stored, lineage), "## Use", _snippet(stored, plain), *_training(lineage)]
    card = ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n\n")
    (staging / CARD).write_bytes(_signed(str(card).encode()))


def _signed(content: bytes) -> bytes:
    return content + _MARK + b"%08x -->\n" % zlib.crc32(content)


def _text(value: object) -> str:
    """What a user or a base has named must not become markup."""
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return _MARKUP.sub(r"\\\g<0>", printable(without_secrets(str(value))))


def _summary(stored: StoredModel, lineage: Lineage) -> list[str]:
    plan, n = stored.plan, stored.streams
    name = _text(lineage.base.rpartition("/")[2]) if lineage.base else "A language model"
    unnamed = "none: trained from scratch" if lineage.from_scratch else "a model whose name on the hub is not known"
    kinds = Counter(layer.kind + f" (window {layer.window:,})" if layer.window else layer.kind for layer in plan.layers)
    layout = [f"{count} {kind}" for kind, count in kinds.items()]
    added = stored.tokenizer.size - lineage.vocabulary if stored.tokenizer and lineage.vocabulary else 0
    license = lineage.license.get("license_name") or lineage.license.get("license") or "not known"
    facts = {
        "Base": lineage.base or unnamed,
        "The base's licence": None if lineage.from_scratch else license,
        "Left out of the base": lineage.left_out,
        "Streams": f"n={n}",
        "Layers": layout if n > 1 else len(plan.layers),
        "KV-Mirror layers": stored.model.mirror_layers,
        "K and V": "shared between the streams" if plan.shares_kv else None,
        "Added tokens": f"{added:,}" if added > 0 else None,
    }
    method = [
        f"Each token runs as {n} streams through the same layers, and the last stream predicts the next token. In an "
        "intra layer a stream attends to itself; in a local or full layer, to all streams."
    ]
    title = f"# {name} with Hidden Decoding, n={n}" if n > 1 else f"# {name}, exported by hdtrain"
    return [title, *method * (n > 1), "\n".join(f"- {key}: {_text(value)}" for key, value in facts.items() if value)]


def _snippet(stored: StoredModel, plain: bool) -> str:
    arguments = "name" if plain else "name, trust_remote_code=True"
    lines = [
        "from transformers import AutoModelForCausalLM" + ", AutoTokenizer" * bool(stored.tokenizer),
        '\nname = "."  # the folder of this file, or its name on the hub',
        f"model = AutoModelForCausalLM.from_pretrained({arguments})"
        + "  # it has no tokenizer" * (not stored.tokenizer),
    ]
    if stored.tokenizer:
        lines += [
            f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
            'output = model.generate(**tokenizer("The river", return_tensors="pt"), max_new_tokens=20)',
            "print(tokenizer.decode(output[0]))",
        ]
    return "\n".join(["```python", *lines, "```"])


def _training(lineage: Lineage) -> list[str]:
    if not (stages := lineage.stages):
        return []
    keys = list(dict.fromkeys(key for stage in stages for key in stage.metrics))
    losses, scores = [key for key in _LOSSES if key in keys], [key for key in keys if key not in _LOSSES]
    rows = [
        [each.name, each.streams, each.objective, each.steps, each.tokens, *map(each.metrics.get, losses)]
        for each in stages
    ]
    parts = ["## Training", "Each figure is of its stage's last step. Stages may differ in their held-out text."]
    parts += [
        f"**After {_text(each.name)}, the weights are the mean of steps {_text(each.averaged)}.** That mean was not "
        f"evaluated: the stage's figures are of step {_text(each.averaged[-1])} alone."
        for each in stages
        if each.averaged
    ]
    parts.append(_table(["Stage", "n", "Objective", "Steps", "Tokens", *map(_LOSSES.get, losses)], rows))
    if scores:
        rows = [[key.removeprefix("eval/"), *(each.metrics.get(key) for each in stages)] for key in scores]
        heads = [each.name + f", up to {each.eval_limit} items" * bool(each.eval_limit) for each in stages]
        parts.append(_table(["Benchmark", *heads], rows))
    return parts


def _table(head: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
        return "" if value is None else _text(value)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [head, ["---"] * len(head), *rows])
