"""What `optim.name=muon` should do, by torch's own optimizers."""

import re

import torch

from hdtrain.backbone.tensors import is_trained


def assert_updated_as_torch_would(initial, gradients_of_steps, final, optim, lr):
    weights = {key: value.clone() for key, value in initial.items() if is_trained(key)}
    matrices = [key for key, value in weights.items() if value.dim() == 2]
    hidden = [key for key in matrices if key.startswith("layers.") and not re.search("_conv$|_biases$", key)]
    decayed = [key for key in matrices if key not in hidden and not key.endswith("_biases")]
    groups = [
        {"params": [weights[key] for key in decayed], "weight_decay": optim.weight_decay},
        {"params": [weights[key] for key in weights if key not in hidden + decayed], "weight_decay": 0},
    ]
    optimizers = (
        torch.optim.AdamW(groups, lr, (optim.beta1, optim.beta2), optim.eps),
        torch.optim.Muon(
            [weights[key] for key in hidden], lr, optim.weight_decay, optim.muon_momentum, adjust_lr_fn=optim.muon_scale
        ),
    )
    for gradients in gradients_of_steps:
        for key, weight in weights.items():
            weight.grad = gradients.get(key)
        for optimizer in optimizers:
            optimizer.step()
    for key, weight in weights.items():
        assert (final[key] - weight).norm() <= 1e-3 * (weight - initial[key]).norm(), key
