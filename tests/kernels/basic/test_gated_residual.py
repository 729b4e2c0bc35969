"""The gated residual streams and the n-gram lookup: the Triton kernels against their references."""

import pytest
import torch

from headrace.kernels.basic import gated_residual
from headrace.kernels.basic.embedding import gather_rows
from headrace.runtime.storage import host_zeros
from tests.kernels.compare import assert_agree


@pytest.mark.parametrize(("count", "width"), [(3, 20), (4, 2048)])
def test_gated_residual(dtype, count, width):
    streams, other = torch.randn(2, 5, count * width, dtype=dtype)
    y = torch.randn(5, width, dtype=dtype)
    gates = torch.rand(5, count)
    assert_agree(gated_residual.gated_mean, streams, other, count)
    assert_agree(gated_residual.gated_mean_backward, y, streams, torch.randn(count, width), 1e-2, other, written=4)
    assert_agree(gated_residual.inject, streams, y, gates)
    assert_agree(gated_residual.inject_backward, other, y, gates)


@pytest.mark.parametrize("width", [5, 128])
def test_gather_rows(dtype, width):
    assert_agree(gather_rows, torch.randint(50, (37,)), torch.randn(50, width, dtype=dtype))


@pytest.mark.gpu
def test_a_captured_lookup_reads_a_table_of_over_4_gib_in_host_memory():
    size = (1 << 24) + 9
    table = host_zeros(size * 128, torch.bfloat16, torch.device("cuda")).view(size, 128)
    wanted = torch.tensor([size - 1, 0, 1 << 23, 1 << 24])
    table[wanted] = torch.randn(4, 128).bfloat16()
    rows = torch.ones(4, dtype=torch.int64, device="cuda")
    gather_rows(rows, table)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gather_rows(rows, table)
    rows.copy_(wanted)
    graph.replay()
    assert torch.equal(found.cpu(), table[wanted])
