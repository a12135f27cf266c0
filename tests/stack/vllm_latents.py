"""The plug-in's call of vLLM's Triton kernel, in Triton's interpreter, against its CPU kernel."""

import torch

from hdtrain_vllm import kernels

torch.manual_seed(0)
kernels.CPU_HEAD_SIZES = ()  # the CUDA build lacks that kernel
kernels.WIDE_BLOCK, kernels.WIDE_PROGRAMS = 5, 10
# A new prompt, a later chunk, a decoding step, and a request that is only padding.
starts, lengths = torch.tensor([0, 3, 7, 8, 8], dtype=torch.int32), torch.tensor([3, 37, 18, 0], dtype=torch.int32)
batch = kernels.Batch(starts, lengths, torch.randperm(12, dtype=torch.int32).view(4, 3), None, 8, 4, 37)
# A latent of 32 with 16 rotated dimensions, and then K and V of 32 each.
for size, row in ((48, 48), (32, 64)):
    q, cache = torch.randn(8, 2 * 20, size), torch.randn(12, 2, 16, row).transpose(1, 2)
    for hides_itself in (False, True):
        outputs, sums = torch.zeros(2, 8, 2 * 20, 32), torch.zeros(2, 8, 2 * 20)
        for kernel, out, lse in zip((kernels.triton_wide, kernels.on_cpu), outputs, sums, strict=True):
            kernel(q, cache, batch, None, 0.2, out, lse if hides_itself else None)
        assert sums[:, 0].isfinite().any() != hides_itself
        for actual, expected in (outputs, sums):
            torch.testing.assert_close(actual[hides_itself:], expected[hides_itself:], atol=1e-4, rtol=0)
