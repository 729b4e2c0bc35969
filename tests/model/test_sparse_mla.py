"""GLM-5 and DeepSeek-V3.2: the ways in which their attention runs, the shared choice, and their checkpoints."""

import pytest
import torch

from headrace.errors import UserError
from headrace.kernels.attention.backend import Packing
from headrace.kernels.basic.rng import dropout_mask, make_key
from headrace.model.core import lora
from headrace.model.families.registry import describe
from headrace.model.parts import sparse_mla
from headrace.planner.selective import least_recompute
from tests.adapters import PeftOracle, as_in_peft, whole
from tests.checkpoint.published import write_folder
from tests.checkpoint.quantizers import quantized_module
from tests.checkpoint.runs import options_for, same_tensors, train
from tests.model.test_lora import adapted
from tests.model.test_parity import LENGTHS, assert_step_matches, interpret
from tests.oracle import load_tensors
from tests.runtime.test_offload import steps
from tests.tiny import (
    FAMILIES,
    Run,
    assert_close,
    counting,
    documents,
    exhaustive,
    flatten,
    relative_error,
    save_model,
)

GLM = FAMILIES["glm_moe_dsa"]
ONE_LAYER = GLM | {"num_hidden_layers": 1, "indexer_types": None}
EXAMPLES = documents(LENGTHS)


@pytest.mark.parametrize(("top_k", "calls"), [(32, (0, 0)), (31, (2, 0)), (5, (2, 2))])
def test_the_longest_document_decides_whether_keys_are_chosen_and_gathered(tmp_path, top_k, calls, monkeypatch):
    chosen, gathered = (counting(monkeypatch, sparse_mla, name) for name in ("choose_keys", "attend_gathered"))
    assert_step_matches(save_model(tmp_path, ONE_LAYER | {"index_topk": top_k}))
    assert (len(chosen), len(gathered)) == calls


@pytest.mark.parametrize(
    "options",
    [{"offload": True}, {"arrange": least_recompute}, exhaustive({"freeze": ("embedding", "layers:0-1")})],
    ids=["offloaded", "selective", "the indexer's layer is frozen"],
)
def test_recompute_takes_the_forwards_choice_also_in_layers_that_share_it(folders, options, device, monkeypatch):
    folder = folders("glm_moe_dsa")
    plain = {name: value for name, value in options.items() if name != "arrange"}
    expected = steps(Run(folder, device=device, recompute=False, **plain), 2)
    chosen = counting(monkeypatch, sparse_mla, "choose_keys")
    assert steps(Run(folder, device=device, recompute=True, **options), 2) == expected
    assert len(chosen) == 2 * 2 * 2  # layers with an indexer, micro-batches, and steps or a warm-up and a capture


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"weight_format": "mxfp8"}, 1e-5),
        ({"matmul": "fp8"}, 0.15),  # Only the masked way quantises the up-projection's input.
        exhaustive({"matmul": "mxfp8"}, 0.15),
    ],
)
def test_a_quantised_up_projection_is_absorbed(tmp_path, options, tolerance, monkeypatch):
    run = Run(save_model(tmp_path, ONE_LAYER), **options)
    assert run.config.model.stages[1].weights["kv_up"].quant
    run.step(EXAMPLES)
    gathered = flatten(run.gradients())
    monkeypatch.setattr(sparse_mla, "_MASKED_UP_TO", 100)
    run.step(EXAMPLES)
    assert 0 < relative_error(gathered, flatten(run.gradients())) < tolerance


@pytest.mark.parametrize(("top_k", "backend"), [(5, "gathered (no dropout on kv_b_proj)"), (6, "masked")])
def test_dropout_skips_only_an_absorbed_up_projection_and_the_run_says_so(tmp_path, top_k, backend, monkeypatch):
    masks = {}
    monkeypatch.setattr(lora, "dropout_mask", lambda x, key, *rest: masks.setdefault(key, dropout_mask(x, key, *rest)))
    folder = save_model(tmp_path, ONE_LAYER | {"index_topk": top_k})
    run = adapted(folder, lora_dropout=0.25, global_batch_size=1, micro_batch_size=1)
    stage = run.config.model.stages[1]
    assert stage.attention_backend(torch.device("cpu"), torch.float32, Packing(32, False), 1) == backend

    oracle = PeftOracle(folder).adapt(whole(run))
    examples = documents([32])
    outcome = run.step(examples)
    undropped = [x.role for x in stage.weights.values() if x.adapter and make_key(x.name) not in masks]
    assert undropped == ([] if backend == "masked" else ["kv_up"])
    oracle.drop(lambda name: ~masks[make_key(name)] / 0.75 if make_key(name) in masks else 1.0, whole(run))
    assert outcome.loss == pytest.approx(oracle.backward(run.batch(examples), 0.3)[0], rel=1e-5)
    assert_close(as_in_peft(whole(run, "gradient"), oracle.peft), oracle.adapter_gradients())


def test_context_parallelism_gathers_wherever_keys_are_chosen(folders):
    stage = Run(folders("deepseek_v32")).config.model.stages[1]
    top_k = stage.part.indexer.top_k
    backends = [
        stage.attention_backend(torch.device("cpu"), torch.float32, Packing(longest, False), cp_size)
        for longest, cp_size in ((top_k + 1, 1), (top_k + 1, 2), (top_k, 2))
    ]
    assert backends == ["masked", "gathered", "masked"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("top_k", [2, 5], ids=["gathered", "masked"])
def test_triton_kernels_give_the_same_step_in_the_interpreter(tmp_path, top_k, monkeypatch):
    interpret(monkeypatch)
    config = ONE_LAYER | {"index_topk": top_k}
    assert_step_matches(save_model(tmp_path, config), [9, 4], seq_len=14, global_batch_size=1, micro_batch_size=1)


def test_model_flops_count_the_chosen_keys_and_no_indexer(folders):
    *_, indexed, shared = (block[0] for block in Run(folders("glm_moe_dsa")).config.model.blocks)
    matrices = 6 * sum(weight.size for weight in shared.weights.values() if weight.kind == "matrix")
    assert indexed.flops(1e9) == shared.flops(1e9) == pytest.approx(matrices + 6 * 3 * (16 + 14) * GLM["index_topk"])


@pytest.mark.parametrize("family", ["glm_moe_dsa", exhaustive("deepseek_v32")])
def test_an_export_has_the_sources_bits_with_fp32_norms_and_unused_indexers(tmp_path, family):
    tensors = load_tensors(save_model(tmp_path / "saved", FAMILIES[family], dtype=torch.bfloat16))
    tensors |= {name: x.float() + 1e-4 for name, x in tensors.items() if ".k_norm." in name}
    if family == "glm_moe_dsa":
        tensors |= {name.replace(".1.", ".2."): x.clone() for name, x in tensors.items() if ".1.self_attn.ind" in name}
    source = write_folder(tmp_path / "source", tensors, FAMILIES[family])
    train(options_for(source, tmp_path, max_steps=1, learning_rate=0, dtype="bfloat16"))
    assert same_tensors(tmp_path / "run/final", source)


def test_a_source_in_block_fp8_has_a_quantised_indexer(folders, tmp_path):
    torch.manual_seed(0)
    plain = load_tensors(folders("glm_moe_dsa"))
    stored = dict(plain)
    for module in (
        name.removesuffix(".weight") for name in plain if name.endswith(("wq_b.weight", "wk.weight", "b_proj.weight"))
    ):
        tensors, plain[f"{module}.weight"] = quantized_module("fp8 block", module, plain[f"{module}.weight"].shape)
        stored[f"{module}.weight"] = tensors[f"{module}.weight"]
        stored[f"{module}.weight_scale_inv"] = tensors[f"{module}.weight_scale"].float()
    settings = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
    runs = [
        adapted(write_folder(tmp_path / name, tensors, config))
        for name, tensors, config in (("fp8", stored, GLM | settings), ("plain", plain, GLM))
    ]
    assert runs[0].config.model.stages[1].weights["index_key"].quant
    quantized, expected = (run.step(EXAMPLES) for run in runs)
    assert (quantized.loss, quantized.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-5)


def test_the_mtp_layer_has_an_indexer_after_a_layer_that_has_none(folders):
    segments = Run(folders("glm_moe_dsa"), mtp_loss_weight=0.3).config.weights.layout.segments
    assert [name.split(".")[2] for name in segments if name.endswith(".indexer.wk.weight")] == ["0", "1", "3"]


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("glm_moe_dsa", "indexer_types", ["shared", "full", "full"]),
        ("glm_moe_dsa", "indexer_types", ["full", "full"]),
        ("glm_moe_dsa", "indexer_types", ["full", "none", "full"]),
        ("glm_moe_dsa", "index_topk_freq", 1),
        ("glm_moe_dsa", "index_topk_pattern", "FSS"),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
        ("glm_moe_dsa", "rope_interleave", False),
        ("glm_moe_dsa", "layer_types", ["full_attention"] * 3),
        ("glm_moe_dsa", "mlp_bias", True),
        ("glm_moe_dsa", "scoring_func", "softmax"),
        ("deepseek_v32", "indexer_rope_interleave", True),
        ("deepseek_v32", "index_topk_freq", 4),
        ("deepseek_v32", "index_topk", 0),
        ("deepseek_v32", "index_head_dim", 4),
        ("deepseek_v32", "q_lora_rank", None),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(family, name, value):
    with pytest.raises(UserError, match=name):
        describe(FAMILIES[family] | {name: value})
