"""Each CUDA backend through its library's real Python layer or signatures, over a stub for the compiled part."""

import runpy
import sys
from contextlib import contextmanager
from itertools import accumulate
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import Tensor

from hdkernels import Documents, cudnn, flash2, flash3, flash4, stream_attention, te, torch_cuda
from hdkernels.reference import dense_attention
from hdtrain.doctor.attention import check_earlier_keys
from tests.kernels import stubs
from tests.kernels.sources import FLASH_ATTN, TRANSFORMER_ENGINES, fetched, signature_in
from tests.kernels.test_streams import assert_within_bf16_rounding, case


@contextmanager
def importable(folder, backend, modules):
    """`backend` finds its library in `folder`, and `modules` in place of the compiled ones."""

    def flash_modules():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_attn")}

    installed = flash_modules()
    sys.modules |= modules
    sys.path.insert(0, str(folder))
    backend.library.cache_clear()
    try:
        yield backend.library()
    finally:
        sys.path.remove(str(folder))
        backend.library.cache_clear()
        flash_modules()
        sys.modules |= installed


@pytest.fixture(scope="module")
def flash2_layer():
    with importable(fetched(FLASH_ATTN), flash2, {"flash_attn_2_cuda": stubs.Flash2Extension}) as layer:
        for operator in (layer._flash_attn_varlen_forward, layer._flash_attn_varlen_backward):
            operator.register_kernel("cpu", operator._init_fn)
        yield layer


@pytest.fixture
def flash3_layer():
    modules = {name: ModuleType(name) for name in ("flash_attn_3", "flash_attn_3._C")}
    with importable(fetched(FLASH_ATTN) / "hopper", flash3, modules) as layer:
        layer.flash_attn_3_cuda = stubs.Flash3Extension
        yield layer


@pytest.fixture
def flash3_operators(monkeypatch):
    """After 2.8.3 its functions became operators, with a window of two arguments, and `is_causal` in one of them."""

    @torch.library.custom_op("hdtrain_tests::flash3_forward", mutates_args=())
    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size_left: int = -1,
        window_size_right: int = -1,
    ) -> tuple[Tensor, Tensor]:
        packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return stubs.Kernel(*packing, softmax_scale, causal, window_size_left, window_size_right).forward(q, k, v)

    @torch.library.custom_op("hdtrain_tests::flash3_backward", mutates_args=("dq", "dk", "dv"))
    def backward(
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        softmax_lse: Tensor,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        dq: Tensor | None = None,
        dk: Tensor | None = None,
        dv: Tensor | None = None,
        softmax_scale: float | None = None,
        is_causal: bool = False,
        window_size_left: int = -1,
        window_size_right: int = -1,
        deterministic: bool = False,
    ) -> Tensor:
        packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        kernel = stubs.Kernel(*packing, softmax_scale, is_causal, window_size_left, window_size_right)
        return kernel.backward(dout, q, k, v, out, softmax_lse, dq, dk, dv)[-1]

    library = SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward)
    monkeypatch.setattr(flash3, "library", lambda: library)


@pytest.fixture
def flash4_stub(monkeypatch):
    """For values. The real library takes the same calls on the null GPU."""
    library = SimpleNamespace(_flash_attn_fwd=stubs.flash4_forward, _flash_attn_bwd=stubs.flash4_backward)
    monkeypatch.setattr(flash4, "library", lambda: library)


@pytest.fixture
def torch_operators():
    """Torch's dispatcher checks each call against the operator's schema."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", stubs.torch_forward, "CPU")
        library.impl("_flash_attention_backward", stubs.torch_backward, "CPU")
        library.impl("_cudnn_attention_forward", stubs.cudnn_forward, "CPU")
        library.impl("_cudnn_attention_backward", stubs.cudnn_backward, "CPU")
        yield


def cases(device="cpu"):
    """Random ones, then one whose K and V lie at odd offsets in a wider tensor, then one-token documents alone."""
    yield from (case(seed, torch.bfloat16, device) for seed in range(16))
    generator = torch.Generator().manual_seed(0)
    for lengths, query_streams in (([9, 4], 1), ([9, 4], 2), ([1, 1, 1], 1)):
        joined = torch.randn(sum(lengths), 2, 3 + 4 * 16, generator=generator).to(device, torch.bfloat16)
        q, k, v, grad = (part.unflatten(-1, (2, 8)) for part in joined[..., 3:].chunk(4, dim=-1))
        tensors = [q[:, -query_streams:], k, v, grad[:, -query_streams:].contiguous()]
        yield tensors, Documents(lengths, device), {"cross_stream": True, "window": None}


@pytest.mark.parametrize(
    ("backend", "library"),
    [
        (flash2, "flash2_layer"),
        (flash3, "flash3_layer"),
        (flash3, "flash3_operators"),
        (flash4, "flash4_stub"),
        (torch_cuda, "torch_operators"),
    ],
)
def test_output_and_gradients_match_a_dense_mask(backend, library, request):
    request.getfixturevalue(library)
    for arguments in cases():
        assert_within_bf16_rounding(*arguments, backend)
    for window in (None, 5):
        assert check_earlier_keys("", backend, window, torch.bfloat16, 16).passed


@pytest.mark.parametrize(("backend", "library"), [(flash2, "flash2_layer"), (torch_cuda, "torch_operators")])
def test_many_more_keys_than_queries_are_not_expanded_to_the_q_heads(backend, library, request, monkeypatch):
    request.getfixturevalue(library)
    generator, heads = torch.Generator().manual_seed(0), []
    q, grad, k, v = (torch.randn(40, count, 16, generator=generator).bfloat16() for count in (8, 8, 2, 2))
    exact = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    dense = dense_attention(*(x[:, None] for x in exact), Documents([40], "cpu"), cross_stream=False)[-5:, 0]
    dq, dk, dv = torch.autograd.grad(dense, exact, grad[-5:].double())

    monkeypatch.setattr(backend, "heads_first", lambda lse: heads.append(lse.shape[1]) or lse.T.contiguous())
    documents = Documents([5], "cpu", key_lengths=[40])
    results = backend.forward(q[-5:], k, v, documents, None)
    gradients = backend.backward(grad[-5:], q[-5:], k, v, *results, documents, None)
    assert heads == [2] * 4
    for actual, expected in zip(gradients, (dq[-5:], dk, dv), strict=True):
        assert (actual - expected).norm() < 2**-7 * expected.norm()


def test_cudnn_matches_a_dense_mask_and_refuses_a_window(torch_operators):
    for tensors, documents, settings in cases():
        assert_within_bf16_rounding(tensors, documents, settings | {"window": None}, cudnn)
    with pytest.raises(ValueError, match="no windows"):
        stream_attention(*3 * [torch.zeros(9, 1, 1, 8)], Documents([9]), cross_stream=True, window=2, backend=cudnn)


def test_cudnn_passes_on_a_packing_whose_workspace_would_be_quadratic(monkeypatch):
    """33 documents in 32K, one of them long: 64 times the memory of their rows."""
    monkeypatch.setattr(torch_cuda, "forward", lambda *arguments: "by torch's own")
    rows = torch.empty(2**15, 1, 8)
    assert cudnn.forward(rows, rows, rows, Documents([2**15 - 32 * 8, *32 * [8]]), None) == "by torch's own"
    assert not cudnn._is_beyond(rows, Documents(32 * [2**10]))


@pytest.fixture
def flash_attns_reference(monkeypatch):
    """What flash-attn's own tests hold its kernels to."""
    folder = fetched(FLASH_ATTN) / "hopper"
    monkeypatch.syspath_prepend(folder)
    yield runpy.run_path(str(folder / "test_util.py"))["attention_ref"]
    del sys.modules["padding"]  # its neighbour, which it imports


@pytest.mark.parametrize("window", [(-1, -1), (0, 0), (2, 0)], ids=str)
def test_the_stub_computes_what_flash_attns_own_reference_does(flash2_layer, flash_attns_reference, window):
    """Else a backend and the stub could share a misreading: of a window, of grouped heads, or of more keys."""
    queries, keys, generator = [5, 4], [5, 9], torch.Generator().manual_seed(0)
    q, grad = torch.randn(2, sum(queries), 4, 8, generator=generator).bfloat16()
    k, v = torch.randn(2, sum(keys), 2, 8, generator=generator).bfloat16()
    inputs, mask = [x.requires_grad_() for x in (q, k, v)], {"causal": True, "window_size": window}
    bounds = (torch.tensor([0, *accumulate(lengths)], dtype=torch.int32) for lengths in (queries, keys))
    out = flash2_layer.flash_attn_varlen_func(*inputs, *bounds, max(queries), max(keys), **mask)

    exact = [x.detach().float().requires_grad_() for x in inputs]
    documents = zip(
        *(x[None].split(lengths, 1) for x, lengths in zip(exact, (queries, keys, keys), strict=True)), strict=True
    )
    expected = torch.cat([flash_attns_reference(*document, **mask)[0][0] for document in documents])
    torch.testing.assert_close(out, expected.bfloat16())
    mine = torch.cat([x.flatten() for x in torch.autograd.grad(out, inputs, grad)])
    theirs = torch.cat([x.flatten() for x in torch.autograd.grad(expected, exact, grad.float())])
    assert (mine - theirs).norm() < 2**-7 * theirs.norm()


@pytest.mark.parametrize("release", TRANSFORMER_ENGINES)
def test_te_is_called_by_its_real_signatures(release, monkeypatch):
    file = fetched(release) / "transformer_engine/pytorch/attention/dot_product_attention/dot_product_attention.py"

    def dot_product_attention(*args, **kwargs):
        built = signature_in(file, "DotProductAttention.__init__").bind(None, *args, **kwargs).arguments
        assert (built["qkv_format"], built["attn_mask_type"]) == ("thd", "padding_causal")

        def forward(*args, **kwargs):
            given = signature_in(file, "DotProductAttention.forward").bind(None, *args, **kwargs).arguments
            q, k, v = (given[f"{name}_layer"] for name in ("query", "key", "value"))
            assert q.shape[1:] == (built["num_attention_heads"], built["kv_channels"])
            assert k.shape[1] == built["num_gqa_groups"]
            assert all(x.is_contiguous() and x.storage_offset() == 0 for x in (q, k, v)) and k.stride() == v.stride()
            packing = (given[name] for name in ("cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"))
            return stubs.Kernel(*packing, None, True, *given["window_size"]).forward(q, k, v)[0].flatten(1)

        return forward

    monkeypatch.setattr(te, "library", lambda: SimpleNamespace(DotProductAttention=dot_product_attention))
    monkeypatch.setattr(te, "_attention", te._attention.__wrapped__)
    for tensors, documents, settings in cases():
        if settings["cross_stream"] and tensors[0].shape[1] < tensors[1].shape[1]:
            with pytest.raises(ValueError, match="returns its LSE"):
                stream_attention(*tensors[:3], documents, **settings, backend=te)
        else:
            assert_within_bf16_rounding(tensors, documents, settings, te)
