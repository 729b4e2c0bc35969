"""The peer: transformers with grouped experts, compiled blocks, a compiled loss and fused AdamW.

`python -m benchmarks.peer RUN.yaml [SET-UP]` trains on that run's sequences, in its order, and writes metrics.jsonl.
The data is on the GPU before the clock starts. With `offload`, FSDP2 keeps fp32 weights and optimizer state on the CPU.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from transformers import AttentionInterface, AutoModelForCausalLM

from benchmarks import peer_kernels
from benchmarks.peer_tower import PeerImages, PeerTower, peer_images
from benchmarks.rows import adapter_targets, read_rows
from benchmarks.workloads import PeerSetup
from headrace.config import load_options
from headrace.data import Order
from headrace.engine.inputs import Inputs, describe_packing
from headrace.engine.state import ParallelContext
from headrace.model.core.batch import Batch
from headrace.model.core.lora import Lora
from headrace.model.parts.attention import Attention
from headrace.model.parts.mla import MultiLatentAttention
from headrace.train.build import build_config
from headrace.train.lr_schedule import peak_rate
from headrace.train.run_config import RunConfig


def _with_master(parameter: Tensor) -> Tensor:
    """An fp32 master weight for the parameter, which accumulates its gradients in fp32."""
    master = parameter.detach().float()

    def collect(parameter: Tensor) -> None:
        assert parameter.grad is not None
        master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
        parameter.grad = None

    parameter.register_post_accumulate_grad_hook(collect)
    return master


class _Objective(torch.nn.Module):
    """The model with its loss, as one module, so that FSDP2 sees every use of a weight."""

    def __init__(self, model: Any, loss: peer_kernels.Loss, masks: dict[str, Any] | None) -> None:
        super().__init__()
        self.model, self.loss, self.masks = model, loss, masks
        self.tower: PeerTower | None = None

    def forward(self, batch: Batch, boundaries: Any, images: PeerImages | None) -> Tensor:
        packed = {} if batch.packing.one_per_row else {"position_ids": batch.positions, "boundaries": boundaries}
        tokens = batch.tokens.view_as(batch.positions)
        inputs = self.tower.inputs(self.model.model, tokens, images) if self.tower and images else {"input_ids": tokens}
        hidden = self.model.model(**inputs, attention_mask=self.masks, use_cache=False, **packed).last_hidden_state
        return self.loss(hidden, self.model.lm_head.weight, batch.targets.long()) * batch.target_weight[0]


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


def add_adapters(model: Any, run_config: RunConfig, lora: Lora) -> None:
    """Adds PEFT's LoRA adapters to the weights that headrace adapts."""
    from peft import LoraConfig, inject_adapter_in_model

    settings: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha, **adapter_targets(run_config)}
    inject_adapter_in_model(LoraConfig(**settings), model)


def _build(run_config: RunConfig, packed: bool, peer: PeerSetup) -> _Objective:
    options, spec = run_config.options, run_config.model.spec
    first = spec.blocks[0][0]
    sinks = isinstance(first, Attention) and first.sinks
    if packed and (sinks or isinstance(first, MultiLatentAttention)):
        sys.exit("The peer has no attention kernel for packed rows of this model.")
    masks = (
        peer_kernels.window_masks(options.sequence_length, spec.config.sliding_window, run_config.device)
        if sinks
        else None
    )
    AttentionInterface.register("packed", peer_kernels.flex_documents if peer.flex else peer_kernels.flash_documents)
    with run_config.device:
        model = AutoModelForCausalLM.from_config(
            spec.config,
            dtype=torch.float32 if options.offload else torch.bfloat16,
            experts_implementation="grouped_mm",
            attn_implementation="flex_attention" if masks else "packed" if packed else "sdpa",
        )
    if peer.eager_scan or peer.fla:
        modeling: Any = sys.modules[type(model).__module__]
        rule = peer_kernels.fla_delta_rule if peer.fla else modeling.torch_chunk_gated_delta_rule
        modeling.torch_chunk_gated_delta_rule = torch.compiler.disable(rule)
    if lora := run_config.model.lora:
        add_adapters(model, run_config, lora)
    if peer.float8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model.layers)  # Tensorwise scaling is torchao's fastest recipe.
    if peer.recompute:
        model.gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer.compile(mode=peer.mode)
    if peer.liger_experts:
        if spec.interleaves_experts:
            sys.exit("Liger's fused MoE has no biases and no limit.")
        (experts,) = {type(module) for module in model.modules() if hasattr(module, "gate_up_proj")}
        experts.forward = peer_kernels.liger_experts
    logits = (spec.head.scale, spec.head.cap)
    loss = peer_kernels.liger_loss(*logits) if peer.liger_loss else peer_kernels.compiled_loss(*logits, peer.mode)
    return _Objective(model, loss, masks)


def main(run_file: Path, peer: PeerSetup) -> None:
    run_config = build_config(load_options(run_file, {}))
    options = run_config.options
    rows = read_rows(run_config)
    order = Order(len(rows), options.batch_sequences, options.seed)
    packing = describe_packing(rows, options.deterministic)
    shape = (run_config.strategy.micro_batches, run_config.strategy.micro_batch_size, options.sequence_length)
    steps = []
    images: list[PeerImages | None] = []  # of each step, which then has one micro-batch
    for step in range(options.max_steps or 0):
        inputs = Inputs(shape, packing, ParallelContext(run_config.world, run_config.mesh, run_config.device))
        taken = rows.take(order.batch(step))
        inputs.load(replace(taken, images=()))
        images.append(peer_images(taken, run_config.device, torch.bfloat16) if rows.largest_image else None)
        steps.append(inputs.batches)
    find_boundaries = peer_kernels.flex_boundaries if peer.flex else peer_kernels.flash_boundaries
    layouts = [[None] * len(batches) for batches in steps] if packing.one_per_row else find_boundaries(steps)

    objective = _build(run_config, not packing.one_per_row, peer)
    if rows.largest_image and (vision := run_config.model.spec.vision):
        objective.tower = PeerTower(vision, run_config.device, torch.bfloat16)
    if options.offload:
        _offload(objective, run_config.device)

    parameters: list[Tensor] = [x for x in objective.parameters() if x.requires_grad]
    masters = options.optimizer_state == "fp32" and not options.offload
    trained = [_with_master(x) for x in parameters] if masters else parameters
    optimizer = torch.optim.AdamW(trained, peak_rate(options), (0.9, 0.95), weight_decay=0, fused=True)
    # A CUDA graph overwrites its results at the next replay, so sums over micro-batches need memory of their own.
    keeps_gradients = peer.graphed and len(steps[0]) > 1
    for parameter in trained if keeps_gradients else ():
        parameter.grad = torch.zeros_like(parameter)

    records = []
    for batches, boundaries, own_images in zip(steps, layouts, images, strict=True):
        losses = []
        for arguments in zip(batches, boundaries, strict=True):
            torch.compiler.cudagraph_mark_step_begin()
            loss = objective(*arguments, own_images)
            loss.backward()
            losses.append(loss.detach())
        if options.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(trained, options.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad(set_to_none=not keeps_gradients)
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
    main(Path(sys.argv[1]), PeerSetup.parse(*sys.argv[2:]))
