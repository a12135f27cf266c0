import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hdkernels import Documents, stream_attention, torch_cpu
from hdkernels.reference import dense_attention


def case(seed, dtype, device="cpu"):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    documents = Documents(rng.choices([1, 2, 9, 70, 150], k=rng.randint(1, 3)), device)
    streams, kv_heads = rng.choice([1, 2, 3, 4]), rng.choice([1, 2])
    q_shape = (documents.total, rng.choice([1, streams]), kv_heads * rng.choice([1, 3]), 8)
    kv_shape = (documents.total, streams, kv_heads, 8)
    tensors = [torch.randn(s, generator=generator).to(device, dtype) for s in (q_shape, kv_shape, kv_shape, q_shape)]
    return tensors, documents, {"cross_stream": rng.random() < 0.7, "window": rng.choice([None, 1, 2, 5, 66])}


def output_and_gradients(attention, tensors, documents, settings):
    *inputs, grad = (tensor.detach().requires_grad_() for tensor in tensors)
    out = attention(*inputs, documents, **settings)
    return [tensor.double() for tensor in (out, *torch.autograd.grad(out, inputs, grad))]


@pytest.mark.parametrize("seed", range(80))
def test_output_and_gradients_match_a_dense_mask(seed):
    arguments = case(seed, torch.float64)
    expected = output_and_gradients(dense_attention, *arguments)
    torch.testing.assert_close(output_and_gradients(stream_attention, *arguments), expected, atol=1e-12, rtol=0)


def assert_within_bf16_rounding(tensors, documents, settings, backend=None):
    expected = output_and_gradients(dense_attention, [tensor.double() for tensor in tensors], documents, settings)
    actual = output_and_gradients(stream_attention, tensors, documents, settings | {"backend": backend})
    scale = max(tensor.norm() for tensor in expected)
    assert all((mine - exact).norm() < 2**-7 * scale for mine, exact in zip(actual, expected, strict=True))


@pytest.mark.parametrize("seed", range(16))
def test_bf16_stays_within_its_rounding(seed):
    assert_within_bf16_rounding(*case(seed, torch.bfloat16))


@pytest.mark.parametrize("seed", range(20))
def test_the_cpu_backward_pass_in_many_strips(seed, monkeypatch):
    monkeypatch.setattr(torch_cpu, "STRIP", 32)
    test_output_and_gradients_match_a_dense_mask(seed)


def test_a_strided_last_dimension_is_read_correctly():
    tensors, documents, settings = case(3, torch.float64)
    strided = [torch.stack([tensor, -tensor], -1)[..., 0] for tensor in tensors]
    torch.testing.assert_close(
        output_and_gradients(stream_attention, strided, documents, settings),
        output_and_gradients(dense_attention, tensors, documents, settings),
    )


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


@pytest.mark.parametrize("query_streams", [1, 4])
@pytest.mark.parametrize("cross_stream", [False, True])
@pytest.mark.parametrize("window", [None, 32])
def test_nothing_larger_than_the_inputs_is_built(query_streams, cross_stream, window):
    q, k = torch.randn(512, query_streams, 2, 8), torch.randn(512, 4, 2, 8)
    with LargestTensor() as largest:
        settings = {"cross_stream": cross_stream, "window": window}
        output_and_gradients(stream_attention, [q, k, k, q], Documents([512]), settings)
    assert largest.size <= k.numel()


def test_shapes_that_do_not_fit_are_refused():
    q = torch.randn(6, 2, 2, 8)
    with pytest.raises(ValueError, match="documents of 5 tokens"):
        stream_attention(q, q, q, Documents([2, 3]), cross_stream=True)
    with pytest.raises(ValueError, match="at least one token"):
        Documents([2, 0])
