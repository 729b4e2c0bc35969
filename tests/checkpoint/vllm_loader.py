"""vLLM's argument parser, model classes, weight loaders and LoRA manager on the CPU, without any kernel.

It needs `VLLM_TARGET_DEVICE=cpu` in the environment before it is imported.
"""

import importlib.util
import re
import sys
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.lora import layers
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as moe
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

_TEST_FLAGS = ["--dtype", "float32", "--enforce-eager", "--skip-tokenizer-init", "--language-model-only"]
_SLOT = 0
_LOADED_BUFFERS = re.compile(r"\.ple_embedding\.|\.layer_scalar$")
# vLLM has a class for each kind of device for these. Those for NVIDIA's GPUs are the ones to check.
_NVIDIA_CLASSES = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5",
}


def _stub_kernels(patch):
    patch.setattr(CpuPlatform, "check_and_update_config", lambda *_: None)
    patch.setattr(CpuPlatform, "get_device_capability", lambda *_, **__: DeviceCapability(9, 0))
    patch.setattr(torch.cuda, "Event", MagicMock())
    patch.setattr(torch.cuda, "Stream", MagicMock())
    patch.setattr(moe, "select_unquantized_moe_backend", lambda **_: (moe.UnquantizedMoeBackend.TRITON, MagicMock()))
    patch.setattr(moe.UnquantizedFusedMoEMethod, "is_monolithic", False)
    patch.setattr(moe.UnquantizedFusedMoEMethod, "supports_internal_mk", True)
    any_kernel = property(lambda _: MagicMock(), lambda *_: None)
    patch.setattr(moe.UnquantizedFusedMoEMethod, "moe_kernel", any_kernel, raising=False)
    patch.setattr(layers.FusedMoEWithLoRA, "set_mapping", layers.BaseLayerWithLoRA.set_mapping)
    patch.setattr(layers.fused_moe, "FusedMoEKernelModularImpl", MagicMock)
    patch.setattr(layers.fused_moe, "FusedMoEModularMethod", lambda method, _: method)


def _stub_sparse_attention(patch):
    """The CPU has no kernel for it. A backend holds no weights."""
    sparse = MagicMock()
    sparse.get_impl_cls()().configure_mock(use_shardq=False, supports_dense_mha_prefill=False, dcp_world_size=1)
    usual = mla_attention.get_attn_backend
    patch.setattr(mla_attention, "get_attn_backend", lambda *x, **y: sparse if y["use_sparse"] else usual(*x, **y))


def _stub_image_processing(patch):
    patch.setattr(ModelConfig, "_supports_multimodal_inputs", lambda _: False)
    if not importlib.util.find_spec("torchvision"):  # PyPI's does not load beside a CPU build of torch.
        for module in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
            patch.setitem(sys.modules, "torchvision" + module, MagicMock())


def _stub_qwen4(patch):
    """Its n-gram table would be pinned, and its attention and residual streams insist on bf16."""
    from vllm.models.qwen4_exp.nvidia import model, ngram_embedding

    patch.setattr(ngram_embedding, "Qwen4ExpPLEPinnedHostEmbedding", ngram_embedding.Qwen4ExpPLEDeviceEmbedding)
    patch.setattr(ngram_embedding, "is_uva_available", lambda: True)
    streams = model.HyperConnectionConfig
    patch.setattr(model, "HyperConnectionConfig", lambda **fields: streams(**fields | {"params_dtype": torch.float32}))
    build = model.Qwen4ExpQSAAttention.__init__

    def build_as_bf16(attention, *, vllm_config, **arguments):
        with pytest.MonkeyPatch.context() as during:
            during.setattr(vllm_config.model_config, "dtype", torch.bfloat16)
            build(attention, vllm_config=vllm_config, **arguments)

    patch.setattr(model.Qwen4ExpQSAAttention, "__init__", build_as_bf16)


@contextmanager
def one_rank_without_kernels(rendezvous_file):
    with pytest.MonkeyPatch.context() as patch:
        _stub_kernels(patch)
        _stub_image_processing(patch)
        _stub_qwen4(patch)
        _stub_sparse_attention(patch)
        patch.setattr(registry, "_run_in_subprocess", lambda inspect_model: inspect_model())
        for name, package in _NVIDIA_CLASSES.items():
            registry.ModelRegistry.register_model(name, f"vllm.models.{package}.nvidia.model:{name}")
        registry.ModelRegistry.register_model(
            "GlmMoeDsaForCausalLM", "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
        )
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{rendezvous_file}", 0, "gloo")
        yield
        distributed.destroy_distributed_environment()


def parse_serve(words):
    """The frontend's arguments and the engine's config, of `vllm serve` with these words."""
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args([*map(str, words), *_TEST_FLAGS])
    arguments.model = arguments.model_tag
    return arguments, EngineArgs.from_cli_args(arguments).create_engine_config()


def _slot_product(lora_a, lora_b):
    """B @ A of each slice of a stacked layer, in the order of the weight's rows."""
    return torch.cat([b[_SLOT] @ a[_SLOT] for a, b in zip(lora_a, lora_b, strict=True)], -2)


def _deltas(name, layer, names_of):
    """Yields the names of each weight of a LoRA layer, with what the slot adds to that weight."""
    if isinstance(layer, layers.FusedMoEWithLoRA):
        experts = layer.base_layer.routed_experts
        yield names_of[experts.w13_weight], _slot_product(layer.w13_lora_a_stacked, layer.w13_lora_b_stacked)
        yield names_of[experts.w2_weight], _slot_product(layer.w2_lora_a_stacked, layer.w2_lora_b_stacked)
    # Tied tables are one tensor, and each has a slot of its own.
    elif isinstance(layer, layers.VocabParallelEmbeddingWithLoRA):
        yield [f"{name}.weight"], layer.lora_a_stacked[_SLOT] @ layer.lora_b_stacked[_SLOT, 0].T
    elif isinstance(layer, layers.LogitsProcessorWithLoRA):
        yield [f"{name}.weight"], layer.lora_b_stacked[_SLOT, 0] @ layer.lora_a_stacked[_SLOT, 0]
    else:
        yield names_of[layer.base_layer.weight], _slot_product(layer.lora_a_stacked, layer.lora_b_stacked)[0]


def _add_adapter(weights, model, config, adapter):
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    runner = LoRAModelRunnerMixin()
    runner.load_lora_model(model, config, torch.device("cpu"))
    request = LoRARequest(adapter.name, 1, adapter.path, is_3d_lora_weight=adapter.is_3d_lora_weight)
    runner.lora_manager.add_adapter(request)
    for layer_name, layer in model.lora_manager.modules.items():
        for names, delta in _deltas(layer_name, layer, names_of):
            if not delta.any():  # vLLM also wraps convolutions, whose weights have another shape.
                continue
            for name in names:
                weights[name][: len(delta)] += delta  # Tables are padded.


def _with_fused_indexers(weights):
    """Without LoRA, vLLM stacks the projection of Qwen4's indexer after q, k and v."""
    for name in [name for name in weights if name.endswith("indexer.index_qk_proj.weight")]:
        qkv = name.replace("indexer.index_qk_proj", "qkv_proj")
        weights[qkv] = torch.cat([weights[qkv], weights.pop(name)])
    return weights


@torch.no_grad()
def served_weights(words):
    """The weights that `vllm serve` with these words computes with, by vLLM's names. An adapter's slots are added."""
    arguments, config = parse_serve(words)
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel()
        try:
            model = initialize_model(config)
            for parameter in model.parameters():
                parameter.zero_()  # Padding is never loaded.
            get_model_loader(config.load_config).load_weights(model, config.model_config)
            parameters = model.named_parameters(remove_duplicate=False)
            weights = {name: x.masked_fill(x.isneginf(), 0) for name, x in parameters}  # Sinks are padded with -inf.
            weights |= {name: x for name, x in model.named_buffers() if _LOADED_BUFFERS.search(name)}
            for adapter in arguments.lora_modules or ():
                _add_adapter(weights, model, config, adapter)
            return _with_fused_indexers(weights)
        finally:
            distributed.destroy_model_parallel()
