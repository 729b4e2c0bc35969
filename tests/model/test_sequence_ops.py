"""The convolution and the scan on prefix trees, under context parallelism against a single rank."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from headrace.kernels.attention.backend import Packing
from headrace.kernels.forest import Forest
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.model.core.context_parallel import ContextParallel
from headrace.model.core.sequence_ops import convolve, convolve_backward, scan
from tests.forests import forest_of, random_row
from tests.ranks import on_ranks

SEQ_LEN = 40


def convolved(batch, x, dy, weight, bias, epilogue):
    dx = torch.empty_like(x)
    gradients = convolve_backward(dy, x, weight, bias, batch, epilogue, dx, True)
    return convolve(x, weight, bias, batch, epilogue), dx, *gradients


def compare_with_one_rank(world):
    random = np.random.default_rng(0)
    forest, _ = forest_of([random_row(random, SEQ_LEN, 4) for _ in range(3)], SEQ_LEN)
    cp = ContextParallel(dist.group.WORLD, 2, world.rank, forest)

    def local(x):
        return x.unflatten(0, (3, 2, -1))[:, world.rank].flatten(0, 1)

    local_forest = Forest(*(grid.chunk(2, 1)[world.rank] for grid in forest[:3]), forks=True)
    torch.manual_seed(0)
    # Neither the channels nor the heads split evenly.
    for bias, epilogue in (torch.randn(15), ConvEpilogue()), (None, ConvEpilogue(True, 5)):
        x, dy = torch.randn(2, 3 * SEQ_LEN, 15)
        rest = (torch.randn(15, 4), bias, epilogue)
        y, dx, dweight, dbias = convolved(SimpleNamespace(cache=None, forest=forest, cp=None), x, dy, *rest)
        ours = convolved(SimpleNamespace(cache=None, forest=local_forest, cp=cp), local(x), local(dy), *rest)
        torch.testing.assert_close((*ours[:2], *map(cp.all_reduce, ours[2:])), (local(y), local(dx), dweight, dbias))


def test_a_convolution_reads_ancestors_that_lie_on_another_rank():
    on_ranks(2, compare_with_one_rank)


def test_the_scan_refuses_rows_whose_branches_may_start_inside_a_chunk():
    batch = SimpleNamespace(cache=None, packing=Packing(SEQ_LEN, False, branch_multiple=32))
    with pytest.raises(AssertionError, match="must start a chunk"):
        scan(batch, None, 1.0, True, False)
