"""What a command says before its work starts: the model, where it runs, and what looks unintended."""

import ctypes

import torch

from headrace.data import Rows
from headrace.data.packing.rows import counted
from headrace.engine.inputs import describe_packing
from headrace.planner.advice import describe_batch, describe_offload, format_size, nvfp4_hint
from headrace.train.logs.display import Display
from headrace.train.setup import Setup

_MOST_LISTED = 12


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _describe_adapters(setup: Setup) -> str:
    model, options = setup.model, setup.options
    parameters = sum(weight.size for weight in model.weights if not weight.frozen)
    present = {weight.section for weight in model.adapters}
    facts = [f"rank {options.lora_rank}, {parameters:,} parameters"]
    sections = [section for section in (*options.lora_targets, "router") if section in present]
    facts += [f"on {', '.join(sections)}"] * bool(present)
    facts += [f"from {options.adapter}"] * bool(options.adapter)
    if options.lora_dropout:
        facts.append(f"dropout {options.lora_dropout}{', but not on experts' * ('experts' in present)}")
    if count := len({*model.spec.tuning.embedding_tokens, *model.spec.tuning.head_tokens}):
        named = [word for word in options.train_tokens if word != "none"]
        listed = f" ({' '.join(named)})" if len(named) == count <= _MOST_LISTED else ""
        facts.append(f"the rows of {counted(count, 'token')}{listed}")
    return "; ".join(facts)


def show_overview(setup: Setup, rows: Rows, display: Display, training: bool) -> None:
    options, spec, source = setup.options, setup.model.spec, setup.source
    parameters = sum(weight.size for weight in setup.model.base_weights)
    origin = "random weights" if source.bare else f"from {options.model}"
    display.say(f"Model: {setup.family.model_type}, {parameters:,} parameters, {origin}")
    if setup.model.lora:
        display.say(f"Adapters: {_describe_adapters(setup)}")
    if options.freeze:
        frozen = sum(weight.size for weight in setup.model.weights if weight.frozen)
        display.say(f"Frozen: {', '.join(options.freeze)}, {frozen:,} parameters")
    if source.bare and any(source.config_file.parent.glob("*.safetensors")):
        display.warn("--model names a config.json, so the weights beside it are not used. Give the folder to use them.")
    if training and (untrained := list(setup.weights.layout.untrained)):
        display.say(f"Not trained, and exported as they are: {len(untrained)} tensors, such as {untrained[0]}")
    if training and setup.weights.layout.fresh and not source.bare:
        display.say("The model has no MTP layer, so one starts from random weights")
    if training and source.bare and spec.experts and not (options.aux_loss_coef or options.router_bias_rate):
        display.warn("Nothing balances the experts, so a new router may collapse. Give --aux-loss-coef, such as 0.01.")
    if rows.longest_document > (most := spec.config.max_position_embeddings):
        display.warn(f"Documents have up to {rows.longest_document} tokens, and `max_position_embeddings` is {most}.")

    packing = describe_packing(rows, options.deterministic)
    backends = set(filter(None, (x.attention_backend(setup.device, setup.dtype, packing) for x in setup.model.stages)))
    place = torch.cuda.get_device_name(setup.device) if setup.device.type == "cuda" else "the CPU"
    facts = [options.dtype, f"{' and '.join(sorted(backends))} attention"]
    facts += sorted({f"{weight.quant.format.title} weights" for weight in setup.model.weights if weight.quant})
    facts += [f"{options.matmul.upper()} products"] * (options.matmul != "bf16")
    if training:
        sums = "fp32" if setup.dtypes(options.optimizer_state)["gradient"] == torch.float32 else "bf16"
        facts += [f"{options.optimizer_state} state", f"{sums} gradient sums", f"CUDA graph {options.cuda_graph}"]
        facts += ["early update"] * options.early_update
    display.say(f"On {place}: {', '.join(facts)}")
    strategy = setup.strategy
    peak = f"; {format_size(strategy.memory.peak)} of tensors on the GPU at most" if setup.device.type == "cuda" else ""
    display.say(f"Plan: {describe_batch(strategy)}; {describe_offload(strategy)}{peak}")
    if hint := nvfp4_hint(setup.job, strategy):
        display.say(hint)
    if setup.mesh.ranks > 1:
        display.say(f"Placement: {setup.mesh}")
    if setup.mesh.ranks > 1 and options.cuda_graph == "full" and _driver_version() < 12090:
        display.warn(
            "With a driver older than CUDA 12.9, NCCL runs a graph's transfers one by one. Upgrade the driver."
        )
    if setup.world.shares_gpus:
        display.warn("Several ranks share a GPU. That is right for tests, but very slow. Start one rank for each GPU.")
