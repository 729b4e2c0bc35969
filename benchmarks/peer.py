"""The peer: transformers with grouped experts, compiled blocks, a compiled loss and fused AdamW.

`python -m benchmarks.peer RUN.yaml` trains on the rows of that run, in its order, and writes its metrics.jsonl.
The rows are on the GPU before the clock starts. With `offload`, FSDP2 keeps fp32 weights and state on the host.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoModelForCausalLM

from headrace.config import load_options
from headrace.data import Order
from headrace.model.stage import Batch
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


def _boundaries(steps: list[list[Batch]]) -> list[list[Tensor]]:
    """Each document's first token, and then the end. All have one length, so that the blocks compile once."""
    starts = [[(batch.positions.flatten() == 0).nonzero()[:, 0].int() for batch in batches] for batches in steps]
    size, end = 1 + max(len(x) for step in starts for x in step), len(steps[0][0].tokens)
    return [[torch.nn.functional.pad(x, (0, size - len(x)), value=end) for x in step] for step in starts]


def _block_masks(length: int, window: int, device: torch.device) -> dict[str, Any]:
    """Sinks need FlexAttention. Its masks are made once, and not in every forward as transformers would."""

    def within(reach: int) -> Any:
        return create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < reach), None, None, length, length, device)

    return {"full_attention": within(length), "sliding_attention": within(window)}


def _with_master(parameter: Tensor) -> Tensor:
    """An fp32 copy that collects the parameter's gradients in fp32."""
    master = parameter.detach().float()

    def collect(parameter: Tensor) -> None:
        assert parameter.grad is not None
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(collect)
    return master


class _Objective(torch.nn.Module):
    """The model with its loss, as one module, so that FSDP2 sees every use of a weight."""

    def __init__(self, model: Any, logit_scale: float, masks: dict[str, Any] | None) -> None:
        super().__init__()
        self.model, self.masks = model, masks

        @torch.compile
        def loss_of(hidden: Tensor, head: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
            logits = torch.nn.functional.linear(hidden, head).flatten(0, 1).float() * logit_scale
            return torch.nn.functional.cross_entropy(logits, targets.long(), reduction="sum") * weight[0]

        self.loss_of = loss_of

    def forward(self, batch: Batch, boundaries: Tensor) -> Tensor:
        packed = {} if batch.packing.one_per_row else {"position_ids": batch.positions, "boundaries": boundaries}
        hidden = self.model.model(
            batch.tokens.view_as(batch.positions), self.masks, use_cache=False, **packed
        ).last_hidden_state
        return self.loss_of(hidden, self.model.lm_head.weight, batch.targets.clone(), batch.target_weight)


def _offload(objective: _Objective, device: torch.device) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    policies: dict[str, Any] = {
        "mesh": dist.init_device_mesh(device.type, (1,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda"),
    }
    for module in (*objective.model.model.layers, objective):
        fully_shard(module, **policies)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()  # The model was built on the GPU only to save time.


def main(run_file: Path) -> None:
    setup = Setup(load_options(run_file, {}))
    options, spec = setup.options, setup.model.spec
    rows = setup.read_rows(options.data)
    order, packing = (
        Order(len(rows), options.global_batch_size, options.seed),
        describe_packing(rows, options),
    )
    steps = []
    for step in range(options.max_steps or 0):
        inputs = Inputs(setup.choice.micro_batches, options, packing, setup.world, setup.device)
        inputs.load(rows.take(order.batch(step)))
        steps.append(inputs.batches)

    if not packing.one_per_row and (spec.sinks or spec.latent):
        sys.exit("The peer has no attention kernel for packed rows of this model.")
    masks = _block_masks(options.seq_len, spec.config.sliding_window, setup.device) if spec.sinks else None
    AttentionInterface.register("packed", _packed_attention)
    with setup.device:
        model = AutoModelForCausalLM.from_config(
            spec.config,
            dtype=torch.float32 if options.offload else torch.bfloat16,
            experts_implementation="grouped_mm",
            attn_implementation="flex_attention" if masks else "sdpa" if packing.one_per_row else "packed",
        )
    for layer in model.model.layers:
        layer.compile()
    objective = _Objective(model, spec.logit_scale, masks)
    if options.offload:
        _offload(objective, setup.device)

    parameters = list(model.parameters())
    masters = options.optimizer_state == "fp32" and not options.offload
    trained = [_with_master(x) for x in parameters] if masters else parameters
    optimizer = torch.optim.AdamW(trained, options.learning_rate, (0.9, 0.95), weight_decay=0, fused=True)

    records = []
    for batches, boundaries in zip(steps, _boundaries(steps), strict=True):
        losses = []
        for arguments in zip(batches, boundaries, strict=True):
            loss = objective(*arguments)
            loss.backward()
            losses.append(loss.detach())
        if options.max_grad_norm:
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
