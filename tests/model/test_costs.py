"""The GEMM FLOPs in each stage's cost, against those that torch counts while the stage runs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from headrace.model.core.costs import Sizes
from headrace.model.parts.compressed_attention import CompressedAttentionStage
from tests.tiny import UNLIKE_FAMILIES_THEN_THE_REST, Run, documents

SEQ_LEN = 32
aten = torch.ops.aten


def count_gemm_flops(stage, method, counts):
    """Adds each call's FLOPs to `counts`. Attention and the scan use batched matmuls, which are left out."""
    real = getattr(stage, method)
    in_place = {aten.addmm_: lambda _, a, b, **rest: 2 * a[0] * a[1] * b[1]}

    def counted(*arguments):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            result = real(*arguments)
        flops = counter.get_flop_counts().get("Global", {})
        counts[stage, method] = sum(flops.get(op, 0) for op in (aten.mm, aten.addmm, aten.addmm_))
        return result

    setattr(stage, method, counted)


@pytest.mark.parametrize("name", UNLIKE_FAMILIES_THEN_THE_REST)
def test_each_stage_is_charged_the_gemms_that_it_runs(folders, name, monkeypatch):
    monkeypatch.setattr("headrace.model.parts.sparse_mla._MASKED_UP_TO", SEQ_LEN)  # Absorbed GEMMs are batched too.
    monkeypatch.setattr("headrace.planner.strategy.defer_gradients", lambda plan: plan)  # They would run elsewhere.
    run = Run(folders(name), seq_len=SEQ_LEN, global_batch_size=1, micro_batch_size=1)
    executor = run.trainer.executor
    spec = executor.model.spec
    slots = SEQ_LEN * spec.top_k
    experts = {"slots": slots, "filled": slots, "top_k": spec.top_k, "ep_size": 1, "message": SEQ_LEN, "sent": 0}
    sizes = Sizes(sequences=1, seq_len=SEQ_LEN, hidden_size=spec.hidden_size, element=4, masked=True, **experts)
    uses = [(stage, method) for stage in executor.stages for method in ("forward", "backward")]
    uses.append((executor.model.head, "loss"))
    counts = {}
    for stage, method in uses:
        count_gemm_flops(stage, method, counts)
    run.step(documents([SEQ_LEN], prompts=False))

    for stage, method in uses:
        cost = stage.cost(sizes)
        work = cost.forward if method == "forward" else cost.backward
        # DeepSeek-V4's attention is GEMMs too, and their size is an estimate of the keys that a chunk of queries sees.
        tolerance = 0.2 if isinstance(stage, CompressedAttentionStage) else 0
        expected = pytest.approx(counts[stage, method], rel=tolerance, abs=0)
        assert work.dense + work.grouped == expected, (stage.kind, method)
