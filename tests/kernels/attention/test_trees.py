"""Attention on prefix trees, and with two-sided masks, against the definition, which sees each example alone."""

import numpy as np
import pytest
import torch
from torch.nn.functional import pad
from transformers.masking_utils import (
    and_masks,
    blockwise_overlay,
    causal_mask_function,
    or_masks,
    sliding_window_overlay,
)

pytest.importorskip("triton")

from headrace.kernels.attention import varlen_attention_triton
from headrace.kernels.attention.backend import Packing, attend, choose_backend
from headrace.kernels.attention.varlen_attention import attention_mask
from headrace.kernels.attention.varlen_attention_triton import Mask, Tile, Tiles
from tests.forests import forest_of, random_row
from tests.kernels.attention.test_backend import GPT_OSS, MOONLIGHT, QWEN3, in_triton, operands
from tests.kernels.compare import DEVICE
from tests.tiny import relative_error


def random_rows(seed, count, seq_len, longest_branch, multiple=1):
    random = np.random.default_rng(seed)
    return [random_row(random, seq_len, longest_branch, multiple) for _ in range(count)]


def group(prompt, answers, answer):
    return [(0, prompt + answer), *[(prompt, prompt + answer)] * (answers - 1)]


def trace(turns, kept, dropped):
    """A chat whose history keeps `kept` tokens of each turn."""
    return [(turn * kept, (turn + 1) * kept + dropped) for turn in range(turns)]


def random_images(forest, paths, longest):
    """`earlier_queries` for runs of tokens that neither a fork nor an example's end divides."""
    random = np.random.default_rng(0)
    sizes = forest.subtree_sizes.flatten().tolist()
    ends = {path[-1].item() + 1 for path in paths}
    earlier = [0] * len(sizes)
    for token in range(1, len(sizes)):
        only_child = sizes[token - 1] == sizes[token] + 1
        if only_child and token not in ends and random.random() > (2 / longest if earlier[token - 1] else 0.8):
            earlier[token] = earlier[token - 1] + 1
    assert max(earlier) > 2
    return forest.positions.new_tensor(earlier).view_as(forest.positions)


def alone(q, k, v, earlier, scale, window, sinks=None):
    """One example under the mask that transformers composes for Gemma 4's sliding layers."""
    index = torch.arange(len(q), device=q.device)
    images = blockwise_overlay((index - earlier)[None])
    mask = and_masks(or_masks(causal_mask_function, images), sliding_window_overlay(window or len(q)))
    visible = mask(0, 0, index[:, None], index[None])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def assert_as_alone(
    rows, seq_len, sizes, window, sinks, *, multiple=1, image=0, run=in_triton, device=DEVICE, dtype=torch.float32
):
    """A token's result is that of each of its examples, and the first of them takes its gradient."""
    forest, paths = forest_of(rows, seq_len, multiple, device)
    earlier = random_images(forest, paths, image) if image else None
    leaves, dout = operands(len(rows) * seq_len, *sizes, sinks, device, dtype)
    real = torch.zeros(len(dout), 1, 1, dtype=torch.bool, device=device).index_fill_(0, torch.cat(paths), True)
    dout *= real
    scale = 1.3 * sizes[2] ** -0.5
    packing = Packing(seq_len, one_per_row=True, branch_multiple=multiple if forest.forks else 0)
    out, backward = run(*leaves[:3], forest, packing, scale, window, leaves[3] if sinks else None, earlier)
    ours = backward(dout, *leaves[:3], sinks)[: len(leaves)]

    exact = [x.detach().float().requires_grad_() for x in leaves]
    remaining = dout.to(torch.float32, copy=True)
    measured = []
    for path in paths:
        in_image = earlier.flatten()[path] if image else 0
        expected = alone(*(x[path] for x in exact[:3]), in_image, scale, window, *exact[3:])
        expected.backward(remaining[path])
        remaining[path] = 0
        measured.append(relative_error(out[path], expected))
    measured += [relative_error(gradient, x.grad) for gradient, x in zip(ours, exact, strict=True)]
    assert out.isfinite().all()
    assert all(error < (1e-5 if dtype == torch.float32 else 1e-2) for error in measured), measured
    assert not any((gradient * ~real).any() for gradient in ours[:3])


@pytest.mark.parametrize("image", [0, 12], ids=["causal", "images"])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("multiple", [1, 4])
def test_the_reference_gives_each_example_its_own_result(multiple, window, image):
    rows = random_rows(multiple, 3, 70, 14, multiple)
    settings = {"multiple": multiple, "image": image, "run": attend, "device": "cpu"}
    assert_as_alone(rows, 70, (6, 2, 10, 14), window, window is not None, **settings)


@pytest.mark.parametrize(
    ("rows", "seq_len", "sizes", "window", "sinks", "multiple", "image"),
    [
        (random_rows(0, 3, 45, 14), 45, (2, 1, 10, 14), None, True, 1, 0),
        (random_rows(1, 2, 75, 20, 8), 75, (2, 1, 16, 16), 7, True, 8, 0),
        ([trace(3, 37, 9)], 141, (1, 1, 16, 16), 70, False, 1, 0),
        ([group(65, 3, 11)], 100, (1, 1, 192, 128), None, False, 1, 0),
        (random_rows(2, 2, 70, 30), 70, (2, 2, 16, 16), 9, False, 1, 40),
        ([[(0, 50), (0, 9)], [(0, 61)]], 61, (1, 1, 16, 16), None, False, 1, 60),
    ],
    ids=["nested", "padding inside", "trace", "split heads", "images on trees", "images in flat rows"],
)
def test_the_kernels_give_each_example_its_own_result(rows, seq_len, sizes, window, sinks, multiple, image):
    assert_as_alone(rows, seq_len, sizes, window, sinks, multiple=multiple, image=image)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(12))
def test_the_kernels_with_other_tiles(seed, monkeypatch):
    tile = Tile(*[(16, 16), (32, 16), (16, 32)][seed % 3], 4, 1)
    monkeypatch.setattr(varlen_attention_triton, "_FP32", Tiles(tile, tile, tile, tile))
    multiple = [1, 8][seed // 6]
    rows = random_rows(seed, 2, 150 + seed, 45, multiple)
    window = [None, 20][seed % 2]
    assert_as_alone(rows, 150 + seed, (2, 1, 16, 16), window, True, multiple=multiple, image=40 * (seed % 4 > 1))


@pytest.mark.parametrize("seed", range(8))
def test_a_program_lists_just_the_tiles_that_it_sees_and_masks_just_those_that_need_it(seed, monkeypatch):
    monkeypatch.setattr(varlen_attention_triton, "_LISTED_AT_ONCE", 8)
    count, seq_len = [(2, 101), (7, 23)][seed // 6]
    multiple = [1, 1, 4][seed % 3]
    forest, paths = forest_of(random_rows(seed, count, seq_len, seq_len // 3, multiple), seq_len, multiple, DEVICE)
    settings = (forest, [None, 19][seed % 2], random_images(forest, paths, 30) if seed % 4 > 1 else None)
    visible = torch.block_diag(*attention_mask(*settings)).cpu()
    tile = Tile(8, 4, 4, 1)

    def by_tile(x, beyond):
        x = pad(x, (0, -len(x) % tile.inner), value=False)
        x = pad(x, (0, 0, 0, -len(x) % tile.outer), value=beyond)
        return x.unflatten(1, (-1, tile.inner)).unflatten(0, (-1, tile.outer)).transpose(1, 2).flatten(2)

    lists = Mask(*settings).tile_lists(tile, by_key=False).tolist()
    entries = 2 * torch.arange(-(-len(visible) // tile.inner)) + ~by_tile(visible, True).all(2)
    for (length, *listed), live, expected in zip(lists, by_tile(visible, False).any(2), entries, strict=True):
        assert listed[:length] == expected[live].tolist()

    lists = Mask(*settings).tile_lists(tile, by_key=True).tolist()
    for (length, *listed), live in zip(lists, by_tile(visible.T, False).any(2), strict=True):
        tiles = [x // 2 for x in listed[:length]] if settings[1] else [listed[0] // 2 + x for x in range(length)]
        assert tiles == live.nonzero().flatten().tolist()


@pytest.mark.parametrize("by_key", [False, True])
@pytest.mark.parametrize(("window", "for_each"), [(None, 4 * 2 + 3), (64, 2 + 2)])
def test_each_sibling_adds_the_same_number_of_tiles(window, for_each, by_key):
    def visited(answers):
        forest, _ = forest_of([group(256, answers, 128)], 256 + answers * 128, device=DEVICE)
        return Mask(forest, window, None).tile_lists(Tile(64, 64, 4, 1), by_key)[:, 0].sum().item()

    assert visited(12) - visited(2) == 10 * for_each


def test_cudnn_takes_no_forks():
    packing = Packing(600, one_per_row=True, branch_multiple=1)
    assert choose_backend(torch.device("cuda"), torch.bfloat16, 128, None, packing, 128, 8) == "triton"


ON_A_GPU = {"run": attend, "device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "window", "sinks", "multiple", "image"),
    [
        (QWEN3, None, False, 1, 0),
        (GPT_OSS, None, True, 1, 0),
        (GPT_OSS, 128, True, 1, 0),
        (MOONLIGHT, None, False, 1, 0),
        ((16, 2, 256, 256), None, False, 64, 0),
        ((16, 8, 256, 256), 200, False, 1, 280),
        ((8, 1, 512, 512), None, False, 1, 0),
    ],
)
def test_fused_attention_on_trees(sizes, window, sinks, multiple, image, tiles):
    rows = random_rows(0, 2, 1500, 400, multiple)
    assert_as_alone(rows, 1500, sizes, window, sinks, multiple=multiple, image=image, **ON_A_GPU)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("row", "seq_len", "image"),
    [(trace(20, 450, 200), 13056, 0), (group(2047, 8, 257) * 3, 12416, 0), ([(0, 600)], 600, 280)],
    ids=["traces", "groups", "images in one document"],
)
def test_fused_attention_on_whole_rows(row, seq_len, image):
    assert_as_alone([row], seq_len, (8, 1, 128, 128), None, False, image=image, **ON_A_GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
def test_a_graph_replays_with_trees_of_new_shapes(window):
    (q, k, v, sinks), dout = operands(3000, *GPT_OSS, True, "cuda", torch.bfloat16)

    def results(forest):
        out, backward = attend(q, k, v, forest, Packing(1500, False, branch_multiple=1), 0.1, window, sinks)
        return out, *backward(dout, q, k, v, True)

    static, *others = (forest_of(random_rows(seed, 2, 1500, 400), 1500, device="cuda")[0] for seed in range(4))
    results(static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results(static)
    for forest in others:
        for buffer, grid in zip(static[:3], forest[:3], strict=True):
            buffer.copy_(grid)
        graph.replay()
        assert all(map(torch.equal, replayed, results(forest)))
