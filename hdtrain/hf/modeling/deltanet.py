"""The export's gated DeltaNet."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.delta_rule import chunked_delta_rule
from hdtrain.hf.modeling.layer import Parts, by_rows
from hdtrain.hf.modeling.norms import RMSNorm
from hdtrain.hf.modeling.recurrence import RunningState
from hdtrain.hf.modeling.step import Step


class GatedDeltaNet(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config = parts.config
        hidden, sizes = config.hidden_size, config.model.deltanet
        self.layer, self.sizes, heads = layer, sizes, sizes.value_heads
        keys, values = sizes.key_heads * sizes.key_dim, heads * sizes.value_dim
        self.widths = [keys, keys, values]
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, width, bias=False) for width in self.widths)
        self.q_conv, self.k_conv, self.v_conv = (nn.Parameter(torch.zeros(w, sizes.conv_size)) for w in self.widths)
        self.gate_proj = nn.Linear(hidden, values, bias=False)
        self.beta_proj, self.dt_proj = (nn.Linear(hidden, heads, bias=False) for _ in range(2))
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.ones(heads))
        self.norm = RMSNorm(sizes.value_dim, config.rms_norm_eps)
        self.out_proj = nn.Linear(values, hidden, bias=False)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        (batch, tokens, streams, _), sizes = source.shape, self.sizes
        qkv = torch.cat([by_rows(each, source) for each in (self.q_proj, self.k_proj, self.v_proj)], -1)
        beta = by_rows(self.beta_proj, source).sigmoid()
        log_decay = -self.A_log.float().exp() * F.softplus(by_rows(self.dt_proj, source).float() + self.dt_bias)
        running = RunningState(step, self.layer, source)
        mixed = running.convolved(qkv, torch.cat([self.q_conv, self.k_conv, self.v_conv]))
        head_sizes = sizes.key_dim, sizes.key_dim, sizes.value_dim
        parts = zip(mixed.split(self.widths, -1), head_sizes, strict=True)
        heads = [part.reshape(batch, tokens, -1, size) for part, size in parts]
        out = running.recur(chunked_delta_rule, heads, log_decay, beta)
        out = self.norm(out[:, -x.shape[1] :]).reshape(batch, x.shape[1], streams, -1)
        return by_rows(self.out_proj, out * F.silu(by_rows(self.gate_proj, x)))
