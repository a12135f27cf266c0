"""A LoRA adapter that PEFT saved, merged into its base's tensors as they are read. It means what PEFT runs unmerged."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.errors import require
from hdtrain.hf.config import read_json
from hdtrain.hf.files import TensorFiles
from hdtrain.hf.names import HEAD, TABLE, Index, row_blocks, unwrapped

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
REMEDY = "Merge it with PEFT's merge_and_unload(), and name what that saves."
_PREFIX = "base_model.model."
# What a saved tensor is to its module's weight, by the end of its name. Any other replaces the tensor of its name.
_ROLES = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_embedding_A": "table_a",
    ".lora_embedding_B": "table_b",
    ".token_adapter.trainable_tokens_delta": "rows",  # despite its name, it replaces them
}
_OF_THE_BASE = re.compile(r"(\.token_adapter|\.base_layer|\.original_module)+(?=\.\w+$)")  # saved once resized
# Any other setting that is on changes what the tensors mean.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "bias", "init_lora_weights", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("trainable_token_indices", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
    *("base_model_name_or_path", "peft_type", "peft_version", "task_type", "inference_mode", "auto_mapping"),
    *("megatron_core", "qalora_group_size"),  # these have a value even where they have no effect
}


def adapter_settings(folder: Path) -> dict[str, Any]:
    values = read_json(path := folder / ADAPTER_CONFIG)
    others = [f"{key}={value}" for key, value in values.items() if value and key not in _UNDERSTOOD]
    if values.get("init_lora_weights", True) not in (True, False, "gaussian"):  # those change the base too
        others.append(f"init_lora_weights={values['init_lora_weights']}")
    require(
        values.get("peft_type") == "LORA", f"{path}: only LoRA is read, and this is {values.get('peft_type')}. {REMEDY}"
    )
    require(not others, f"{path}: only plain LoRA is read, and this has {', '.join(others)}. {REMEDY}")
    for key in ("r", "lora_alpha", "base_model_name_or_path"):
        require(values.get(key), f"{path} has no {key}.")
    return values


def _weight_and_role(saved: str) -> tuple[str, str]:
    name = unwrapped(saved.removeprefix(_PREFIX))
    for end, role in _ROLES.items():
        if name.endswith(end):
            return name.removesuffix(end) + ".weight", role
    name, is_of_the_base = _OF_THE_BASE.subn("", name)
    return name.replace(".modules_to_save.", "."), "base" if is_of_the_base else "whole"


class Adapter:
    """Its `model` is the base's, but it may have another vocabulary, and a head that is no longer tied."""

    def __init__(self, folder: Path, base: ModelConfig) -> None:
        settings, self.path, self._base = adapter_settings(folder), folder / ADAPTER_WEIGHTS, base
        self._rank, self._tokens = settings["r"], settings.get("trainable_token_indices") or {}
        self._scale = settings["lora_alpha"] / self._rank ** (0.5 if settings.get("use_rslora") else 1)
        self._files = TensorFiles(folder, {}, [self.path])
        self._saved: dict[str, dict[str, str]] = defaultdict(dict)  # the base's name of a tensor → role → name here
        for saved in self._files.headers:
            name, role = _weight_and_role(saved)
            if name != "score.weight":  # of a classifier
                self._saved[name][role] = saved
        table, head = self._saved[TABLE], self._saved[HEAD]
        ends = [self._files.headers[end[role]] for end in (table, head) for role in ("whole", "base") if role in end]
        self.model = replace(base, vocab=ends[0].shape[0]) if ends else base
        if base.tied_head and (table or head):
            self._share(table, head)
            self._check(dict.fromkeys((TABLE, HEAD), (self.model.vocab, base.hidden)))
            self.model = replace(self.model, tied_head=self._ends_are_equal())

    def _share(self, table: dict[str, str], head: dict[str, str]) -> None:
        """PEFT's tied modules have one base weight and the same trainable tokens. All else is each one's own."""
        if not self._token_ids(head.get("rows", "")):
            head.pop("rows", None)  # a copy of the table's
        for role, source, target in (("base", table, head), ("base", head, table), ("rows", table, head)):
            if role in source:
                target.setdefault(role, source[role])

    def _ends_are_equal(self) -> bool:
        def zeros(index: Any) -> Tensor:
            return torch.zeros([side.stop - side.start for side in index])

        blocks = row_blocks(self.model.vocab, self.model.hidden)
        return all(torch.equal(*(self.read(end, index, zeros).float() for end in (TABLE, HEAD))) for index in blocks)

    def _token_ids(self, saved: str) -> list[int]:
        if isinstance(self._tokens, list):
            return self._tokens
        return next((ids for module, ids in self._tokens.items() if f".{module}.token_adapter." in saved), [])

    def check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """`shapes` are those of the tensors of `model`."""
        self._check({name: shapes.get(TABLE if name == HEAD else name, ()) for name in self._saved})

    def _check(self, shapes: dict[str, tuple[int, ...]]) -> None:
        for name, shape in shapes.items():
            (outputs, inputs), rank, saved = shape if len(shape) == 2 else (0, 0), self._rank, self._saved[name]
            ids = self._token_ids(saved.get("rows", ""))
            expected = {"whole": shape, "base": shape, "a": (rank, inputs), "b": (outputs, rank)}
            expected |= {"table_a": (rank, outputs), "table_b": (inputs, rank), "rows": (len(ids), inputs)}
            has_pairs = ("a" in saved, "table_a" in saved) == ("b" in saved, "table_b" in saved)
            for role, own in saved.items():
                fits = shape and has_pairs and self._files.headers[own].shape == expected[role]
                require(fits, f"{self.path}: {own} does not fit the base's tensors. {REMEDY}")
            require(
                "rows" not in saved or all(0 <= token < outputs for token in ids),
                f"{self.path}: trainable_token_indices goes beyond the {outputs:,} rows of {name}. {REMEDY}",
            )
            require(
                name not in (TABLE, HEAD) or outputs <= self._base.vocab or saved.keys() & {"whole", "base"},
                f"{self.path} has {outputs:,} tokens and its base {self._base.vocab:,}, but it lacks {name}. {REMEDY}",
            )

    def read(self, name: str, index: Index, of_base: Callable[[Index], Tensor]) -> Tensor:
        saved, read, ranks = self._saved.get(name, {}), self._files.read, slice(0, self._rank)
        if whole := saved.get("whole", saved.get("base")):
            values = read(whole, index)
        else:
            values = self._resized(index, of_base) if "embed_tokens" in name else of_base(index)
        if saved.keys() <= {"whole", "base"}:
            return values
        rows, columns = index
        assert isinstance(rows, slice)
        values = values.to(torch.float64, copy=True)
        if "rows" in saved:
            ids = torch.tensor(self._token_ids(saved["rows"]))
            inside = (ids >= rows.start) & (ids < rows.stop)
            values[ids[inside] - rows.start] = read(saved["rows"], (slice(0, len(ids)), columns))[inside].double()
        if "a" in saved:
            b, a = read(saved["b"], (rows, ranks)), read(saved["a"], (ranks, columns))
            values.addmm_(b.double(), a.double(), alpha=self._scale)
        if "table_a" in saved:
            a, b = read(saved["table_a"], (ranks, rows)), read(saved["table_b"], (columns, ranks))
            values.addmm_(a.double().T, b.double().T, alpha=self._scale)
        return values.float()

    def _resized(self, index: Any, of_base: Callable[[Index], Tensor]) -> Tensor:
        """PEFT saves only the first stream's table. In the others, the export gives a new token the mean row."""
        (rows, columns), known = index, self._base.vocab
        if rows.stop <= known:
            return of_base(index)
        table = of_base((slice(0, known), columns))
        mean = table.mean(0, dtype=torch.float32).to(table.dtype)
        return torch.cat([table[rows], mean.expand(rows.stop - max(rows.start, known), -1)])
