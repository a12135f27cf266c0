"""The export's convolutions and recurrences, which carry their state in the cache."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.delta_rule import convolution_taps, convolve
from hdkernels.state_space import chunked_state_space
from hdtrain.hf.modeling.mamba import StateSpaceWeights
from hdtrain.hf.modeling.step import Step


class RunningState:
    """Of one recurrent layer, during one pass. Its tensors are [batch, tokens, streams, ·]."""

    def __init__(self, step: Step, layer: int, like: Tensor) -> None:
        self._cache = None if step.cache is None else step.cache.layers[layer]
        self._real = None if step.real is None else step.real[:, -like.shape[1] :, None, None].to(like.device)
        self._positions = None if step.positions_in_documents is None else step.positions_in_documents.to(like.device)
        self._inputs = self._state = None
        if self._cache is not None and self._cache.get_seq_length():
            self._inputs, self._state = self._cache.keys, self._cache.values

    def _of_real_tokens(self, x: Tensor) -> Tensor:
        return x if self._real is None else torch.where(self._real, x, 0)

    def convolved(self, x: Tensor, weight: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        size = weight.shape[-1]
        earlier = x.new_zeros(len(x), size - 1, *x.shape[2:]) if self._inputs is None else self._inputs
        inputs = torch.cat([earlier, self._of_real_tokens(x)], 1)
        self._inputs = inputs[:, x.shape[1] :].clone()
        return F.silu(convolve(convolution_taps(inputs, size, self._positions), weight) + bias).to(x.dtype)

    def recur(
        self, rule: Callable[..., tuple[Tensor, Tensor]], qkv: list[Tensor], log_decay: Tensor, strength: Tensor
    ) -> Tensor:
        """After `convolved`. q, k and v have their streams among their heads. Padding neither writes nor forgets."""
        log_decay, strength = (self._of_real_tokens(x).flatten(2) for x in (log_decay, strength))
        with torch.autocast(strength.device.type, enabled=False):  # the state needs float32
            out, state = rule(*qkv, log_decay, strength, self._positions, self._state)
        if self._cache is not None:
            self._cache.replace(self._inputs, state, out.shape[1])
        return out


class StateSpace(nn.Module):
    def __init__(self, layer: int, weights: Callable[[], StateSpaceWeights]) -> None:
        super().__init__()
        self.layer, self.weights = layer, weights

    def forward(self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, step: Step) -> Tensor:
        weights, running = self.weights(), RunningState(step, self.layer, x)
        mixed = running.convolved(torch.cat([x, b, c], -1), torch.cat(weights.convolutions), torch.cat(weights.biases))
        x, b, c = mixed.split([each.shape[-1] for each in (x, b, c)], -1)
        x, step_size = x.unflatten(-1, (dt.shape[-1], -1)), F.softplus(dt.float() + weights.dt_bias)
        log_decay = -weights.A_log.float().exp() * step_size
        out = running.recur(chunked_state_space, [c, b, x.flatten(2, 3)], log_decay, step_size)
        return (out.reshape(x.shape) + x * weights.D.to(x.dtype)[:, None]).flatten(3)
