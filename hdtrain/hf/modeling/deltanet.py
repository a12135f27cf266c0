"""The export's gated DeltaNet."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdkernels.delta_rule import chunked_delta_rule, convolution_taps, convolve
from hdtrain.hf.modeling.layer import Parts, by_rows
from hdtrain.hf.modeling.norms import RMSNorm
from hdtrain.hf.modeling.step import Step


class GatedDeltaNet(nn.Module):
    def __init__(self, parts: Parts, layer: int) -> None:
        super().__init__()
        config = parts.config
        hidden, sizes = config.hidden_size, config.deltanet
        self.layer, self.sizes, heads = layer, sizes, sizes["value_heads"]
        keys, values = sizes["key_heads"] * sizes["key_dim"], heads * sizes["value_dim"]
        self.widths = [keys, keys, values]
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(hidden, width, bias=False) for width in self.widths)
        self.q_conv, self.k_conv, self.v_conv = (nn.Parameter(torch.zeros(w, sizes["conv_size"])) for w in self.widths)
        self.gate_proj = nn.Linear(hidden, values, bias=False)
        self.beta_proj, self.dt_proj = (nn.Linear(hidden, heads, bias=False) for _ in range(2))
        self.A_log, self.dt_bias = nn.Parameter(torch.zeros(heads)), nn.Parameter(torch.ones(heads))
        self.norm = RMSNorm(sizes["value_dim"], config.rms_norm_eps)
        self.out_proj = nn.Linear(values, hidden, bias=False)

    def forward(self, x: Tensor, source: Tensor, step: Step) -> Tensor:
        (batch, tokens, streams, _), sizes = source.shape, self.sizes
        qkv = torch.cat([by_rows(each, source) for each in (self.q_proj, self.k_proj, self.v_proj)], -1)
        beta = by_rows(self.beta_proj, source).sigmoid()
        log_decay = -self.A_log.float().exp() * F.softplus(by_rows(self.dt_proj, source).float() + self.dt_bias)
        if step.real is not None:  # padding neither writes nor forgets
            real = step.real[:, -tokens:, None, None].to(x.device)
            qkv, beta, log_decay = (torch.where(real, each, 0) for each in (qkv, beta, log_decay))

        cache = None if step.cache is None else step.cache.layers[self.layer]
        earlier, state = qkv.new_zeros(batch, sizes["conv_size"] - 1, *qkv.shape[2:]), None
        if cache is not None and cache.get_seq_length():
            earlier, state = cache.keys, cache.values
        inputs, positions = torch.cat([earlier, qkv], 1), step.positions_in_documents
        positions = None if positions is None else positions.to(x.device)
        taps = convolution_taps(inputs, sizes["conv_size"], positions)
        mixed = F.silu(convolve(taps, torch.cat([self.q_conv, self.k_conv, self.v_conv]))).to(x.dtype)
        head_sizes = sizes["key_dim"], sizes["key_dim"], sizes["value_dim"]
        parts = zip(mixed.split(self.widths, -1), head_sizes, strict=True)
        q, k, v = (part.reshape(batch, tokens, -1, size) for part, size in parts)  # streams among the heads
        with torch.autocast(x.device.type, enabled=False):  # its state needs float32
            out, state = chunked_delta_rule(q, k, v, log_decay.flatten(2), beta.flatten(2), positions, state)
        if cache is not None:
            cache.replace(inputs[:, tokens:].clone(), state, tokens)
        out = self.norm(out[:, -x.shape[1] :]).reshape(batch, x.shape[1], streams, -1)
        return by_rows(self.out_proj, out * F.silu(by_rows(self.gate_proj, x)))
