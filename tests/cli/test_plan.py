"""`headrace plan`, on a model that is small enough to count by hand."""

import json
import os
import re
from pathlib import Path

import pytest

from headrace.cli import main
from headrace.cli.commands.plan.forecast import make_forecast
from headrace.config import Options
from headrace.planner.hardware import load_hardware
from tests.tiny import MODELS, UNLIKE_FAMILIES_THEN_THE_REST, documents, exhaustive, write_jsonl

CONFIG = {
    "model_type": "mixtral",
    "vocab_size": 33,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 8,
}
TABLE, ATTENTION, EXPERTS, WHOLE = 33 * 16, 32 * 16 + 16 * 16, 4 * 3 * 8 * 16, 3 * 16 + 4 * 16
PADDED_TABLE = 34 * 16
ONE_ROW_EACH = ("--gtp", 2, "--ep", 2, "--nproc", 2, "--global-batch-size", 2)


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path / "config.json"


@pytest.fixture
def plan(config, capsys):
    def run(*flags, status=0):
        assert main(["plan", "--model", str(config), "--seq-len", "10", *map(str, flags)]) == status
        out, error = capsys.readouterr()
        return error if status else json.loads(out) if "--json" in flags else out

    return run


def forecast(config, **options):
    return make_forecast(Options(model=str(config), seq_len=10, micro_batch_size=1, **options), load_hardware("h100"))


def total(result, kind):
    return sum(getattr(result.strategy.costs.work(op), kind) for op in result.strategy.plan.ops)


@pytest.mark.parametrize(("state", "sizes"), [("fp32", (2, 4, 12)), ("bf16", (2, 2, 4))])
def test_one_rank_holds_every_weight_and_sends_nothing(plan, state, sizes):
    summary = plan("--json", "--optimizer-state", state, "--global-batch-size", 2, "--micro-batch-size", 1)
    memory, parameters = summary["memory_bytes"], 2 * TABLE + ATTENTION + EXPERTS + WHOLE
    assert [memory[kind] for kind in ("weights", "gradients", "optimizer")] == [parameters * size for size in sizes]
    assert memory["peak"] == parameters * sum(sizes) + memory["activations"]
    assert not any(size for kinds in summary["link_bytes"].values() for size in kinds.values())
    assert summary["simulated"]["exposed_transfer_s"] == 0
    assert summary["simulated"]["tokens_per_s"] == pytest.approx(20 / summary["simulated"]["step_s"])


def test_two_ranks_hold_and_send_padded_halves(plan):
    summary = plan("--json", *ONE_ROW_EACH)
    assert summary["placement"] == {"ranks": 2, "gtp": 2, "ep": 2, "egtp": 1, "cp": 1}
    dense = (2 * PADDED_TABLE + ATTENTION) // 2
    assert summary["memory_bytes"]["weights"] == 2 * (dense + EXPERTS // 2 + WHOLE)
    assert summary["link_bytes"]["nvlink"] == {
        "all_gather": 2 * dense,  # Backward finds all of it still in its buffers.
        "reduce_scatter": 4 * dense,
        "all_reduce": 4 * WHOLE + 8 * (4 + 4 + 2 * 2 + 4),  # scalars, figures, demand and assignments
        "token_exchange": 10 * (4 * 16 * 2 + 3 * 2 * 4),  # tokens four times; experts, gates and their gradients
    }
    buffers = 2 * (2 * PADDED_TABLE + ATTENTION) + 4 * (PADDED_TABLE + ATTENTION)
    assert summary["chains"]["dense"] == {"weights": 4, "gathers": 4, "buffer_bytes": buffers}
    assert summary["chains"]["fc1"] == {"weights": 0, "gathers": 0, "buffer_bytes": 0}
    assert summary["memory_bytes"]["buffers"] == buffers


def test_the_hardware_decides_the_placement_and_the_links(plan):
    hopper, rack = (
        plan("--json", "--nproc", 16, "--global-batch-size", 16, "--hardware", x) for x in ("h100", "gb300")
    )
    assert hopper["link_bytes"]["network"]["all_gather"] > 0 == sum(rack["link_bytes"]["network"].values())
    assert plan("--json", "--nproc", 6, "--global-batch-size", 6, "--hardware", "gb300")["placement"]["ep"] == 1


def test_flops_are_those_of_the_active_weights_and_of_causal_attention(config):
    result = forecast(config, global_batch_size=3)
    assert total(result, "dense") == 6 * 30 * (ATTENTION + 4 * 16 + TABLE)
    assert total(result, "grouped") == 6 * 30 * EXPERTS // 2
    assert total(result, "attention") == 3 * 12 * 16 * 55  # A sequence has 55 pairs.
    # Nothing reads FC2's result under recompute, so only FC1 runs again.
    assert total(forecast(config, global_batch_size=3, recompute=True), "grouped") == (6 * 30 + 2 * 20) * EXPERTS // 2


def test_a_sliding_window_shortens_attention(config):
    config.write_text(json.dumps(CONFIG | {"sliding_window": 3}))
    assert total(forecast(config, global_batch_size=1), "attention") == pytest.approx(12 * 16 * (1 + 2 + 8 * 3))


def test_expert_activations_have_the_size_of_the_budget(config):
    def saved_by_fc2(result):
        return result.strategy.costs.stages[
            [stage.name for stage in result.strategy.plan.model_graph.stages].index("fc2 0")
        ].saved

    assert saved_by_fc2(forecast(config)) == 20 * 16 * 2
    assert saved_by_fc2(forecast(config, nproc=2, ep=2)) == 40 * 16 * 2


@pytest.mark.parametrize("name", [x if x in UNLIKE_FAMILIES_THEN_THE_REST else exhaustive(x) for x in MODELS])
def test_every_kind_of_stage_has_a_cost(config, name):
    config.write_text(json.dumps(MODELS[name]))
    result = forecast(config, nproc=4, global_batch_size=4, gtp=2, ep=2, egtp=2, recompute=True)
    assert 0 < result.simulation.exposed < result.simulation.step


def test_a_folder_needs_only_its_config(plan, config):
    assert plan("--json", "--model", config.parent) == plan("--json")
    assert list(config.parent.iterdir()) == [config]


def test_the_text_says_that_it_is_simulated_and_whether_it_fits(plan):
    text = plan(*ONE_ROW_EACH)
    assert all(words in text for words in ("--gtp 2 --ep 2 --egtp 1", "Simulated speed", "It fits", "token exchange"))
    huge = ("--seq-len", 2**20, "--micro-batch-size", 1024, "--global-batch-size", 1024)
    assert re.search("does NOT fit.*Each of these fits: leaving out --micro-batch-size", plan(*huge))
    assert plan("--json", *huge)["fits"] is False


def test_it_says_what_it_does_while_it_works_but_not_in_the_answer(config, capsys):
    assert main(["plan", "--model", str(config), "--json", *map(str, ONE_ROW_EACH)]) == 0
    out, error = capsys.readouterr()
    assert json.loads(out)["fits"] and "Searching for the fastest way to run on 2 GPUs" in error


def test_mfu_counts_the_models_own_flops_and_no_recompute(plan):
    times = plan("--json", *ONE_ROW_EACH, "--recompute", "--hardware", "a100")["simulated"]
    per_token = 6 * (ATTENTION + 4 * 16 + TABLE + EXPERTS // 2) + 12 * 16 * 5
    assert times["mfu"] == pytest.approx(20 * per_token / times["step_s"] / (2 * 312e12), rel=0.02)


@pytest.mark.parametrize(
    ("length", "steps"),
    [((), None), (("--max-steps", 7), 7), (("--token-budget", 201), 11), (("--data", "absent.jsonl"), None)],
)
def test_the_runs_time_is_that_of_its_steps(plan, length, steps):
    times = plan("--json", *ONE_ROW_EACH, *length)["simulated"]
    assert (times["steps"], times["run_s"]) == (steps, steps and steps * times["step_s"])


@pytest.mark.parametrize(("length", "steps"), [(("--epochs", 3), 18), (("--token-budget", 140), 10)])
def test_the_data_gives_the_steps_that_training_takes(plan, tmp_path, length, steps):
    data = write_jsonl(tmp_path / "data.jsonl", documents([7] * 12, vocab=33))
    assert f"whole run, {steps} steps" in plan(*ONE_ROW_EACH, "--data", data, *length)


def test_a_nodes_host_memory_is_that_of_its_ranks_and_can_be_stated(plan):
    offloading = ("--nproc", 16, "--gtp", 16, "--ep", 4, "--global-batch-size", 16, "--offload", "--hardware", "h100")
    assumed, stated = (plan("--json", *offloading, *more) for more in ((), ("--host-memory", "2TiB")))
    held = sum(size for kind, size in assumed["host_memory_bytes"].items() if kind != "available")
    assert assumed["node"] == {"ranks": 8, "host_bytes": 8 * held, "host_available": 960 << 30, "assumed": True}
    assert stated["node"] == assumed["node"] | {"host_available": (2048 - 8 * 4) << 30, "assumed": False}
    assert held and "State yours with --host-memory" in plan(*offloading)


def test_the_weights_that_stay_dequantised_are_counted(plan, config):
    config.write_text(json.dumps(CONFIG | {"hidden_size": 64, "intermediate_size": 64}))
    lora = ("--json", "--lora-rank", 2, "--hardware", "h100", "--seq-len", 2048)
    assert plan(*lora)["choice"]["dequantized_bytes"] == 0
    experts = CONFIG["num_hidden_layers"] * 4 * 3 * 64 * 64
    assert plan(*lora, "--weight-format", "nvfp4")["choice"]["dequantized_bytes"] == 2 * experts


def test_the_timeline_ends_with_the_step(plan, tmp_path):
    step = plan("--json", *ONE_ROW_EACH, "--timeline", tmp_path / "trace.json")["simulated"]["step_s"]
    last = json.loads((tmp_path / "trace.json").read_text())["traceEvents"][-1]
    assert (last["name"], last["ts"] + last["dur"]) == ("optimizer update", pytest.approx(step * 1e6, abs=0.01))


def test_the_manual_lists_every_key_of_the_json(plan):
    def keys(value):
        return {*value, *(key for inner in value.values() for key in keys(inner))} if isinstance(value, dict) else set()

    manual = (Path(__file__).parents[2] / "docs" / "planning.md").read_text().partition("## JSON")[2]
    summary = plan("--json", "--recompute")
    assert keys(summary) | set(summary["speedups"][0]) <= set(re.findall(r"`(\w+)`", manual.partition("\n## ")[0]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", ""), "Missing --model"),
        (("--nproc", 3, "--global-batch-size", 8), "does not divide --global-batch-size 8"),
        (("--nproc", 4, "--gtp", 3), "Choose from 1, 2, 4"),
        (("--hardware", "v100"), "no known GPU"),
    ],
)
def test_a_mistake_is_one_message(plan, flags, message):
    assert message in plan(*flags, status=2)


def test_an_unwritable_timeline_is_one_message(plan, tmp_path):
    assert "Cannot write the timeline" in plan("--timeline", tmp_path / "absent" / "trace.json", status=2)


def test_a_closed_pipe_ends_it_quietly(plan, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert plan("--hardware", "h100") == ""


def test_muon_gathers_its_dense_matrices_once_more_and_holds_one_moment(plan):
    flags = ("--hardware", "h100", "--json", *ONE_ROW_EACH)
    adamw, muon = (plan(*flags, "--optimizer", name) for name in ("adamw", "muon"))
    gathered = [figures["link_bytes"]["nvlink"]["all_gather"] for figures in (adamw, muon)]
    assert gathered[1] - gathered[0] == ATTENTION // 2 * 2
    assert adamw["memory_bytes"]["optimizer"] - muon["memory_bytes"]["optimizer"] == (ATTENTION + EXPERTS) // 2 * 4
