"""Linears and norms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hdtrain.hf.modeling.configuration import HiddenDecodingConfig

FEW_ROWS = 32


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.float32 and 1 < x.numel() // self.in_features <= FEW_ROWS:
            # BLAS reads the weights once for a few rows only if they are the left factor.
            out = (self.weight @ x.reshape(-1, self.in_features).contiguous().T).T.contiguous().view(*x.shape[:-1], -1)
            return out if self.bias is None else out + self.bias
        return F.linear(x, self.weight, self.bias)


class ZeroCenteredRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float() + 1, self.eps).to(x.dtype)


def make_norm(config: HiddenDecodingConfig, width: int, present: bool = True, eps: float | None = None) -> nn.Module:
    kind = ZeroCenteredRMSNorm if config.zero_centered_norms else nn.RMSNorm
    return kind(width, eps or config.rms_norm_eps) if present else nn.Identity()
