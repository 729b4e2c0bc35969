"""The overview that a command prints before its work starts: the model, where it runs, and what looks unintended."""

import ctypes

import torch

from headrace.data import Rows
from headrace.data.read.notes import counted
from headrace.engine.inputs import describe_packing
from headrace.planner.advice import describe_batch, describe_offload, format_size, nvfp4_hint
from headrace.train.logs.display import Display
from headrace.train.run_config import RunConfig

_MOST_LISTED = 12


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _describe_adapters(config: RunConfig) -> str:
    model = config.model
    options = config.options
    parameters = sum(weight.size for weight in model.weights if not weight.frozen)
    present = {weight.section for weight in model.adapters}
    facts = [f"rank {options.lora_rank}, {parameters:,} parameters"]
    sections = [section for section in (*options.lora_targets, "router") if section in present]
    if present:
        facts.append(f"on {', '.join(sections)}")
    if options.adapter:
        facts.append(f"from {options.adapter}")
    if options.lora_dropout:
        exception = ", but not on experts" if "experts" in present else ""
        facts.append(f"dropout {options.lora_dropout}{exception}")
    count = len({*model.spec.tuning.embedding_tokens, *model.spec.tuning.head_tokens})
    if count:
        named = [word for word in options.train_tokens if word != "none"]
        listed = f" ({' '.join(named)})" if len(named) == count <= _MOST_LISTED else ""
        facts.append(f"the rows of {counted(count, 'token')}{listed}")
    return "; ".join(facts)


def flat_rows_note(config: RunConfig) -> str:
    return f"Rows are flat, because {config.family.model_type} cannot share a prefix between examples"


def show_overview(config: RunConfig, rows: Rows, display: Display) -> None:
    _show_model(config, rows, display)
    _show_execution(config, rows, display)


def _show_model(config: RunConfig, rows: Rows, display: Display) -> None:
    options = config.options
    spec = config.model.spec
    source = config.source
    training = config.training
    parameters = sum(weight.size for weight in config.model.base_weights)
    is_random = source.bare and not options.init_from
    origin = "random weights" if is_random else f"from {options.init_from or options.model}"
    display.say(f"Model: {config.family.model_type}, {parameters:,} parameters, {origin}")
    if config.model.lora:
        display.say(f"Adapters: {_describe_adapters(config)}")
    if images := config.model.spec.images:
        display.say(
            f"Vision tower: {images.parameters:,} parameters, frozen; images take {images.share:.0%} of the tokens, "
            f"and up to {images.largest:,} each"
        )
    if options.freeze:
        frozen = sum(weight.size for weight in config.model.weights if weight.frozen)
        display.say(f"Frozen: {', '.join(options.freeze)}, {frozen:,} parameters")
    if tables := sum(weight.size for weight in config.model.weights if weight.hosted):
        display.say(f"N-gram tables: {tables:,} parameters, frozen in host memory")
    if is_random and any(source.config_file.parent.glob("*.safetensors")):
        display.warn("--model names a config.json, so the weights beside it are not used. Give the folder to use them.")
    untrained = list(config.weights.layout.untrained) if training else []
    if untrained:
        display.say(f"Not trained, and exported as they are: {len(untrained)} tensors, such as {untrained[0]}")
    if training and config.weights.layout.fresh and not (source.bare or options.init_from):
        display.say("The model has no MTP layer, so one starts from random weights")
    if training and source.bare and spec.experts and not (options.aux_loss_coef or options.router_bias_rate):
        display.warn("Nothing balances the experts, so a new router may collapse. Give --aux-loss-coef, such as 0.01.")
    if options.share_prefixes and config.sharing is None and rows.packed:
        display.say(flat_rows_note(config))
    most = spec.config.max_position_embeddings
    if rows.longest_document > most:
        display.warn(f"Documents have up to {rows.longest_document} tokens, and `max_position_embeddings` is {most}.")


def _show_execution(config: RunConfig, rows: Rows, display: Display) -> None:
    options = config.options
    packing = describe_packing(rows, options.deterministic)
    backends = [x.attention_backend(config.device, config.dtype, packing, config.mesh.cp) for x in config.model.stages]
    place = torch.cuda.get_device_name(config.device) if config.device.type == "cuda" else "the CPU"
    facts = [options.dtype, f"{' and '.join(sorted(set(filter(None, backends))))} attention"]
    facts += sorted({f"{weight.quant.format.title} weights" for weight in config.model.weights if weight.quant})
    if options.matmul != "bf16":
        facts.append(f"{options.matmul.upper()} products")
    if config.training:
        sums = "fp32" if config.state_dtypes["gradient"] == torch.float32 else "bf16"
        facts += [f"{options.optimizer_state} state", f"{sums} gradient sums", f"CUDA graph {options.cuda_graph}"]
        if options.optimizer == "muon":
            facts.append("Muon")
        if options.early_update:
            facts.append("early update")
    display.say(f"On {place}: {', '.join(facts)}")
    strategy = config.strategy
    peak = (
        f"; {format_size(strategy.memory.peak)} of tensors on the GPU at most" if config.device.type == "cuda" else ""
    )
    display.say(f"Plan: {describe_batch(strategy)}; {describe_offload(strategy)}{peak}")
    hint = nvfp4_hint(config.request, strategy)
    if hint:
        display.say(hint)
    if config.mesh.ranks > 1:
        display.say(f"Placement: {config.mesh}")
    if config.mesh.ranks > 1 and options.cuda_graph == "full" and _driver_version() < 12090:
        display.warn(
            "With a driver older than CUDA 12.9, NCCL runs a graph's transfers one by one. Upgrade the driver."
        )
    if config.world.shares_gpus:
        display.warn("Several ranks share a GPU. That is right for tests, but very slow. Start one rank for each GPU.")
