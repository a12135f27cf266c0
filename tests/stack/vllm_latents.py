"""The plug-in's call of vLLM's Triton kernel, in Triton's interpreter, against its CPU kernel."""

import torch

from hdtrain_vllm import kernels

torch.manual_seed(0)
kernels.WIDE_BLOCK, kernels.WIDE_PROGRAMS = 5, 10
# A new prompt, a later chunk, a decoding step, and a request that is only padding.
starts, lengths = torch.tensor([0, 3, 7, 8, 8], dtype=torch.int32), torch.tensor([3, 37, 18, 0], dtype=torch.int32)
batch = kernels.Batch(starts, lengths, torch.randperm(12, dtype=torch.int32).view(4, 3), None, 8, 4, 37)
# A latent of 32 with 16 rotated dimensions, and then K and V of 32 each.
for size, row in ((48, 48), (32, 64)):
    q, cache = torch.randn(8, 2 * 20, size), torch.randn(12, 2, 16, row).transpose(1, 2)
    actual, expected = torch.zeros(2, 8, 2 * 20, 33)
    kernels.triton_wide(q, cache, batch, None, 0.2, actual)
    kernels.on_cpu(q, cache, batch, None, 0.2, expected)
    assert not actual[0, :, -1].isfinite().any()
    torch.testing.assert_close(actual[1:], expected[1:], atol=1e-4, rtol=0)
