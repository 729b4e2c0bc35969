"""The model shapes, batch shapes and data that both sides train on. Weights and tokens are random."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.photos import with_tower, write_photos
from headrace.config import Options
from headrace.data import IGNORE

WARMUP_STEPS = 3
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def write_tokens(path: Path, rows: int, seq_len: int, vocabulary: int, packed: bool, chats: bool = False) -> None:
    """Writes documents of random token ids. With `chats`, only the second half of each has targets."""
    random, left = np.random.default_rng(0), rows * seq_len
    with path.open("w") as file:
        while left > 0:
            length = int(random.integers(50, 2001)) if packed else seq_len
            ids = random.integers(vocabulary, size=length).tolist()
            labels = {"labels": [IGNORE] * (length // 2) + ids[length // 2 :]} if chats else {}
            file.write(json.dumps({"input_ids": ids, **labels}) + "\n")
            left -= length


@dataclass(frozen=True)
class PeerSetup:
    """A peer's set-up: a mode of `torch.compile` and any switches, such as liger-loss, joined by +."""

    mode: str
    liger_experts: bool
    liger_loss: bool
    flex: bool  # FlexAttention on packed sequences, in place of FlashAttention
    eager_scan: bool  # Gated DeltaNet's loop over chunks is not compiled.
    fla: bool  # Gated DeltaNet uses the kernels of the package `fla`.
    float8: bool  # torchao's FP8, for the layers' dense GEMMs
    recompute: bool  # transformers' gradient checkpointing

    @classmethod
    def parse(cls, text: str = "default") -> "PeerSetup":
        words, extras = text.split("+"), [field.name.replace("_", "-") for field in fields(cls)[1:]]
        mode, *surplus = [word for word in words if word not in extras] or ["default"]
        if surplus or mode not in _MODES:
            raise ValueError(f"A set-up is one of {', '.join(_MODES)}, and any of {', '.join(extras)}; not {text}.")
        return cls(mode, *(extra in words for extra in extras))

    @property
    def graphed(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]
    rows: int
    seq_len: int
    accumulation: int
    steps: int  # timed, after the warm-up
    lora_rank: int | None = None
    images: int = 0  # in a row

    def write(self, folder: Path, packed: bool, optimizer_state: str) -> Options:
        """Writes the config and the data, and returns the options of the run."""
        (folder / "config.json").write_text(json.dumps(self.config))
        rows = (WARMUP_STEPS + self.steps) * self.rows * self.accumulation
        if self.images:
            write_photos(folder / "data.jsonl", rows, self.seq_len, self.images, self.config)
        else:
            write_tokens(folder / "data.jsonl", rows, self.seq_len, self.config["vocab_size"], packed)
        return self.options(folder, optimizer_state)

    def options(self, folder: Path, optimizer_state: str) -> Options:
        values: dict[str, Any] = {"optimizer_state": optimizer_state}
        return Options(
            model=str(folder / "config.json"),
            data=(str(folder / "data.jsonl"),),
            output_dir=str(folder / "run"),
            device="cuda",
            seq_len=self.seq_len,
            micro_batch_size=self.rows,
            global_batch_size=self.rows * self.accumulation,
            max_steps=WARMUP_STEPS + self.steps,
            learning_rate=1e-5,
            lr_scheduler="constant",
            aux_loss_coef=0.0,
            no_export=True,
            lora_rank=self.lora_rank,
            lora_targets=("attention", "experts") if self.lora_rank else (),
            **values,
        )


# Qwen3-30B-A3B with a twelfth of its layers and of its vocabulary.
SLICE = {
    "model_type": "qwen3_moe",
    "vocab_size": 12672,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "rope_theta": 1e6,
}
_OLMOE_1B_7B = {
    "model_type": "olmoe",
    "vocab_size": 50304,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "intermediate_size": 1024,
}
_GRANITE_1B_A400M = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "rope_theta": 1.5e6,
}
# These two have about a sixth of their layers and of their vocabulary.
_MOONLIGHT = {
    "model_type": "deepseek_v3",
    "vocab_size": 30336,
    "hidden_size": 2048,
    "num_hidden_layers": 5,
    "first_k_dense_replace": 1,
    "intermediate_size": 11264,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.446,
    "rope_theta": 5e4,
    "max_position_embeddings": 8192,
}
_GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 33536,
    "hidden_size": 2880,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
}
# These have one period of their pattern of layers, and the same fraction of their vocabulary.
QWEN3_5 = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 24832,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# transformers' defaults. `qwen4_moe_text` is the same architecture, and this type loads in transformers 5.17 too.
QWEN4 = QWEN3_5 | {
    "model_type": "qwen4_exp_text",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# A twentieth of the default table, which is still too large to be trained.
QWEN4_NGRAMS = QWEN4 | {"ple_layer_ids": [2], "ngram_vocab_size_base": 1_000_000, "eos_token_id": 0}
_GLM_5_2 = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 7936,
    "hidden_size": 6144,
    "num_hidden_layers": 4,
    "first_k_dense_replace": 0,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "indexer_types": ["full", "shared", "shared", "shared"],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 16,  # of 256
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
}
_GEMMA_4_26B = {
    "model_type": "gemma4_text",
    "vocab_size": 52480,
    "hidden_size": 2816,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "head_dim": 256,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
_NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "vocab_size": 17664,
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*E",
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
# DeepSeek-V4-Pro with both of its kinds of compressed attention, at a smaller width that fits one GPU.
_V4 = json.loads(Path(__file__).with_name("deepseek-v4-pro-30.json").read_text()) | {
    "vocab_size": 16384,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "compress_ratios": [128, 4, 128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 32,
    "o_groups": 4,
    "n_routed_experts": 64,
    "moe_intermediate_size": 1024,
}
_EIGHT_LAYERS = SLICE | {"vocab_size": 151936, "num_hidden_layers": 8}
_WHOLE_QWEN3_5 = QWEN3_5 | {"num_hidden_layers": 40, "vocab_size": 248320}
_HALF_IMAGES: dict[str, Any] = {"rows": 8, "seq_len": 2400, "accumulation": 1, "lora_rank": 16, "images": 4}
WORKLOADS = {
    "slice": Workload(SLICE, rows=4, seq_len=4096, accumulation=4, steps=10),
    "vocabulary": Workload(SLICE | {"vocab_size": 151936}, rows=4, seq_len=4096, accumulation=4, steps=6),
    "lora": Workload(SLICE | {"vocab_size": 151936}, rows=8, seq_len=2048, accumulation=1, steps=8, lora_rank=16),
    "lora-8": Workload(_EIGHT_LAYERS, rows=8, seq_len=2048, accumulation=1, steps=10, lora_rank=16),
    "v4": Workload(_V4, rows=4, seq_len=4096, accumulation=1, steps=8),
    "olmoe": Workload(_OLMOE_1B_7B, rows=2, seq_len=4096, accumulation=4, steps=5),
    "small-batch": Workload(_GRANITE_1B_A400M, rows=1, seq_len=1024, accumulation=1, steps=40),
    "moonlight": Workload(_MOONLIGHT, rows=4, seq_len=4096, accumulation=4, steps=6),
    "gpt-oss": Workload(_GPT_OSS_20B, rows=4, seq_len=4096, accumulation=4, steps=6),
    "qwen3.5": Workload(QWEN3_5, rows=4, seq_len=4096, accumulation=4, steps=5),
    "qwen3.5-lora": Workload(QWEN3_5, rows=8, seq_len=2048, accumulation=1, steps=8, lora_rank=16),
    "qwen3.5-images": Workload(with_tower(QWEN3_5), steps=8, **_HALF_IMAGES),
    "qwen3.5-whole-images": Workload(with_tower(_WHOLE_QWEN3_5), steps=3, **_HALF_IMAGES),
    "gemma4": Workload(_GEMMA_4_26B, rows=4, seq_len=4096, accumulation=4, steps=4),
    "glm-5.2": Workload(_GLM_5_2, rows=2, seq_len=4096, accumulation=4, steps=2),
    "glm-5.2-long": Workload(_GLM_5_2, rows=1, seq_len=32768, accumulation=1, steps=2),
    "qwen4": Workload(QWEN4, rows=4, seq_len=4096, accumulation=4, steps=2),
    "qwen4-long": Workload(QWEN4, rows=1, seq_len=32768, accumulation=1, steps=2),
    "qwen4-ngrams": Workload(QWEN4_NGRAMS, rows=4, seq_len=4096, accumulation=4, steps=2),
    "nemotron": Workload(_NEMOTRON_3_NANO, rows=4, seq_len=4096, accumulation=4, steps=4),
}
WHOLE_MODELS: dict[str, dict[str, Any]] = {
    "Qwen/Qwen3-30B-A3B": json.loads(Path(__file__).with_name("qwen3-30b-a3b.json").read_text()),
    "Qwen/Qwen3.5-35B-A3B": _WHOLE_QWEN3_5,
    "openai/gpt-oss-20b": _GPT_OSS_20B
    | {"num_hidden_layers": 24, "vocab_size": 201088, "quantization_config": {"quant_method": "mxfp4"}},
}
