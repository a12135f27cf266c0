"""Which tensors a Hugging Face folder has, and where each of ours lies in them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hdtrain.config.model import ModelConfig
from hdtrain.distributed.placement import SliceIndex
from hdtrain.families.family import Family, Joined
from hdtrain.spec.tensors import Shapes, tensor_shapes

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TOP = {"embedding.0": TABLE, "final_norm": "model.norm.weight", "head": HEAD}
# Transformers has put a wrapper's text model under both of these.
_WRAPPED = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_BLOCK_ROWS = 8192

Index = tuple[int | slice, ...]


def unwrapped(name: str) -> str:
    """Transformers saves Kimi K2.5's layers as blocks."""
    return _WRAPPED.sub("", name).replace("model.blocks.", "model.layers.")


def row_blocks(rows: int, columns: int) -> list[Index]:
    """A table in pieces that are small enough to compare."""
    return [(slice(row, min(row + _BLOCK_ROWS, rows)), slice(0, columns)) for row in range(0, rows, _BLOCK_ROWS)]


@dataclass(frozen=True)
class HFTensor:
    form: Joined
    keys: Sequence[Sequence[str]]  # ours that it holds: one list, or one for each expert
    shapes: Sequence[tuple[int, ...]]  # of those in a list

    @property
    def stacked(self) -> bool:
        return "*" in self.form.parts[0]

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = sum(shape[0] for shape in self.shapes), self.shapes[0][1:]
        one = (*columns, rows) if self.form.transposed else (rows, *(1,) * self.form.convolution, *columns)
        return (len(self.keys), *one) if self.stacked else one

    def assemble(self, whole: Callable[[str, tuple[int, ...]], Tensor]) -> Tensor:
        """From our unsharded tensors."""
        members = []
        for keys in self.keys:
            parts = [whole(*each).unflatten(0, (self.form.groups, -1)) for each in zip(keys, self.shapes, strict=True)]
            joined = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(0, 1)
            members.append(joined.T if self.form.transposed else joined)
        return (torch.stack(members) if self.stacked else members[0]).reshape(self.shape).contiguous()

    def read_slice(self, member: int, part: int, wanted_slice: SliceIndex, read: Callable[[Index], Tensor]) -> Tensor:
        """A slice of `keys[member][part]`. `read` gives one of this tensor."""
        heights = [shape[0] // self.form.groups for shape in self.shapes]
        wanted, *columns = (
            slice(*side.indices(size)[:2]) for side, size in zip(wanted_slice, self.shapes[part], strict=True)
        )
        if wanted.start == wanted.stop:
            return torch.empty([side.stop - side.start for side in (wanted, *columns)])
        ours = torch.arange(wanted.start, wanted.stop)
        group, row_in_group = ours // heights[part], ours % heights[part]
        rows = group * sum(heights) + sum(heights[:part]) + row_in_group
        span = slice(int(rows[0]), int(rows[-1]) + 1)
        index: Index = (span, 0, *columns) if self.form.convolution else (span, *columns)
        index = index[::-1] if self.form.transposed else index
        values = read((member, *index) if self.stacked else index)
        values = values.T if self.form.transposed else values
        return values if len(values) == len(rows) else values[rows - span.start]


def hf_tensors(
    model: ModelConfig, streams: int, family: Family, joined: Sequence[Joined] | None = None
) -> dict[str, HFTensor]:
    """By name, in the order of our keys. `joined` stands in for the family's own."""
    shapes, names = tensor_shapes(model, streams), family.names_of(model)
    joined_of = {part: form for form in (family.joined(model) if joined is None else joined) for part in form.parts}
    tensors: dict[str, HFTensor] = {}
    for key in shapes:
        if not key.startswith("layers."):
            tensors[_top_name(key)] = _alone(key, shapes)
            continue
        _, layer, own = key.split(".", 2)
        pattern, prefix = re.sub(r"\d+", "*", own), f"layers.{layer}."
        if (form := joined_of.get(pattern)) is None:
            expert = own.split(".")[1] if "*" in pattern else ""
            tensors[f"model.{prefix}{names[pattern].replace('*', expert)}"] = _alone(key, shapes)
        elif (name := f"model.{prefix}{form.name}") not in tensors:
            members = range(model.moe.experts if "*" in pattern else 1)
            keys = [[prefix + part.replace("*", str(member)) for part in form.parts] for member in members]
            tensors[name] = HFTensor(form, keys, [shapes[part] for part in keys[0]])
    return tensors


def _alone(key: str, shapes: Shapes) -> HFTensor:
    return HFTensor(Joined(key, [key]), [[key]], [shapes[key]])


def _top_name(key: str) -> str:
    return _TOP.get(key) or f"model.scale_seq_embed_tokens_list.{int(key.removeprefix('embedding.')) - 1}.weight"
