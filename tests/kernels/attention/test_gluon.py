"""Hopper's attention kernels against the definition. Without a GPU, they run on a model of Gluon."""

import pytest
import torch

pytest.importorskip("triton")

from headrace.kernels import arch
from headrace.kernels.attention import varlen_attention_gluon
from headrace.kernels.attention.backend import attend
from headrace.kernels.attention.varlen_attention import Choice, varlen_attention
from headrace.kernels.attention.varlen_attention_triton import Mask
from headrace.kernels.forest import Forest
from tests.kernels.attention import gluon_model
from tests.kernels.attention.test_backend import GPT_OSS, QWEN3, errors, geometry, operands
from tests.kernels.attention.test_trees import assert_as_alone, group, random_rows
from tests.kernels.compare import DEVICE
from tests.planner.tracing import META, as_on_a_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def launcher(request):
    if request.param != torch.device(DEVICE).type or (request.param == "cuda" and not arch.is_hopper(DEVICE)):
        pytest.skip("The model needs Triton's interpreter, and the kernels need Hopper.")
    return gluon_model.launcher() if request.param == "cpu" else varlen_attention_gluon


@pytest.fixture
def in_gluon(launcher):
    def run(q, k, v, forest, packing, scale, window, sinks=None, earlier_queries=None):
        return launcher.attend(q, k, v, Mask(forest, window, None), scale, sinks)

    return run


@pytest.mark.parametrize(
    ("rows", "sizes", "window", "sinks"),
    [
        ([[270, 1, 29, -3]], (8, 1, 128, 128), None, False),
        ([[150, 37], [2, 185]], (2, 2, 128, 128), 70, True),
        ([[9, 141]], (12, 2, 64, 64), None, True),
        ([[140, 9]], (4, 1, 256, 256), None, False),
        ([[3]], (8, 1, 128, 128), None, False),
    ],
    ids=["a pack of 8", "a pack of 1", "three packs of 2", "wide heads", "less than a tile"],
)
def test_packed_documents_get_their_own_results(in_gluon, rows, sizes, window, sinks):
    measured = errors(rows, sizes, window, sinks, DEVICE, torch.bfloat16, in_gluon)
    assert all(error < 1e-2 for error in measured), measured


@pytest.mark.parametrize(
    ("rows", "seq_len", "multiple"),
    [([group(200, 3, 37)], 315, 1), (random_rows(0, 2, 150, 45, 8), 150, 8)],
    ids=["group", "padding inside"],
)
def test_the_examples_of_trees_get_their_own_results(in_gluon, rows, seq_len, multiple):
    assert_as_alone(rows, seq_len, (2, 1, 64, 64), None, False, multiple=multiple, run=in_gluon, dtype=torch.bfloat16)


def test_programs_that_split_a_tile_of_keys_count_each_query_once(launcher, in_gluon, monkeypatch):
    monkeypatch.setattr(launcher._Call, "_splits", lambda *_: 3)
    measured = errors([[100, 30]], (8, 1, 128, 128), None, False, DEVICE, torch.bfloat16, in_gluon)
    assert all(error < 1e-2 for error in measured), measured


CHATS = [[1500, 61, 487], [2048], [50] * 40 + [-48], [700, 1348]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "window", "sinks"),
    [(QWEN3, None, False), (GPT_OSS, None, True), (GPT_OSS, 128, True), ((16, 2, 256, 256), None, False)],
)
def test_at_real_sizes_results_are_right_whichever_program_takes_a_tile(sizes, window, sinks):
    measured = errors(CHATS, sizes, window, sinks, "cuda", torch.bfloat16)
    assert all(error < 1e-2 for error in measured), measured
    leaves, dout = operands(8192, *sizes, sinks, "cuda", torch.bfloat16)
    layout = geometry(CHATS, "cuda")

    def results():
        out, backward = attend(*leaves[:3], *layout, 0.1, window, *leaves[3:])
        return out, *backward(dout, *leaves[:3], sinks)[: len(leaves)]

    first = results()
    assert all(all(map(torch.equal, first, results())) for _ in range(20))


@pytest.mark.parametrize(
    ("settings", "served"),
    [
        ({}, True),
        ({"forks": True}, True),
        ({"window": 8}, True),
        ({"forks": True, "window": 8}, False),
        ({"images": True}, False),
        ({"chosen": True}, False),
        ({"sizes": (192, 128)}, False),
        ({"sizes": (128, 64)}, False),
        ({"heads": 2}, False),
        ({"dtype": torch.float32}, False),
        ({"capability": (10, 0)}, False),
    ],
)
def test_gluon_takes_only_what_it_can_compute(settings, served):
    size, value_size = settings.get("sizes", (128, 128))
    dtype = settings.get("dtype", torch.bfloat16)
    q, v = (torch.empty(1024, settings.get("heads", 32), x, device=META, dtype=dtype) for x in (size, value_size))
    grid = torch.empty(1, 1024, device=META, dtype=torch.int32)
    forest = Forest(grid, grid, grid, "forks" in settings)
    masks = grid if "images" in settings else None, Choice(grid.T, 32) if "chosen" in settings else None
    launched = []
    with as_on_a_gpu(lambda kernel, *_, **__: launched.append(kernel.fn.__name__), settings.get("capability", (9, 0))):
        varlen_attention(q, q, v, forest, 0.1, settings.get("window"), None, *masks)
    assert launched[-1] == ("flash3_forward" if served else "flash_forward")
