"""Each attention back end against the definition, which sees each document alone."""

import itertools
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.kernels import arch
from headrace.kernels.attention.backend import Packing, attend, choose_backend
from headrace.kernels.attention.sinks import add_sinks, sinks_gradient
from headrace.kernels.attention.varlen_attention import varlen_attention
from headrace.kernels.forest import Forest, link_tokens
from headrace.kernels.selection import triton_kernel
from tests.tiny import relative_error


def geometry(rows, device):
    """`rows` has the lengths of each sequence's documents. A negative one is padding."""
    counts = [*itertools.chain(*rows)]
    positions = np.concatenate([np.arange(abs(n), dtype=np.int32) for n in counts]).reshape(len(rows), -1)
    real = np.repeat(np.greater(counts, 0), np.abs(counts)).reshape(positions.shape)
    packing = Packing(max(counts), one_per_row=len(counts) == len(rows))
    return Forest(*(torch.from_numpy(x).to(device) for x in (positions, *link_tokens(positions, real)))), packing


def operands(tokens, heads, kv_heads, size, value_size, sinks, device, dtype):
    """q, k, v and perhaps the sinks; and a gradient of the result. v is a column range, as it is in a stage."""
    torch.manual_seed(0)
    shapes = [(heads, size), (kv_heads, size), (2 * kv_heads, value_size), (heads, value_size)]
    q, k, v, dout = (torch.randn(tokens, *shape, device=device).to(dtype) for shape in shapes)
    return [q, k, v[:, kv_heads:], *([torch.linspace(-2, 7, heads, device=device)] if sinks else [])], dout


def definition(q, k, v, scale, window, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).exp().tril().triu(1 - (window or len(q)))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def errors(rows, sizes, window, sinks, device, dtype, attend=attend):
    """Of the result and of each gradient."""
    lengths = [part for n in itertools.chain(*rows) for part in ([n] if n > 0 else [1] * -n)]
    leaves, dout = operands(sum(lengths), *sizes, sinks, device, dtype)
    scale = 1.3 * sizes[2] ** -0.5
    out, backward = attend(*leaves[:3], *geometry(rows, device), scale, window, *leaves[3:])
    exact = [x.detach().float().requires_grad_() for x in leaves]
    parts = zip(*(x.split(lengths) for x in exact[:3]), strict=True)
    expected = torch.cat([definition(*qkv, scale, window, *exact[3:]) for qkv in parts])
    ours = backward(dout, *leaves[:3], sinks)[: len(leaves)]
    theirs = torch.autograd.grad(expected, exact, dout.float())
    return [*map(relative_error, (out, *ours), (expected, *theirs))]


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("sinks", [False, True])
def test_masked_attention(window, sinks):
    measured = errors([[9, 1, 4, -2], [16]], (6, 2, 10, 14), window, sinks, "cpu", torch.float32)
    assert all(error < 1e-5 for error in measured), measured


def in_triton(q, k, v, forest, packing, scale, window, sinks=None, earlier_queries=None):
    return triton_kernel(varlen_attention.__wrapped__)(q, k, v, forest, scale, window, sinks, earlier_queries)


@pytest.mark.parametrize(
    ("rows", "sizes", "window", "sinks"),
    [
        ([[38, 1, 2, 9], [17, 16, -17], [-50]], (4, 2, 10, 14), None, False),
        ([[70, 1, 2, 17], [90]], (2, 1, 16, 16), 37, True),
        ([[1] * 20 + [15]], (3, 3, 16, 16), 1, True),
        ([[3]], (1, 1, 2, 2), 50, False),
        ([[41, 26]], (2, 1, 192, 128), None, False),
        ([[41, 26]], (2, 2, 72, 80), None, False),
    ],
)
def test_the_triton_kernels_in_fp32(rows, sizes, window, sinks):
    pytest.importorskip("triton")
    measured = errors(
        rows, sizes, window, sinks, "cuda" if torch.cuda.is_available() else "cpu", torch.float32, in_triton
    )
    assert all(error < 1e-5 for error in measured), measured


@pytest.mark.parametrize("rows", [[[32]], [[20, 12]]], ids=["whole", "packed"])
def test_backward_keeps_no_operand_alive(rows, device):
    leaves, _ = operands(32, 4, 2, 16, 16, True, device, torch.bfloat16)
    storages = [weakref.ref(x.untyped_storage()) for x in leaves[:3]]
    kept = attend(*leaves[:3], *geometry(rows, device), 0.1, None, leaves[3])
    assert all(storage() is not None for storage in storages)
    del leaves
    assert all(storage() is None for storage in storages), kept


def test_sinks_can_be_added_afterwards():
    (q, k, v, sinks), dout = operands(9, 3, 3, 10, 14, True, "cpu", torch.float32)
    expected = definition(q, k, v, 0.4, None, sinks.requires_grad_())
    with torch.no_grad():
        out = definition(q, k, v, 0.4, None)
        lse = (torch.einsum("qhd,khd->hqk", q, k) * 0.4).exp().tril().sum(-1).log()
        dsinks = sinks_gradient(dout, out, add_sinks(out, lse[None], sinks), sinks)
    assert relative_error(out, expected) < 1e-5
    assert relative_error(dsinks, *torch.autograd.grad(expected, sinks, dout)) < 1e-5


# heads, KV heads, and the sizes of q and of v
QWEN3 = (32, 4, 128, 128)
GPT_OSS = (64, 8, 64, 64)
MOONLIGHT = (16, 16, 192, 128)
WHOLE = [[600], [600]]
SHORT = [[250], [250]]
PACKED = [[333, 1, 129, 100, -37], [600]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "rows", "sizes", "window", "sinks"),
    [
        ("cudnn", SHORT, GPT_OSS, None, True),
        ("triton", WHOLE, GPT_OSS, None, True),
        ("triton", WHOLE, GPT_OSS, 128, True),
        ("triton", PACKED, GPT_OSS, None, True),
        ("triton", PACKED, GPT_OSS, 128, True),
        ("triton", PACKED, (6, 2, 10, 14), 5, True),
        ("triton", PACKED, (2, 1, 256, 256), None, False),
        ("triton", PACKED, (16, 8, 256, 256), 100, False),
        ("triton", PACKED, (8, 1, 512, 512), None, False),
        ("triton", PACKED, (4, 2, 96, 96), None, False),
        ("cudnn", SHORT, QWEN3, None, False),
        ("triton", WHOLE, QWEN3, None, False),
        ("triton", PACKED, QWEN3, None, False),
        ("triton", [[2500, 1596], [-4096], [50] * 81 + [46]], (8, 2, 128, 128), None, False),
        ("cudnn", WHOLE, MOONLIGHT, None, False),
        ("triton", PACKED, MOONLIGHT, None, False),
    ],
)
def test_fused_attention(backend, rows, sizes, window, sinks, tiles):
    packing = geometry(rows, "cpu")[1]
    chosen = choose_backend(torch.device("cuda"), torch.bfloat16, sizes[2], window, packing, sizes[3], sizes[0])
    depends_on_the_gpu = rows == WHOLE and window is None
    if not depends_on_the_gpu or arch.is_hopper(torch.device("cuda")):
        assert chosen == backend
    measured = errors(rows, sizes, window, sinks, "cuda", torch.bfloat16)
    print(f"errors {chosen} {sizes} window={window}:", *(f"{error:.4f}" for error in measured))
    assert all(error < 1e-2 for error in measured), measured


@pytest.mark.parametrize(
    ("is_hopper", "size", "heads", "length", "backend"),
    [
        (True, 128, 16, 4096, "triton"),
        (True, 64, 64, 2048, "triton"),
        (True, 64, 16, 1024, "triton"),
        (True, 64, 16, 512, "cudnn"),
        (True, 128, 32, 32768, "cudnn"),
        (True, 96, 32, 4096, "cudnn"),
        (False, 128, 32, 4096, "cudnn"),
    ],
)
def test_whole_sequences_leave_cudnn_only_where_it_is_slower(monkeypatch, is_hopper, size, heads, length, backend):
    monkeypatch.setattr(arch, "is_hopper", lambda _: is_hopper)
    packing = Packing(length, one_per_row=True)
    assert choose_backend(torch.device("cuda"), torch.bfloat16, size, None, packing, size, heads) == backend


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("sizes", "window", "sinks"),
    [(GPT_OSS, None, True), (GPT_OSS, 128, True), (MOONLIGHT, None, False), ((8, 1, 512, 512), None, False)],
)
def test_memory_grows_linearly_with_the_row(packed, sizes, window, sinks):
    def peak(tokens):
        leaves, dout = operands(tokens, *sizes, sinks, "cuda", torch.bfloat16)
        forest, packing = geometry([[tokens - 100, 100] if packed else [tokens]], "cuda")
        layout = forest, replace(packing, longest=8192)  # Both lengths take the same kernels.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        attend(*leaves[:3], *layout, 0.1, window, *leaves[3:])[1](dout, *leaves[:3], sinks)
        return torch.cuda.max_memory_allocated() - before

    assert peak(8192) < 4.5 * peak(2048)
