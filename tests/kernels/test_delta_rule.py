import random
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from hdkernels import Documents, stream_delta_rule
from hdkernels.reference import recurrent_delta_rule
from hdkernels.stream_delta_rule import in_fla, in_torch
from hdtrain.doctor.recurrence import Recurrence, check_recurrence

chunked = partial(stream_delta_rule.stream_delta_rule, backend=in_torch)
SIZES = Recurrence("DeltaNet", recurrent_delta_rule, heads=2, key_dim=16, value_dim=8)


def case(seed, decay):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    documents = Documents(rng.choices([1, 2, 9, 63, 64, 70], k=rng.randint(1, 4)))
    rows, heads = (documents.total, rng.choice([1, 3])), rng.choice([2, 4])
    shapes = (2, 8), (2, 8), (heads, 5), (heads,), (heads,)
    q, k, v, log_decay, beta = (torch.randn(*rows, *shape, generator=generator).double() for shape in shapes)
    return [q, k, v, -decay * log_decay.abs(), beta.sigmoid()], documents


def output_and_gradients(rule, tensors, documents):
    inputs = [tensor.detach().requires_grad_() for tensor in tensors]
    out = rule(*inputs, documents)
    return [tensor.double() for tensor in (out, *torch.autograd.grad(out, inputs, tensors[2].flip(0)))]


@pytest.mark.parametrize("decay", [0.02, 30])
@pytest.mark.parametrize("seed", range(10))
def test_chunks_give_the_output_and_gradients_of_the_recurrence(seed, decay):
    tensors, documents = case(seed, decay)
    expected = output_and_gradients(recurrent_delta_rule, tensors, documents)
    torch.testing.assert_close(output_and_gradients(chunked, tensors, documents), expected, atol=1e-11, rtol=0)
    single = output_and_gradients(chunked, [tensor.float() for tensor in tensors], documents)
    assert all((mine - exact).norm() < 2e-6 * expected[1].norm() for mine, exact in zip(single, expected, strict=True))


def test_nothing_at_all_crosses_a_document_or_a_stream():
    documents = Documents([50, 30, 60])
    inputs = [torch.randn(140, 3, 2, *size).requires_grad_() for size in ((4,), (4,), (4,), (), ())]
    out = chunked(*inputs[:3], -0.01 * inputs[3].abs(), inputs[4].sigmoid(), documents)
    for gradient in torch.autograd.grad(out[50:80, 1].sum(), inputs):
        assert gradient[50:80, 1].any()
        gradient[50:80, 1] = 0
        assert gradient.abs().max() < 1e-12  # the decay's sums cancel to within rounding


def test_fla_gets_its_inputs_as_it_documents_them(monkeypatch):
    """For values. The real library takes the same call on the null GPU."""

    def stub(q, k, v, g, beta, *, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu):
        assert use_qk_l2norm_in_kernel and len(q) == 1
        assert torch.equal(cu_seqlens, cu_seqlens_cpu) and g.dtype == torch.float32
        documents = Documents(end - start for start, end in pairwise(cu_seqlens.tolist()))
        inputs = (tensor.float().transpose(0, 1) for tensor in (q, k, v, g, beta))
        return recurrent_delta_rule(*inputs, documents).transpose(0, 1).to(v.dtype), None

    monkeypatch.setattr(stream_delta_rule, "library", lambda: SimpleNamespace(chunk_gated_delta_rule=stub))
    assert check_recurrence("fla", in_fla, torch.bfloat16, SIZES).passed


def test_the_doctor_finds_a_backend_that_ignores_the_documents():
    def careless(inputs, documents):
        return in_torch(inputs, Documents([documents.total]))

    assert check_recurrence("torch", in_torch, torch.bfloat16, SIZES).passed
    assert not check_recurrence("careless", careless, torch.bfloat16, SIZES).passed
