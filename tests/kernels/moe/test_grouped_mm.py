"""The grouped GEMMs against their references: with empty groups, one huge group, and sizes that fill no tile."""

import pytest
import torch

from headrace.kernels.moe import grouped_bias, grouped_mm
from tests.kernels.compare import DEVICE, assert_agree, assert_near

# Sizes that end within a second tile, and at a tile's edge. The interpreter only takes fp32's tiles, of 64 columns.
SEVERAL_TILES = [(72, 264), (128, 256)] if DEVICE == "cuda" else [(72, 88), (64, 128)]


@pytest.mark.parametrize("counts", [[0, 3, 0, 130, 64, 0], [0, 0, 300], [0, 0], [128, 1, 127]], ids=str)
@pytest.mark.parametrize(("inner", "outer"), [(20, 70), (48, 24), *SEVERAL_TILES])
def test_grouped_mm(dtype, counts, inner, outer, tiles):
    used = sum(counts)
    experts = len(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    tokens = torch.cat([torch.randint(0, 50, (used,)), torch.full((9,), 2**30)]).int()
    by_token = torch.randn(50, inner, dtype=dtype)
    by_row = torch.randn(used + 9, outer, dtype=dtype)
    by_row[used:] = torch.nan
    weight = torch.randn(experts, outer, inner, dtype=dtype)
    assert_agree(grouped_mm.grouped_mm, by_token, weight.mT, offsets, tokens, rows=used)
    assert_agree(grouped_mm.grouped_mm, by_row, weight, offsets, rows=used)

    fresh = torch.full_like(weight, torch.nan)
    held = torch.randn(experts, inner, outer)
    assert_agree(grouped_mm.grouped_wgrad, by_row, by_token, offsets, fresh, False, None, tokens, written=3)
    assert_agree(grouped_mm.grouped_wgrad, by_token, by_row, offsets, held, True, tokens, None, written=3)
    assert_agree(grouped_mm.grouped_wgrad, by_row, by_token, offsets, weight, True, None, tokens, written=3)


@pytest.mark.parametrize(
    ("counts", "inner", "outer"),
    [
        ([0, 3, 0, 130, 64, 0], 20, 70),
        ([0] * 380 + [2, 0, 65, 0], 40, 24),
        pytest.param([0, 3, 0, 700, 128, 0, 129, 0], 320, 2880, marks=pytest.mark.gpu),
    ],
    ids=["awkward", "many", "wide"],
)
def test_grouped_mm_with_biases(dtype, counts, inner, outer, tiles):
    used = sum(counts)
    experts = len(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    tokens = torch.cat([torch.randint(0, 50, (used,)), torch.full((9,), 2**30)]).int()
    x, dy = (torch.randn(used + 9, width, dtype=dtype) for width in (inner, outer))
    topk_weights, dtopk_weights = torch.rand(2, used + 9)
    x[used:] = torch.nan
    dy[used:] = torch.nan
    topk_weights[used:] = torch.nan
    weight = torch.randn(experts, inner, outer, dtype=dtype) * inner**-0.5  # Both terms count alike.
    biases = torch.randn(experts, outer, dtype=dtype)

    assert_agree(grouped_mm.grouped_mm, x, weight, offsets, tokens, None, None, biases, rows=used)
    assert_agree(grouped_mm.grouped_mm, x, weight, offsets, None, None, None, biases, topk_weights, rows=used)
    assert_agree(grouped_bias.add_topk_weight_grad, dy, biases, offsets, tokens, dtopk_weights, written=4)
    assert_agree(
        grouped_bias.grouped_bias_grad, dy, offsets, torch.full_like(biases, torch.nan), False, None, None, written=2
    )
    assert_agree(grouped_bias.grouped_bias_grad, dy, offsets, biases.float(), True, tokens, topk_weights, written=2)


@pytest.mark.parametrize(
    ("inner", "outer", "rank"),
    [
        (20, 70, 1),
        (70, 20, 8),
        (128, 64, 67),
        # FC1 and FC2 of Qwen3-30B-A3B
        *(pytest.param(2048, 1536, rank, marks=pytest.mark.gpu) for rank in (8, 5)),
        *(pytest.param(768, 2048, rank, marks=pytest.mark.gpu) for rank in (8, 16, 32, 64, 72)),
    ],
)
@pytest.mark.parametrize("picks", ["x", "dy"])
def test_grouped_mm_with_an_adapter(dtype, inner, outer, rank, picks, tiles):
    counts = [0, 3, 0, 130, 64, 0] if inner < 768 else [0, 3, 0, 700, 128, 0, 129, 0]
    used = sum(counts)
    experts = len(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    tokens = torch.cat([torch.randint(0, 50, (used,)), torch.full((9,), 2**30)]).int()
    x_tokens, dy_tokens = (tokens, None) if picks == "x" else (None, tokens)
    x, dy, lora_hidden = (torch.randn(used + 9, width, dtype=dtype) for width in (inner, outer, rank))
    x[used:] = torch.nan
    dy[used:] = torch.nan
    lora_hidden[used:] = torch.nan
    weight = torch.randn(experts, outer, inner, dtype=dtype) * (rank / inner) ** 0.5  # Both terms count alike.
    a = torch.randn(experts, rank, inner, dtype=dtype)
    b = torch.randn(experts, outer, rank, dtype=dtype)

    assert_agree(grouped_mm.lora_mm, x, a.mT, offsets, x_tokens, 0.7, rows=used)
    assert_agree(grouped_mm.lora_mm, dy, b, offsets, dy_tokens, 0.7, rows=used)
    assert_agree(grouped_mm.grouped_mm, x, weight.mT, offsets, x_tokens, lora_hidden, b.mT, rows=used)
    assert_agree(grouped_mm.grouped_mm, dy, weight, offsets, dy_tokens, lora_hidden, a, rows=used)
    da, db = (torch.full_like(a, torch.nan), b.float()) if picks == "x" else (a.float(), torch.full_like(b, torch.nan))
    assert_agree(grouped_mm.lora_wgrad, lora_hidden, x, offsets, da, picks != "x", None, x_tokens, written=3)
    assert_agree(grouped_mm.lora_wgrad, dy, lora_hidden, offsets, db, picks == "x", dy_tokens, None, written=3)


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[0, 40_000, 0, 1], [700, 0, 129, 1, 0, 128] * 20], ids=["huge", "many"])
@pytest.mark.parametrize("beside_nccl", [False, True])
def test_programs_that_take_many_tiles(counts, beside_nccl, monkeypatch):
    monkeypatch.setattr("headrace.kernels.arch.runs_collectives", lambda: beside_nccl)
    monkeypatch.setattr("headrace.kernels.arch.multiprocessors", lambda _: 16)  # Then there are several waves.
    torch.manual_seed(0)
    used = sum(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    tokens = torch.randint(0, 500, (used,)).int()
    weight = torch.randn(len(counts), 200, 520).bfloat16()
    # Whole numbers, so that the long sums are exact in any order.
    x = torch.randint(-2, 3, (500, 200)).bfloat16()
    dy = torch.randint(-2, 3, (used, 520)).bfloat16()
    assert_agree(grouped_mm.grouped_mm, x, weight, offsets, tokens)
    assert_agree(grouped_mm.grouped_mm, dy, weight.mT, offsets)
    assert_agree(grouped_mm.grouped_wgrad, x, dy, offsets, weight.float(), True, tokens, None, written=3)
    held = weight.mT.float().contiguous()
    assert_agree(grouped_mm.grouped_wgrad, dy, x, offsets, held, True, None, tokens, written=3)


@pytest.mark.gpu
@pytest.mark.parametrize("gathered", ["x", "dy"])
def test_a_measured_weight_gradient_has_the_same_bits_and_gives_its_norm(gathered):
    offsets = torch.tensor([0, 0, *torch.randint(600, (31,))]).cumsum(0).int().cuda()
    tokens = torch.randint(1024, (int(offsets[-1]),)).int().cuda()
    by_token, by_row = (torch.randn(shape).bfloat16().cuda() for shape in [(1024, 1024), (len(tokens), 1000)])
    dy, x, *picks = (by_row, by_token, None, tokens) if gathered == "x" else (by_token, by_row, tokens, None)
    plain, *measured = x.new_full((3, 32, dy.shape[1], x.shape[1]), torch.nan)
    grouped_mm.grouped_wgrad(dy, x, offsets, plain, False, *picks)
    first, second = (grouped_mm.grouped_wgrad(dy, x, offsets, out, False, *picks, measures=True) for out in measured)
    if first is None:
        pytest.skip("only Hopper's kernel measures")
    assert all(torch.equal(out, plain) for out in measured) and torch.equal(first, second)
    assert first.double().norm().item() == pytest.approx(plain.double().norm().item(), rel=1e-6)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs this kernel in the tests above")
@pytest.mark.parametrize("counts", [[0, 3, 0, 130, 64, 0], [0, 0]], ids=str)
def test_hoppers_kernel_for_permuted_rows_in_the_interpreter(counts, monkeypatch):
    from headrace.kernels.moe import grouped_mm_tma_triton

    monkeypatch.setattr("headrace.kernels.arch.multiprocessors", lambda _: 3)
    torch.manual_seed(0)
    used = sum(counts)
    offsets = torch.tensor([0, *counts]).cumsum(0).int()
    x, lora_hidden = torch.randn(used + 9, 72), torch.randn(used + 9, 37)
    x[used:] = torch.nan
    weight, lora_b, biases = (torch.randn(len(counts), *shape) for shape in [(264, 72), (37, 264), (264,)])
    for matrices, rest in [
        (weight.mT, (None, None, biases, torch.rand(used + 9))),
        (weight.mT.contiguous(), (lora_hidden, lora_b, None, None)),
    ]:
        expected = grouped_mm.grouped_mm(x, matrices, offsets, None, *rest)
        ours = torch.full_like(expected, torch.nan)
        grouped_mm_tma_triton.grouped_mm_into(x, matrices, offsets, ours, *rest)
        assert_near(ours, expected, used)
