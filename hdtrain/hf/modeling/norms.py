"""RMS norms, also for the mixed precisions of autocast and of quantised models."""

import torch.nn.functional as F
from torch import Tensor, nn

from hdtrain.hf.modeling.configuration import HiddenDecodingConfig


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.to(self.weight.dtype), self.normalized_shape, self.weight, self.eps).to(x.dtype)


class ZeroCenteredRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float() + 1, self.eps).to(x.dtype)


def make_norm(config: HiddenDecodingConfig, width: int, eps: float | None = None) -> nn.Module:
    return (ZeroCenteredRMSNorm if config.model.zero_centered_norms else RMSNorm)(width, eps or config.rms_norm_eps)
