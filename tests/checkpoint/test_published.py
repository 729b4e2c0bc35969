"""Real models' sizes, against the totals of their published files, and DeepSeek-V4's two sets of names."""

import math
from dataclasses import replace

import pytest
import torch

from headrace.checkpoint.names.layout import published_layout
from headrace.checkpoint.names.tower import Tower
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from tests.checkpoint.published import as_published, write_folder
from tests.checkpoint.runs import options_for, train
from tests.checkpoint.test_experts import assert_same, assert_same_logits
from tests.oracle import Oracle, load_tensors
from tests.tiny import FAMILIES


def sizes(kind, vocab, hidden, layers, heads, kv_heads, top_k, **others):
    names = "model_type vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads"
    values = (kind, vocab, hidden, layers, heads, kv_heads, top_k)
    return dict(zip([*names.split(), "num_experts_per_tok"], values, strict=True)) | others


def deepseek(dense, dense_width, experts, width, shared):
    layers = {"first_k_dense_replace": dense, "intermediate_size": dense_width, "n_group": 1, "topk_group": 1}
    return layers | {"n_routed_experts": experts, "moe_intermediate_size": width, "n_shared_experts": shared}


LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
V4 = {"head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1536, "o_groups": 16, "o_lora_rank": 1024, "hc_mult": 4}
V4 |= {"index_n_heads": 64, "index_head_dim": 128, "compress_ratios": [128, *[128, 4] * 30, 0], "num_hash_layers": 3}
# Whether the files include an MTP layer, and their elements. Scales and stored RoPE frequencies do not count.
REAL = {
    "DeepSeek-V3": (
        sizes("deepseek_v3", 129280, 7168, 61, 128, 128, 8, q_lora_rank=1536)
        | LATENT
        | deepseek(3, 18432, 256, 2048, 1),
        True,
        684_489_845_504,
    ),
    "Moonlight-16B-A3B": (
        sizes("deepseek_v3", 163840, 2048, 27, 16, 16, 6, q_lora_rank=None) | LATENT | deepseek(1, 11264, 64, 1408, 2),
        False,
        15_960_111_936 - 27 * 64,
    ),
    "GLM-4.5-Air": (
        sizes("glm4_moe", 151552, 4096, 46, 96, 8, 8, head_dim=128, attention_bias=True)
        | deepseek(1, 10944, 128, 1408, 1),
        True,
        110_468_824_832,
    ),
    "DeepSeek-V4-Pro": (
        sizes("deepseek_v4", 129280, 7168, 61, 128, 1, 6, n_routed_experts=384, moe_intermediate_size=3072) | V4,
        True,
        1_598_837_347_742 + 3 * 129280 * 6,  # with the hash tables
    ),
    "gpt-oss-20b": (
        sizes("gpt_oss", 201088, 2880, 24, 64, 8, 4, head_dim=64, intermediate_size=2880, num_local_experts=32),
        False,
        20_914_757_184,
    ),
    "Mixtral-8x7B": (
        sizes("mixtral", 32000, 4096, 32, 32, 8, 2, intermediate_size=14336, num_local_experts=8),
        False,
        46_702_792_704,
    ),
    "Qwen3-30B-A3B": (
        sizes("qwen3_moe", 151936, 2048, 48, 32, 4, 8, head_dim=128, moe_intermediate_size=768, num_experts=128),
        False,
        30_532_122_624,
    ),
    "OLMoE-1B-7B": (
        sizes("olmoe", 50304, 2048, 16, 16, 16, 8, intermediate_size=1024, num_experts=64),
        False,
        6_919_161_856,
    ),
    "granite-3.1-1b-a400m": (
        sizes("granitemoe", 49155, 1024, 24, 16, 8, 8, intermediate_size=512, num_local_experts=32)
        | {"tie_word_embeddings": True},
        False,
        1_334_628_352,
    ),
}


def qwen3_5(kind, hidden, layers, heads, kv_heads, value_heads, **others):
    text = sizes(
        f"{kind}_text", 248320, hidden, layers, heads, kv_heads, 8, linear_num_value_heads=value_heads, **others
    )
    return {"model_type": kind, "text_config": text, "vision_config": {"out_hidden_size": hidden}}


def wrapped(kind, text, **tower):
    return {"model_type": kind, "text_config": text, "vision_config": tower, "tie_word_embeddings": kind == "gemma4"}


QWEN3_VL = REAL["Qwen3-30B-A3B"][0] | {"model_type": "qwen3_vl_moe_text"}
GEMMA = sizes("gemma4_text", 262144, 2816, 30, 16, 8, 8, intermediate_size=2112, hidden_size_per_layer_input=0)
GEMMA |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "standardize": True}
GEMMA_TOWER |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
KIMI = sizes("kimi_k2", 163840, 7168, 61, 64, 64, 8, q_lora_rank=1536) | LATENT | deepseek(1, 18432, 384, 2048, 1)
NEMOTRON = sizes("nemotron_h", 131072, 2688, 52, 32, 2, 6, head_dim=128, mamba_num_heads=64, mamba_head_dim=64)
NEMOTRON |= {"n_routed_experts": 128, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NEMOTRON |= {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4}
REAL |= {
    "Qwen3.5-35B-A3B": (qwen3_5("qwen3_5_moe", 2048, 40, 16, 2, 32), True, 35_951_822_704),
    "Qwen3.5-122B-A10B": (
        qwen3_5("qwen3_5_moe", 3072, 48, 32, 2, 64, moe_intermediate_size=1024, shared_expert_intermediate_size=1024),
        True,
        125_086_497_008,
    ),
    "Qwen3.5-27B": (qwen3_5("qwen3_5", 5120, 64, 24, 4, 48, intermediate_size=17408), True, 27_781_427_952),
    "Qwen3-Next-80B-A3B": (sizes("qwen3_next", 151936, 2048, 48, 16, 2, 10, num_experts=512), True, 81_324_862_720),
    "Qwen3-VL-30B-A3B": (wrapped("qwen3_vl_moe", QWEN3_VL, out_hidden_size=2048), False, 31_070_754_032),
    "gemma-4-26B-A4B": (wrapped("gemma4", GEMMA, **GEMMA_TOWER), False, 25_805_936_206),
    "Kimi-K2.5": (wrapped("kimi_k25", KIMI), False, 1_026_879_376_368),
    "Nemotron-3-Nano-30B-A3B": (NEMOTRON, False, 31_577_940_288),
    "MiniMax-M2.7": (sizes("minimax_m2", 200064, 3072, 62, 48, 8, 8, num_local_experts=256), False, 228_689_764_864),
    "GLM-4.7-Flash": (sizes("glm4_moe_lite", 154880, 2048, 47, 20, 20, 4, n_routed_experts=64), True, 31_221_488_576),
    "SmolLM2-135M": (
        sizes("llama", 49152, 576, 30, 9, 3, 0, intermediate_size=1536, tie_word_embeddings=True),
        False,
        134_515_008,
    ),
}
# The count of tensors in the published index, where that is known.
TENSORS = {
    "Qwen3-Next-80B-A3B": 75_944,
    "Qwen3-VL-30B-A3B": 882,
    "gemma-4-26B-A4B": 1_013,
    "Nemotron-3-Nano-30B-A3B": 6_243,
    "GLM-4.7-Flash": 9_703,
}


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_has_its_published_size(name):
    config, mtp, elements = REAL[name]
    family, spec = describe(config)
    model = build_model(replace(spec, mtp_loss_weight=float(mtp)), 8, 0.0, torch.device("cpu"))
    entries = published_layout(model, family.names, torch.bfloat16).entries
    entries += [x.entry for x in Tower(config).random().values()] if family.wraps else []
    assert sum(math.prod(x.shape) for x in entries) == elements
    if name in TENSORS:
        assert len(entries) == TENSORS[name]


def test_deepseek_v4_trains_alike_under_its_own_names_and_keeps_them(tmp_path, folders):
    config, saved = FAMILIES["deepseek_v4"], folders("deepseek_v4")
    tensors = as_published(load_tensors(saved), config)
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.1.attn.kv_norm.weight"} < tensors.keys()
    for name, source in (("saved", saved), ("own", write_folder(tmp_path / "source", tensors, config))):
        train(options_for(source, tmp_path, max_steps=1, warmup_steps=0, output_dir=tmp_path / name))
    assert_same(load_tensors(tmp_path / "own/final"), as_published(load_tensors(tmp_path / "saved/final"), config))
    assert_same_logits(Oracle(tmp_path / "own/final"), Oracle(tmp_path / "saved/final"))


def test_minimax_turns_the_part_of_a_head_that_its_published_config_names():
    config = {key: x for key, x in FAMILIES["minimax_m2"].items() if key != "rope_parameters"}
    (attention, *_), _ = describe(config | {"rotary_dim": 4, "rope_theta": 500})[1].blocks
    assert attention.rope.rotary_dim == 4
