"""The peer: transformers with grouped experts, compiled blocks, a compiled loss and fused AdamW.

`python -m benchmarks.peer RUN.yaml` trains on the rows of that run, in its order, and writes its metrics.jsonl.
The rows are on the GPU before the clock starts.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoModelForCausalLM

from headrace.config import load_options
from headrace.data import Order
from headrace.train.inputs import Inputs, describe_packing
from headrace.train.setup import Setup


def _packed_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, boundaries: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """FlashAttention over documents, as transformers' padding-free mode has it. Its SDPA would need a dense mask."""
    rows, _heads, length, _size = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    out: Any = varlen_attn(
        q, k, v, boundaries, boundaries, length, length, scale=scaling, window_size=(-1, 0), **grouped
    )
    return out.unflatten(0, (rows, length)), None


def _with_master(parameter: Tensor) -> Tensor:
    """An fp32 copy that collects the parameter's gradients in fp32."""
    master = parameter.detach().float()

    def collect(parameter: Tensor) -> None:
        assert parameter.grad is not None
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(collect)
    return master


def main(run_file: Path) -> None:
    setup = Setup(load_options(run_file, {}))
    options, spec = setup.options, setup.model.spec
    rows = setup.read_rows(options.data)
    order, packing = (
        Order(len(rows), options.global_batch_size, options.seed),
        describe_packing(rows, setup.choice.rows),
    )
    steps = []
    for step in range(options.max_steps or 0):
        inputs = Inputs(setup.choice.micro_batches, options, packing, setup.world, setup.device)
        inputs.load(rows.take(order.batch(step)))
        steps.append(inputs.batches)

    AttentionInterface.register("packed", _packed_attention)
    with setup.device:
        model = AutoModelForCausalLM.from_config(
            spec.config,
            dtype=torch.bfloat16,
            experts_implementation="grouped_mm",
            attn_implementation="sdpa" if packing.one_per_row else "packed",
        )
    for layer in model.model.layers:
        layer.compile()

    @torch.compile
    def loss_of(hidden: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
        logits = model.lm_head(hidden).flatten(0, 1).float() * spec.logit_scale
        return torch.nn.functional.cross_entropy(logits, targets.long(), reduction="sum") * weight[0]

    parameters = list(model.parameters())
    trained = [_with_master(x) for x in parameters] if options.optimizer_state == "fp32" else parameters
    optimizer = torch.optim.AdamW(trained, options.learning_rate, (0.9, 0.95), weight_decay=0, fused=True)

    records = []
    for batches in steps:
        losses = []
        for batch in batches:
            packed = {} if packing.one_per_row else {"position_ids": batch.positions, "boundaries": batch.boundaries}
            hidden = model.model(batch.tokens.view_as(batch.positions), use_cache=False, **packed).last_hidden_state
            loss = loss_of(hidden, batch.targets.clone(), batch.target_weight)
            loss.backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(trained, options.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        if trained is not parameters:
            with torch.no_grad():
                torch._foreach_copy_(parameters, trained)
        total = torch.stack(losses).sum().item()
        records.append(
            {"loss": total, "seconds": time.perf_counter(), "peak_memory": torch.cuda.max_memory_allocated()}
        )

    Path(options.output_dir).mkdir()
    (Path(options.output_dir) / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
