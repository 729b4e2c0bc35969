"""Updates of a twentieth of the grid's spacing reach each form of a run's result, and reach them all alike."""

import json

import pytest
import torch

import headrace
from headrace.kernels.basic.rounding import cast, dither_offset
from tests import tiny
from tests.checkpoint.test_convert import convert, folder_of
from tests.checkpoint.test_experts import assert_same
from tests.checkpoint.test_fp8 import WHOLE, dequantize
from tests.oracle import load_tensors
from tests.ranks import on_ranks

CONFIG = WHOLE | {"hidden_size": 128, "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 4}
SPACING = {torch.bfloat16: 2.0**-11, torch.float16: 2.0**-14}  # from 1/16 to 1/8, where all matrices' magnitudes lie
RECORDS = [{"input_ids": x.input_ids.tolist()} for x in tiny.documents([30, 28, 26, 25])]
LORA = {"lora_rank": 4, "train_tokens": [str(token) for token in RECORDS[0]["input_ids"][:3]]}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    tensors = load_tensors(tiny.save_model(root / "random", CONFIG))
    tensors = {
        name: x.sign() * (0.065 + 0.055 * torch.rand_like(x)) if x.ndim > 1 else x for name, x in tensors.items()
    }
    config = json.loads((root / "random/config.json").read_text())
    folders = {}
    for dtype in SPACING:
        name = str(dtype).removeprefix("torch.")
        own = {key: x.to(dtype) for key, x in tensors.items()}
        folders[dtype] = folder_of(root / name, own, config | {"dtype": name, "torch_dtype": name})
    assert convert(folders[torch.bfloat16], root / "fp8", "--quantize", "fp8") == 0
    return folders | {"fp8": root / "fp8"}


def options_for(source, grid=torch.bfloat16, **more):
    """Adam's first step moves each element by the rate. B @ A of fresh adapters is about a fifth of that."""
    rate = SPACING[grid] / 20 * (5 if "lora_rank" in more else 1)
    defaults = {"device": "cpu", "dtype": "float32", "seq_len": 32, "global_batch_size": 4, "learning_rate": rate}
    return {"model": str(source), **defaults, **more}


def train(options, folder):
    schedule = {"max_steps": 1, "warmup_steps": 0, "save_steps": 1}
    return headrace.fit(headrace.Options(**options, **schedule, data=RECORDS, output_dir=str(folder)))


def matrices(tensors):
    return tiny.flatten({name: x for name, x in tensors.items() if name.endswith("_proj.weight")}).double()


def assert_keeps_the_change(before, exported, true, spacing):
    """Along the true change, the export has moved as far. Rounding to nearest would not have moved at all."""
    change = matrices(true) - matrices(before)
    assert 0.7 < change.square().mean().sqrt() / (spacing / 20) < 1.3
    assert ((matrices(exported) - matrices(before)) @ change / (change @ change)).item() == pytest.approx(1, abs=0.03)


def master_weights(options, checkpoint):
    with headrace.Session(headrace.Options(**options), checkpoint=checkpoint) as session:
        return dict(session.weights(dtype=torch.float32))


@pytest.mark.parametrize(
    ("dtype", "grid"),
    [
        ("bfloat16", torch.bfloat16),
        ("float32", torch.bfloat16),
        ("bfloat16", torch.float16),
        tiny.exhaustive("float32", torch.float16),
    ],
)
@pytest.mark.parametrize("adapters", [{}, LORA], ids=["whole", "lora"])
def test_every_path_keeps_the_change_and_gives_the_same_bits(sources, tmp_path, device, adapters, dtype, grid):
    source = sources[grid]
    options = options_for(source, grid, dtype=dtype, device=device, **adapters)
    result = train(options, tmp_path / "run")
    final = load_tensors(result.model)
    with headrace.Session(headrace.Options(**options), checkpoint=tmp_path / "run/checkpoint-1") as session:
        true = dict(session.weights(dtype=torch.float32))
        session.export(tmp_path / "exported")
        weights = dict(session.weights())
    assert {x.dtype for x in true.values()} == {torch.float32}
    assert_same(load_tensors(tmp_path / "exported"), final)
    if adapters:
        assert convert(source, tmp_path / "merged", "--adapter", result.adapter) == 0
        assert_same(load_tensors(tmp_path / "merged"), final)
    else:
        assert_same(load_tensors(tmp_path / "run/checkpoint-1"), final)
    if adapters and (grid, dtype) == (torch.float16, "bfloat16"):  # The session holds that base rounded.
        assert convert(source, tmp_path / "wide", "--adapter", result.adapter, "--dtype", "float32") == 0
        true = load_tensors(tmp_path / "wide")
    else:
        assert_same(weights, final)
    assert_keeps_the_change(load_tensors(source), final, true, SPACING[grid])
    unchanged = {name: true[name] == x for name, x in load_tensors(source).items()}
    assert all(torch.equal(final[name][same], true[name][same].to(grid)) for name, same in unchanged.items())


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_vl_moe"])
def test_the_run_and_convert_merge_alike_however_the_experts_are_stored(tmp_path, name):
    source = tmp_path / "source"
    assert convert(tiny.save_named(tmp_path / "saved", name), source, "--dtype", "bfloat16") == 0
    result = train(options_for(source, **LORA), tmp_path / "run")
    assert convert(source, tmp_path / "merged", "--adapter", result.adapter) == 0
    assert_same(load_tensors(tmp_path / "merged"), load_tensors(result.model))
    assert tiny.relative_error(tiny.flatten(load_tensors(source)), tiny.flatten(load_tensors(result.model))) > 0


def export_checkpoints(world, cases):
    for options, checkpoint, folder in cases:
        with headrace.Session(headrace.Options(**options), checkpoint=checkpoint) as session:
            session.export(folder)


@pytest.mark.parametrize(
    "runs",
    [
        [(torch.bfloat16, LORA), ("fp8", {})],
        tiny.exhaustive([(torch.bfloat16, {}), (torch.bfloat16, {"dtype": "bfloat16"})]),
    ],
    ids=["merged and dequantized", "plain"],
)
def test_the_bits_do_not_depend_on_the_ranks(sources, tmp_path, runs):
    cases = []
    for number, (source, more) in enumerate(runs):
        options = options_for(sources[source], **more)
        run = tmp_path / str(number)
        train(options, run)
        cases.append((options | {"gtp": 4, "ep": 2, "egtp": 2}, run / "checkpoint-1", run / "again"))
    on_ranks(4, export_checkpoints, cases)
    for _, checkpoint, again in cases:
        assert_same(load_tensors(again), load_tensors(checkpoint.parent / "final"))


@pytest.mark.parametrize("more", [{}, {"offload": True}, {"matmul": "fp8"}], ids=["resident", "offloaded", "fp8"])
def test_a_step_s_export_keeps_the_change_in_the_master_weights(sources, tmp_path, device, more):
    options = options_for(sources[torch.bfloat16], dtype="bfloat16", device=device, **more)
    final = load_tensors(train(options, tmp_path).model)
    true = load_tensors(tmp_path / "checkpoint-1/trainer/weights")
    assert_keeps_the_change(load_tensors(sources[torch.bfloat16]), final, true, SPACING[torch.bfloat16])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_the_working_copy_follows_its_master(sources, tmp_path, stored):
    """The next forward pass must see an update, also where the source is a bf16 model that was saved in fp32."""
    assert convert(sources[torch.bfloat16], tmp_path / "source", "--dtype", str(stored).removeprefix("torch.")) == 0
    run = tiny.Run(tmp_path / "source", dtype="bfloat16", adam_epsilon=1e-12)
    before = run.weights()
    run.step(tiny.documents([30, 28, 26, 25]), SPACING[torch.bfloat16] / 20)
    working = run._by_name(lambda shard: shard.real("value"), run.config.model.weights)
    assert_keeps_the_change(before, working, run.weights(), SPACING[torch.bfloat16])


@pytest.mark.parametrize("grid", SPACING)
def test_convert_and_save_model_keep_the_change_in_fp32_master_weights(sources, tmp_path, device, grid):
    before = load_tensors(sources[grid])
    true = {name: x + torch.randn(x.shape) * SPACING[grid] / 20 for name, x in before.items()}
    masters = folder_of(tmp_path / "masters", true, CONFIG)
    name = str(grid).removeprefix("torch.")
    assert convert(masters, tmp_path / "converted", "--dtype", name) == 0
    headrace.save_model({key: x.to(device) for key, x in true.items()}, CONFIG, tmp_path / "saved", dtype=name)
    for folder in ("converted", "saved"):
        assert_keeps_the_change(before, load_tensors(tmp_path / folder), true, SPACING[grid])


def test_a_chain_of_runs_moves_other_elements_each_time(sources, tmp_path):
    first = train(options_for(sources[torch.bfloat16]), tmp_path / "first").model
    second = train(options_for(first), tmp_path / "second").model
    start, middle, end = (matrices(load_tensors(folder)) for folder in (sources[torch.bfloat16], first, second))
    assert (end != middle)[middle != start].double().mean().item() == pytest.approx(1 / 20, abs=0.02)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("adapters", [{}, LORA], ids=["whole", "lora"])
def test_a_tuned_fp8_source_keeps_its_change_in_bf16(sources, tmp_path, adapters, dtype):
    options = options_for(sources["fp8"], dtype=dtype, **adapters)
    result = train(options, tmp_path / "run")
    with headrace.Session(headrace.Options(**options)) as session:
        start = dict(session.weights(dtype=torch.float32))
        before = dict(session.weights())
    true = master_weights(options, tmp_path / "run/checkpoint-1")
    true = {name: before[name] + (x - start[name]) for name, x in true.items()}
    assert_keeps_the_change(before, load_tensors(result.model), true, SPACING[torch.bfloat16])
    if adapters:
        assert convert(sources["fp8"], tmp_path / "merged", "--adapter", result.adapter) == 0
        assert_same(load_tensors(tmp_path / "merged"), load_tensors(result.model))


@pytest.mark.parametrize("adapters", [{}, LORA], ids=["whole", "lora"])
def test_an_fp8_source_keeps_its_change_when_it_is_quantized_again(sources, tmp_path, adapters):
    options = options_for(sources["fp8"], **adapters)
    options["learning_rate"] *= 16  # E4M3 has four bits fewer.
    result = train(options, tmp_path / "run")
    before = dequantize(load_tensors(sources["fp8"]))
    true = master_weights(options, tmp_path / "run/checkpoint-1")
    ways = [[result.model], *([[sources["fp8"], "--adapter", result.adapter]] if adapters else [])]
    for number, (source, *flags) in enumerate(ways):
        again = tmp_path / str(number)
        assert convert(source, again, *flags, "--quantize", "fp8") == 0
        assert_keeps_the_change(before, dequantize(load_tensors(again)), true, 16 * SPACING[torch.bfloat16])


def test_an_unchanged_fp8_source_gets_its_codes_back(sources, tmp_path):
    assert convert(sources["fp8"], tmp_path / "plain") == 0
    assert convert(tmp_path / "plain", tmp_path / "again", "--quantize", "fp8") == 0
    before, after = load_tensors(sources["fp8"]), load_tensors(tmp_path / "again")
    codes = [name for name, x in before.items() if x.dtype == torch.float8_e4m3fn]
    assert codes and all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in codes)


@pytest.mark.parametrize("dtype", SPACING)
def test_every_value_on_the_grid_stays_bit_for_bit(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[~values.isnan()]
    assert torch.equal(
        cast(values.float(), dtype, dither_offset(None, "x")).view(torch.int16), values.view(torch.int16)
    )
