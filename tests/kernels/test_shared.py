from functools import partial

import pytest
import torch

from hdkernels.reference import dense_attention
from hdkernels.shared import shared_kv_attention
from tests.kernels.test_streams import case, output_and_gradients


@pytest.mark.parametrize("seed", range(40))
def test_output_and_gradients_match_a_dense_mask(seed):
    arguments = case(seed, torch.float64)
    expected = output_and_gradients(partial(dense_attention, shared_kv=True), *arguments)
    torch.testing.assert_close(output_and_gradients(shared_kv_attention, *arguments), expected, atol=1e-12, rtol=0)
