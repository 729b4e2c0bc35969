"""How ranks on GPUs set up NCCL and Triton, with the calls to CUDA and NCCL replaced."""

import importlib.metadata
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from headrace.runtime.distributed.context import DistContext
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import Communicator

GPU = torch.device("cuda", 1)


@pytest.fixture
def select(monkeypatch):
    """Returns the environment that a rank with a GPU of its own makes of the given one."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="any"))
    monkeypatch.setattr(DistContext, "all_gather_object", lambda world, _: list(range(world.size)))

    def select(host="first", local_rank=0, **environment):
        with monkeypatch.context() as patch:
            patch.setattr("socket.gethostname", lambda: host)
            patch.setattr(os, "environ", environment)
            DistContext(local_rank, 4, local_rank, 2).select_gpu()
        return environment

    return select


@pytest.mark.parametrize("variable", ["NCCL_GRAPH_REGISTER", "NCCL_LOCAL_REGISTER"])
def test_captured_buffers_are_not_registered_unless_the_user_asks(select, variable):
    assert select()[variable] == "0"
    assert select(**{variable: "1"})[variable] == "1"


def test_no_two_ranks_fill_one_kernel_cache_unless_the_user_names_it(select):
    caches = [select(host, rank, TRITON_HOME="/home")["TRITON_CACHE_DIR"] for host in "ab" for rank in (0, 1, 0)]
    assert len(set(caches)) == 4
    assert all(cache.startswith("/home/.triton/cache/") for cache in caches)
    assert select(TRITON_CACHE_DIR="/scratch")["TRITON_CACHE_DIR"] == "/scratch"


@pytest.mark.parametrize(
    ("offered", "bound_to", "backend"),
    [
        ([], None, "nccl"),
        (["nccl", "nccl2"], None, "nccl"),
        (["nccl", "nccl2", "nccl-legacy"], None, "nccl-legacy"),
        (["nccl", "nccl-legacy"], "cuda:nccl", "nccl"),
        (["nccl", "nccl-legacy"], "cuda:nccl-legacy", "nccl-legacy"),
    ],
)
def test_groups_get_their_device_and_the_tested_backend(monkeypatch, offered, bound_to, backend):
    made = []

    def new_group(ranks, **settings):
        made.append((ranks, settings["backend"], settings["device_id"]))
        return ranks

    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: SimpleNamespace(names=set(offered)))
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound_to and GPU)))
    monkeypatch.setattr(dist, "get_backend_config", lambda: bound_to)
    assert DistContext(1, 4).group(Mesh(4, gtp=2), Communicator("gtp", "gather"), GPU) == [0, 1]
    assert made == [([0, 1], backend, GPU), ([2, 3], backend, GPU)]
