from functools import partial

import pytest
import torch

from hdkernels import Documents, cpp_attention, stream_attention
from hdkernels.reference import dense_attention
from hdkernels.shared import shared_kv_attention
from tests.kernels.test_streams import assert_within_bf16_rounding, case, output_and_gradients


def assert_matches_a_dense_mask(tensors, documents, settings, attention=stream_attention, reference=dense_attention):
    expected = output_and_gradients(reference, [tensor.double() for tensor in tensors], documents, settings)
    actual = output_and_gradients(attention, tensors, documents, settings | {"backend": cpp_attention})
    scale = max(tensor.norm() for tensor in expected)
    assert all((mine - exact).norm() < 2e-6 * scale for mine, exact in zip(actual, expected, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_every_layer_kind_matches_a_dense_mask(seed):
    assert_matches_a_dense_mask(*case(seed, torch.float32))
    assert_matches_a_dense_mask(
        *case(seed, torch.float32), shared_kv_attention, partial(dense_attention, shared_kv=True)
    )
    assert_within_bf16_rounding(*case(seed, torch.bfloat16), cpp_attention)


@pytest.mark.parametrize("window", [None, 47, 48, 49, 64, 65])
@pytest.mark.parametrize("head_dim", [2, 16, 40, 64, 80, 128, 256])
def test_head_sizes_and_windows_around_the_edges_of_blocks(head_dim, window):
    documents = Documents([63, 64, 65, 1, 193])
    tensors = torch.randn(4, documents.total, 1, 2, head_dim, generator=torch.Generator().manual_seed(0))
    assert_matches_a_dense_mask(list(tensors), documents, {"cross_stream": True, "window": window})


def test_scores_far_apart_do_not_overflow():
    q, k, v = torch.randn(3, 100, 1, 1, 16, generator=torch.Generator().manual_seed(0))
    out = stream_attention(100 * q, 100 * k, v, Documents([100]), cross_stream=True, backend=cpp_attention)
    torch.testing.assert_close(out, dense_attention(100 * q, 100 * k, v, Documents([100]), cross_stream=True))


def test_nan_reaches_the_rows_that_see_it_and_no_other_document():
    q, k, v = torch.randn(3, 30, 1, 1, 16)
    k[12] = torch.nan
    out = stream_attention(q, k, v, Documents([10, 10, 10]), cross_stream=True, backend=cpp_attention)
    assert out.isnan().flatten(1).any(1).tolist() == [12 <= row < 20 for row in range(30)]


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    tensors, documents, settings = case(5, torch.float32)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(
            output_and_gradients(stream_attention, tensors, documents, settings | {"backend": cpp_attention})
        )
    torch.testing.assert_close(*results, atol=0, rtol=0)
