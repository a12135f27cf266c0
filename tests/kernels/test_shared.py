from functools import partial

import pytest
import torch

from hdkernels import stream_attention
from hdkernels.reference import dense_attention
from hdkernels.shared import shared_kv_attention
from tests.kernels.test_streams import case, output_and_gradients


@pytest.mark.parametrize("seed", range(40))
def test_output_and_gradients_match_a_dense_mask(seed):
    arguments = case(seed, torch.float64)
    expected = output_and_gradients(partial(dense_attention, shared_kv=True), *arguments)
    torch.testing.assert_close(output_and_gradients(shared_kv_attention, *arguments), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("shared_kv", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_sinks_join_the_softmax_once(seed, shared_kv):
    (q, k, v, grad), documents, settings = case(seed, torch.float64)
    sinks = torch.linspace(-2, 3, q.shape[2], dtype=torch.float64)

    def results(attention):
        def with_sinks(q, k, v, sinks, documents, **settings):
            return attention(q, k, v, documents, **settings, sinks=sinks)

        return output_and_gradients(with_sinks, [q, k, v, sinks, grad], documents, settings)

    actual = results(shared_kv_attention if shared_kv else stream_attention)
    torch.testing.assert_close(actual, results(partial(dense_attention, shared_kv=shared_kv)), atol=1e-12, rtol=0)
