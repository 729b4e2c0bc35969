"""Replays a CUDA graph on other forests than the one that it was captured with."""

import torch


def assert_replays(function, forest, others):
    """The graph of `function(forest)` gives the bits of `function(other)`, once `other` is copied into `forest`."""
    function(forest)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(forest)
    for other in others:
        for grid, values in zip(forest[:3], other[:3], strict=True):
            grid.copy_(values)
        graph.replay()
        assert all(map(torch.equal, results, function(other)))
