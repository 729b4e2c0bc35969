"""Qwen4. Its indexer has many heads, since scores of exactly 0 would tie, and a budget that documents outgrow."""

from transformers import CONFIG_MAPPING

from tests.configs import hybrids

_STREAMS = {
    "hc_count": 3,
    "hc_lowrank": 7,
    "indexer_n_heads": 20,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 6,
    "indexer_budget": 6,
    "indexer_compress_ratio": 3,
}
_NGRAMS = {
    "ple_layer_ids": [1],
    "ple_embed_dim": 20,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": 10,
    "split_ngram_parts": 4,
    "seed": 7,  # of the hashes. tests/model/test_qwen4.py says which will do.
}
_MOE = hybrids.FAMILIES["qwen3_5_moe_text"] | _STREAMS | _NGRAMS | {"output_gate_type": "sigmoid"}


def _known(configs):
    return {name: config for name, config in configs.items() if config["model_type"] in CONFIG_MAPPING}


FAMILIES = _known(
    {
        "qwen4_moe_text": _MOE | {"model_type": "qwen4_moe_text"},
        "qwen4_text": hybrids.FAMILIES["qwen3_5_text"] | _STREAMS | {"model_type": "qwen4_text"},
        "qwen4_exp_text": _MOE | {"model_type": "qwen4_exp_text"},
    }
)
SWITCHES = _known(
    {
        "qwen4_two_tables_tied": _MOE
        | {
            "model_type": "qwen4_moe_text",
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "ple_layer_ids": [1, 3],
            "ngram_size": 2,
            "ple_conv_kernel_size": 3,
            "seed": 8,
            "eos_token_id": [5, 2],
            "hc_count": 2,
            "hc_lowrank": 6,
            "indexer_compress_ratio": 2,
            "output_gate_type": None,
            "norm_topk_prob": False,
            "attention_bias": True,
            "tie_word_embeddings": True,
        }
    }
)
