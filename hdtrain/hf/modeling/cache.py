"""What generation keeps of earlier tokens."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from hdtrain.hf.modeling.configuration import HiddenDecodingConfig


class LayerCache(DynamicLayer):
    """`keys` and `values` are [batch, heads, rows, head_dim]: views of buffers with room, so a step copies no past."""

    keys: Tensor
    values: Tensor
    is_croppable = False
    up_matrices: Sequence[Tensor] | None = None  # of latent attention, once it decodes

    def __init__(self, rows_per_token: int, window: int | None) -> None:
        super().__init__()
        self.rows_per_token, self.window = rows_per_token, window
        self.cumulative_length = 0  # tokens
        self._buffers: list[Tensor] = []
        self._end = 0
        self._keys_in_buffer: Tensor | None = None

    def update(self, k: Tensor, v: Tensor, *unused: Any, passing: int = 0, **also_unused: Any) -> tuple[Tensor, Tensor]:
        """Returns the rows after the earlier ones that they may attend to, and keeps all but the last `passing`."""
        past, given = self.keys.shape[2] if self.cumulative_length else 0, k.shape[2]
        new = given - passing
        kept = past + new if self.window is None else min(past + new, self.window * self.rows_per_token - 1)
        # Beam search and its like put other tensors in the place of the views.
        if past and self.keys is self._keys_in_buffer and self._end + given <= self._buffers[0].shape[2]:
            self._buffers[0].narrow(2, self._end, given).copy_(k)
            self._buffers[1].narrow(2, self._end, given).copy_(v)
            k, v = (buffer.narrow(2, self._end - past, past + given) for buffer in self._buffers)
            self._end += new
        else:
            if past:
                k, v = torch.cat([self.keys, k], 2), torch.cat([self.values, v], 2)
            room = max(kept // 8, 16 * self.rows_per_token * given // new)
            self._buffers = [F.pad(x.narrow(2, past + new - kept, kept), (0, 0, 0, room)).contiguous() for x in (k, v)]
            self._end = kept
        self.keys, self.values = (buffer.narrow(2, self._end - kept, kept) for buffer in self._buffers)
        self._keys_in_buffer, self.is_initialized = self.keys, True
        self.cumulative_length += new // self.rows_per_token
        return k, v

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, *unused: Any) -> None:
        raise NotImplementedError("The cache of a Hidden Decoding model cannot be rolled back.")


class StateCache(LayerCache):
    """Of a recurrent layer. `keys` are its convolution's last inputs and `values` its state, so beams reorder both."""

    def replace(self, inputs: Tensor, state: Tensor, new_tokens: int) -> None:
        self.keys, self.values, self.is_initialized = inputs, state, True
        self.cumulative_length += new_tokens


class StreamCache(Cache):
    def __init__(self, config: HiddenDecodingConfig) -> None:
        layers = [
            (StateCache if config.is_recurrent(layer) else LayerCache)(config.rows_per_token(layer), window)
            for layer, window in enumerate(config.hd_windows)
        ]
        super().__init__(layers=layers)
