"""What Qwen4 has beyond the tests of every family: its n-gram tables, its indexer's paths, and its refusals.

Most run on `qwen4_exp_text`, which every supported release of transformers has.
"""

import json

import pytest
import torch

from benchmarks.workloads import QWEN4, QWEN4_NGRAMS
from headrace import Session
from headrace.config import Options
from headrace.errors import UserError
from headrace.kernels.attention.chosen_attention import Band
from headrace.model.build import build_model
from headrace.model.core.costs import Sizes
from headrace.model.families import registry
from headrace.model.families.registry import describe
from headrace.model.parts import indexed_attention, ngram_embedding
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine
from headrace.runtime.parallelize import check_context_parallel
from headrace.schedule.mesh import Mesh
from headrace.train.build import build_config
from tests.api.test_sample import PROMPTS, assert_scored_alike, flat
from tests.checkpoint.published import write_folder
from tests.checkpoint.quantizers import E2M1
from tests.checkpoint.test_export import assert_same_bits
from tests.model.decoding import Decoder
from tests.model.test_cache import errors
from tests.model.test_parity import LENGTHS, assert_step_matches, interpret
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MODELS, Run, assert_close, command, documents, exported_config, save_model, write_jsonl

NAME = "qwen4_exp_text"
TINY = FAMILIES[NAME]
HASH = "model.layers.0.ple.ple_embedding."
TABLE = HASH + "ngram_embedding"
EXAMPLES = documents([32, 17, 13, 9, 2, 1], vocab=6)  # Many of their tokens end a text, and many n-grams repeat.


def assert_matches(folder, examples=EXAMPLES, leaving_out="?", **options):
    run = Run(folder, **options)
    oracle = Oracle(folder)
    loss = run.step(examples).loss
    assert loss == pytest.approx(oracle.backward(run.batch(examples))[0], rel=1e-5)
    assert_close(run.gradients(), {name: x for name, x in oracle.gradients().items() if leaving_out not in name})
    return run


@pytest.mark.parametrize("name", [name for name, config in MODELS.items() if config.get("ple_layer_ids")])
def test_the_parity_documents_keep_the_ngram_gate_well_conditioned(folders, name):
    """The gate takes a match's square root, so its gradient's rounding error grows as match ** -1.5.

    At 0.001, transformers in fp32 is about 1e-4 from itself in fp64. If this fails, give the config another `seed`.
    """
    oracle = Oracle(folders(name))
    normed = []
    for path, module in oracle.model.named_modules():
        if path.endswith(("ple.norm_key", "ple.norm_query")):
            module.register_forward_hook(lambda _, inputs, output: normed.append(output.flatten()))
    for example in documents(LENGTHS):
        oracle.logits(torch.tensor(example.input_ids).long())
    size = oracle.model.config.hidden_size
    matches = (torch.cat(normed[::2]) * torch.cat(normed[1::2])).view(-1, size).sum(1) * size**-0.5
    assert matches.abs().min() > 0.005


def edited(folder, source, changes, config=TINY):
    tensors = {name: x for name, x in (load_tensors(source) | changes).items() if x is not None}
    return write_folder(folder, tensors, config)


def train(model, folder, **options):
    data = write_jsonl(folder / "data.jsonl", EXAMPLES)
    shape = {"seq_len": 32, "global_batch_size": 2, "max_steps": 1, "learning_rate": 0}
    assert command("train", model=model, data=data, output_dir=folder / "run", **shape | options) == 0
    return folder / "run" / "final"


def test_ngrams_stop_at_an_end_token_and_use_the_stored_multipliers(folders, tmp_path, device):
    multipliers = {HASH + "layer_multipliers": torch.tensor([3, 2**55 + 1, 77])}
    assert_matches(edited(tmp_path, folders(NAME), multipliers), device=device, recompute=True)


def test_a_table_that_is_too_large_is_frozen_on_the_host_and_exported_unchanged(
    folders, tmp_path, monkeypatch, capsys, device
):
    monkeypatch.setattr(ngram_embedding, "MAX_TRAINED_ELEMENTS", 100)
    run = assert_matches(folders(NAME), leaving_out=TABLE, device=device)
    assert run.storage.shards["layers.0.ngram_table"].tensors["value"].is_cpu
    source = load_tensors(folders(NAME))
    trained = load_tensors(train(folders(NAME), tmp_path, learning_rate=0.1, device=device))
    unchanged = {name for name in source if torch.equal(source[name], trained[name])}
    assert unchanged == {name for name in source if name.startswith(HASH) or ".indexer." in name}
    assert "N-gram tables: 800 parameters, frozen in host memory" in capsys.readouterr().out


def gradients_on(world, folder, placement):
    runs = [Run(folder, world=world, micro_batch_size=1, lora_rank=rank, **placement) for rank in (None, 2)]
    for run in runs:
        for _ in range(2):
            run.step(EXAMPLES, 3e-3)
    return [run.gradients() for run in runs]


@pytest.mark.exhaustive
def test_sharded_and_offloaded_a_trained_and_a_frozen_table_equal_one_resident_rank(folders):
    placement = {"gtp": 2, "ep": 2, "offload": True, "recompute": True}
    together, _ = on_ranks(2, gradients_on, folders(NAME), placement)
    for actual, expected in zip(together, gradients_on(None, folders(NAME), {}), strict=True):
        assert_close(actual, expected)


def test_the_sampler_reads_a_frozen_table_and_scores_as_the_trainer_does(folders, device):
    with Session(Options(model=str(folders(NAME)), lora_rank=2, device=device, dtype="float32", seq_len=32)) as session:
        assert_scored_alike(session, flat(session.sample(PROMPTS, n=2, max_new_tokens=12, stop_ids=[], seed=0)))


def test_the_planner_puts_the_default_table_on_the_host_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.train.build.this_machine", lambda *_: described_machine(load_hardware("h100"), 1))

    def memory(size):
        config = QWEN4_NGRAMS | {"num_experts": 16, "ngram_vocab_size_base": size}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return build_config(Options(model=str(tmp_path / "config.json"), device="cpu", seq_len=4096)).strategy.memory

    small, default = memory(1_000_000), memory(20_000_000)
    assert default.peak == small.peak
    assert default.host == pytest.approx(16 * 20_000_000 * 128 * 2, rel=1e-4)


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "nvfp4"])
def test_a_table_that_is_quantised_with_one_scale_is_read_and_exported_in_bf16(tmp_path, kind):
    config = TINY | {"ple_embed_dim": 64}
    source = save_model(tmp_path / "plain", config, dtype=torch.bfloat16)
    scale = torch.tensor([2.0**-6])
    changes = {TABLE + (".weight_scale_2" if kind == "nvfp4" else ".weight_scale"): scale}
    expected = {}
    for shard in (f"{TABLE}.shard_{n}.weight" for n in range(4)):
        codes = torch.randint(16, (40, 16))
        expected[shard] = E2M1[codes] * scale
        changes[shard] = E2M1[codes].to(torch.float8_e4m3fn)
        if kind == "nvfp4":
            changes[shard] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
            changes[shard + "_scale"] = torch.ones(40, 1).to(torch.float8_e4m3fn)
    quantized = config | {"quantization_config": {"quant_method": "fp8"}, "ple_embedding_dtype": kind}
    final = train(edited(tmp_path / "quantized", source, changes, quantized), tmp_path)
    assert_same_bits(final, edited(tmp_path / "expected", source, {k: x.bfloat16() for k, x in expected.items()}))
    assert "ple_embedding_dtype" not in exported_config(final)  # vLLM would take the table for a quantised one.


def test_mtp_tensors_and_those_that_no_loader_reads_are_exported_unchanged(folders, tmp_path):
    others = {"mtp.fc_hidden.weight": torch.rand(48, 48), HASH + "token_lookup": torch.arange(101)}
    source = edited(tmp_path / "source", folders(NAME), others)
    assert_same_bits(train(source, tmp_path), source)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram_heads_vocab_sizes", lambda x: x + 2, "ngram_heads_vocab_sizes differs"),
        ("layer_multipliers", lambda x: x.float(), "layer_multipliers is torch.float32"),
        ("ngram_embedding.shard_2.weight", lambda _: None, "shard_2.weight is missing"),
    ],
)
def test_a_damaged_hash_or_table_is_refused(folders, tmp_path, name, change, message):
    changes = {HASH + name: change(load_tensors(folders(NAME))[HASH + name])}
    with pytest.raises(UserError, match=message):
        Run(edited(tmp_path, folders(NAME), changes))


def test_long_documents_gather_their_keys_in_training_and_in_a_prefill(folders, monkeypatch, device):
    monkeypatch.setattr(indexed_attention, "_MASKED_BUDGETS", 2)
    monkeypatch.setattr(indexed_attention, "attend", None)
    assert_matches(folders(NAME), device=device)
    assert errors(Decoder(TINY, device, slots=2), [40, 20], [29, 7], [1, 0]).max() < 1e-4


def test_wide_heads_store_their_pairs_in_training_and_in_a_prefill(folders, monkeypatch, device):
    monkeypatch.setattr(indexed_attention, "_STORED_HEAD_DIM", TINY["head_dim"])
    monkeypatch.setattr(indexed_attention, "attend", None)
    assert_step_matches(folders(NAME), device=device)
    assert errors(Decoder(TINY, device, slots=2), [40, 20], [29, 7], [1, 0]).max() < 1e-4


def test_decoding_begins_to_choose_at_the_budget_and_short_sequences_need_no_indexer(device):
    assert errors(Decoder(TINY, device, slots=3, max_length=20), [20, 12, 9], [0, 8, 2], [2, 0, 1]).max() < 1e-4
    decoder = Decoder(TINY, device, slots=1, max_length=8)
    assert not [x for x in decoder.cache.layout.shapes if x.role.startswith("index")]
    assert errors(decoder, [8], [3], [0]).max() < 1e-4


@pytest.mark.exhaustive
@pytest.mark.parametrize("budgets", [1, 32], ids=["gathered", "masked"])
def test_the_triton_kernels_give_the_same_step_in_the_interpreter(folders, monkeypatch, budgets):
    monkeypatch.setattr(indexed_attention, "_MASKED_BUDGETS", budgets)
    interpret(monkeypatch)
    assert_step_matches(folders(NAME), [13, 2], seq_len=19, global_batch_size=1, micro_batch_size=1)


def test_the_models_flops_count_only_the_chosen_keys():
    model = build_model(describe(QWEN4)[1], 1, 0.0, torch.device("cpu"))
    per_key = 3 * 4 * 16 * 256
    assert model.flops(1 << 30) - model.flops(4096) == pytest.approx(per_key * (2048 - 1536), rel=1e-4)


def test_what_is_not_supported_is_refused_by_name():
    for change, message in [
        (dict.fromkeys(key for key in TINY if key.startswith("indexer")), "`indexer_budget`"),
        ({"indexer_head_dim": 5}, "`indexer_head_dim`"),
        ({"ple_conv_kernel_size": 5}, "`ple_conv_kernel_size`"),
        ({"attn_output_gate": False}, "`attn_output_gate`"),
    ]:
        with pytest.raises(UserError, match=message):
            describe(TINY | change)
    with pytest.raises(UserError, match="Leave --cp out"):
        check_context_parallel(describe(TINY)[1], Mesh(2, cp=2))


def test_an_older_transformers_is_told_the_release_that_it_needs(monkeypatch):
    older = {name: registry.CONFIG_MAPPING[name] for name in registry.FAMILIES if name.startswith("qwen3")}
    monkeypatch.setattr(registry, "CONFIG_MAPPING", older)
    with pytest.raises(UserError, match=r"`qwen4_moe` need transformers 5\.26 or later.*pip install"):
        describe({"model_type": "qwen4_moe"})


@pytest.mark.parametrize(("seq_len", "longest"), [(65536, 65400), (131072, 60000), (131072, 65400)])
def test_a_long_row_is_planned_with_the_memory_that_shorter_documents_take(seq_len, longest):
    model = build_model(describe(QWEN4)[1], seq_len, 0.0, torch.device("cpu"))
    (stage,) = (x for x in model.stages if isinstance(x, indexed_attention.IndexedAttentionStage))
    routing = dict.fromkeys(("slots", "filled", "top_k", "message", "sent"), 0)
    cost = stage.cost(
        Sizes(sequences=1, seq_len=seq_len, hidden_size=2048, element=2, masked=False, ep_size=1, **routing)
    )
    band = Band.of(seq_len, longest, 16)
    assert cost.backward.transient > 2 * 2 * band.chunk * 16 * band.keys + seq_len * 16 * 256 * 2
    assert cost.attention_output > seq_len * (band.keys // 8 + 16 * 256 * 2)
