"""What the planner knows of Muon: one moment, a workspace, Newton-Schulz and the gathered directions."""

import pytest
import torch

from benchmarks.workloads import SLICE
from headrace.config import Options
from headrace.model.families.registry import describe
from headrace.model.from_options import configure
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.planner.request import PlanRequest
from headrace.planner.search import candidates
from headrace.planner.simulate import simulate
from headrace.schedule.mesh import Mesh
from tests.tiny import Run

H100 = load_hardware("h100")


def first_strategy(optimizer, mesh):
    options = Options(optimizer=optimizer, seq_len=4096, micro_batch_size=1, global_batch_size=mesh.ranks)
    spec = configure(describe(SLICE)[1], options)
    return next(candidates(PlanRequest(options, spec, mesh, described_machine(H100, mesh.ranks))))


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_the_state_and_the_workspace_are_counted_to_the_byte(folders, state):
    options = {"dtype": "bfloat16", "optimizer_state": state}
    adamw, muon = (Run(folders("qwen3_next"), optimizer=name, **options) for name in ("adamw", "muon"))
    shards = muon.storage.shards.values()
    held = sum(x.nbytes for shard in shards for kind, x in shard.tensors.items() if kind not in ("value", "gradient"))
    before, after = (run.config.strategy.memory for run in (adamw, muon))
    assert held == after.optimizer < before.optimizer
    optimizer = muon.trainer.optimizer._muon
    workspace = [optimizer._direction, *optimizer._scratch.iterates, *optimizer._scratch.squares]
    assert after.buffers - before.buffers == sum(x.nbytes for x in workspace)


def test_a_rank_pays_for_its_own_experts_and_for_every_dense_matrix():
    def flops(short, long):
        return 5 * (2 * short * long * short + 2 * short**3 + 2 * short * short * long)

    mesh = Mesh(8, gtp=8, ep=8)
    strategy = first_strategy("muon", mesh)
    layer = 16 * 3 * flops(768, 2048) + 2 * flops(2048, 4096) + 2 * flops(512, 2048)
    assert strategy.costs.update.dense == 4 * layer
    assert first_strategy("adamw", mesh).costs.update.dense == 0
    transfers = simulate(strategy.plan, H100, strategy.costs).transfers
    sent = {op.weight: transfers[op.id].sent.get("nvlink") for op in strategy.plan.ops if op.kind == "update"}
    assert sent["layers.0.out"] == 2048 * 4096 * torch.bfloat16.itemsize * 7 // 8
    assert sent["layers.0.fc1"] is None
