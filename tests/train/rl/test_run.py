"""An RL run as a whole: it learns, resumes bit for bit, is the same on any ranks, and refuses what it cannot do."""

import itertools
import json
import shutil
import signal

import pytest

import headrace
from headrace.base.sharing import Sharing
from headrace.data.prompt_rows import with_rl_shape
from headrace.engine.examples import Packed
from headrace.engine.passes import Passes
from headrace.errors import UserError
from headrace.model.families.registry import describe
from headrace.train.logs.metrics import describe_divergence
from tests.oracle import load_tensors
from tests.plain_losses import assert_same_bits
from tests.ranks import on_ranks, python
from tests.tiny import FAMILIES, assert_close, command, exhaustive, save_model
from tests.train.rl.tasks import PROMPTS, low_ids, records_of, rl_options, untimed

# It notes each call's samples, and dies in the step that the file `fuse` names.
NOTING = """
import os, pathlib, signal, time

def low_ids(completion_ids, trainer_state, **_):
    here = pathlib.Path(__file__).parent
    if (here / "fuse").exists() and trainer_state.global_step == 3:
        while not (here / "run/checkpoint-2").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    with (here / "samples").open("a") as file:
        print(trainer_state.global_step, completion_ids, file=file)
    return [sum(token < 50 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3_moe"] | {"max_position_embeddings": 128})


def test_the_held_out_reward_rises_and_the_best_step_is_exported(model, tmp_path):
    changes = {"eval_data": PROMPTS[:3], "eval_steps": 2, "keep_best": True, "max_steps": 6, "num_generations": 8}
    result = headrace.fit(rl_options(model, tmp_path, **changes, learning_rate=0.01))
    records = records_of(tmp_path)
    best = max(records[1::2], key=lambda record: record["eval_reward"])
    assert best["eval_reward"] > records[0]["initial_eval_reward"] + 0.15
    assert json.loads((result.model / "headrace.json").read_text())["best_step"] == best["step"]
    assert_same_bits(load_tensors(result.model), load_tensors(tmp_path / f"checkpoint-{best['step']}"))
    assert all(record["reward"] == record["reward/low_ids"] and record["sampler_kl"] < 1e-9 for record in records)
    assert all(record["computed_tokens"] < record["input_tokens"] for record in records)
    assert "reward:\n- tests.train.rl.tasks:low_ids" in (tmp_path / "run.yaml").read_text()


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bfloat16", "lora_rank": 3, "kl_coef": 0.1, "updates_per_rollout": 2},
        exhaustive({"dtype": "bfloat16", "optimizer_state": "8bit", "kl_coef": 0.1, "weight_format": "mxfp8"}),
        exhaustive({"dtype": "float32", "rl_loss": "gspo", "top_p": 0.9, "eval_split": 0.3, "eval_steps": 1}),
    ],
    ids=str,
)
def test_a_run_that_is_killed_draws_the_same_samples_again_and_ends_in_the_same_bits(model, tmp_path, changes):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in PROMPTS))
    files = {}
    for name in ("whole", "killed"):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "noting.py").write_text(NOTING)
        own = {"reward": f"{folder}/noting.py:low_ids", "data": tmp_path / "prompts.jsonl", "resume": True}
        options = rl_options(model, folder / "run", **own, **changes, max_steps=4, save_steps=2)
        files[name] = folder / "options.yaml"
        files[name].write_text(options.to_yaml(only_given=True))

    def run(name):
        process = python("-m", "headrace", "train", files[name])
        return process.wait()

    assert run("whole") == 0
    (tmp_path / "killed/fuse").touch()
    assert run("killed") == -signal.SIGKILL
    (tmp_path / "killed/fuse").unlink()
    assert run("killed") == 0
    whole, killed = ((tmp_path / name / "samples").read_text().splitlines() for name in files)
    assert len(killed) > len(whole)
    assert set(killed) == set(whole)
    assert untimed(tmp_path / "killed/run") == untimed(tmp_path / "whole/run")
    assert_same_bits(*(load_tensors(tmp_path / name / "run/final") for name in files))


def fails_on_one_prompt(number, completion_ids, trainer_state, **_):
    if 4 in number and trainer_state.global_step:
        raise KeyError("four")
    return low_ids(completion_ids)


def train_on_ranks(world, model, folder, changes):
    headrace.fit(rl_options(model, folder / "ranks", **changes))
    with pytest.raises(UserError, match=r"`fails_on_one_prompt` raised KeyError.*line 5\. .*Step 1 is saved"):
        headrace.fit(rl_options(model, folder / "fails", reward=fails_on_one_prompt, prompts_per_step=6))


@pytest.mark.parametrize(
    "changes",
    [{"ep": 2, "kl_coef": 0.1}, exhaustive({"ep": 1, "lora_rank": 2, "rl_loss": "gspo"}), exhaustive({"cp": 2})],
    ids=str,
)
def test_two_ranks_equal_one_and_stop_together(model, tmp_path, changes):
    """The second step has one prompt, so a rank has none."""
    changes = changes | {"prompts_per_step": 5, "eval_data": PROMPTS[:3]}
    on_ranks(2, train_on_ranks, model, tmp_path, changes)
    headrace.fit(rl_options(model, tmp_path / "one", **changes | {"ep": None, "cp": None}))
    for ours, theirs in zip(untimed(tmp_path / "ranks"), untimed(tmp_path / "one"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    assert_close(load_tensors(tmp_path / "ranks/final"), load_tensors(tmp_path / "one/final"))
    assert (tmp_path / "fails/checkpoint-1").exists()


def test_the_sampler_s_routing_is_replayed_and_the_reference_chooses_its_own(model, tmp_path, monkeypatch):
    calls = []

    def noting(real):
        return lambda passes, packed: calls.append((real.__name__, "routing" in packed.columns)) or real(passes, packed)

    monkeypatch.setattr(Passes, "score", noting(Passes.score))
    monkeypatch.setattr(Passes, "add", noting(Passes.add))
    headrace.fit(rl_options(model, tmp_path / "plain", max_steps=1, no_export=True))
    assert calls == [("add", True)]
    headrace.fit(rl_options(model, tmp_path / "kl", max_steps=2, kl_coef=0.1, lora_rank=2, no_export=True))
    assert calls[1:4] == [("score", False), ("score", True), ("add", True)]
    first, second = records_of(tmp_path / "kl")
    assert first["kl"] < 1e-9 < 1e-5 < second["kl"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *[(family, {}) for family in FAMILIES],
        ("qwen3_moe", {"offload": True}),
        ("qwen3_moe", {"share_prefixes": False, "lora_rank": 2, "lora_targets": ["head", "experts"]}),
        ("qwen3_moe", {"lora_rank": 2, "train_tokens": ["3", "9"], "offload": True}),
        ("qwen3_moe", {"optimizer": "muon", "recompute": True, "global_batch_size": 4, "seq_len": 16}),
        ("qwen3_moe", {"freeze": ["experts"], "weight_format": "mxfp8"}),
        ("deepseek_v3", {"router_bias_rate": 0.1}),
    ],
    ids=str,
)
def test_the_sampler_follows_the_updates_and_the_reference_does_not(folders, tmp_path, family, changes):
    headrace.fit(rl_options(folders(family), tmp_path, **changes, kl_coef=0.1, max_steps=2, no_export=True))
    first, second = records_of(tmp_path)
    assert max(first["sampler_kl"], second["sampler_kl"], first["kl"]) < 1e-8 < 1e-6 < second["kl"]


@pytest.mark.parametrize(("interrupted_call", "saved"), [(1, []), (3, ["checkpoint-1"]), (4, ["checkpoint-2"])])
def test_rewards_that_a_stop_signal_may_have_spoilt_are_never_used(model, tmp_path, interrupted_call, saved):
    """The calls are the first evaluation, two steps, an evaluation, and so on."""
    calls = itertools.count(1)
    fuse = []

    def reward(completion_ids, **_):
        if fuse and next(calls) == interrupted_call:
            signal.raise_signal(signal.SIGTERM)
            return [0.0] * len(completion_ids)
        return low_ids(completion_ids)

    changes = {"reward": reward, "eval_data": PROMPTS[:3], "eval_steps": 2, "resume": True}
    headrace.fit(rl_options(model, tmp_path / "whole", **changes))
    fuse.append(True)
    with pytest.raises(SystemExit, match="143"):
        headrace.fit(rl_options(model, tmp_path / "run", **changes))
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == saved
    headrace.fit(rl_options(model, tmp_path / "run", **changes))
    assert untimed(tmp_path / "run") == untimed(tmp_path / "whole")


def test_a_step_without_a_signal_changes_nothing_and_a_long_stretch_is_warned_of(model, tmp_path, capsys):
    def only_at_first(completion_ids, trainer_state):
        return [0.1] * len(completion_ids) if trainer_state.global_step else low_ids(completion_ids)

    changes = {"reward": only_at_first, "max_new_tokens": 1, "weight_decay": 0.1, "save_steps": 1, "max_steps": 11}
    headrace.fit(rl_options(model, tmp_path, **changes))
    for part in ("", "trainer/mean"):
        assert_same_bits(*(load_tensors(tmp_path / f"checkpoint-{step}" / part) for step in (1, 11)))
    first, *rest = records_of(tmp_path)
    assert not first["skipped"]
    assert {(x["skipped"], x["signal_share"], x["computed_tokens"], x["tokens"]) for x in rest} == {(True, 0, 0, 12)}
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert len(warnings) == 1
    assert "No group has had a signal since step 1:" in warnings[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "needs a reward function"),
        ({"reward_weights": [1, 2]}, "--reward-weights has 2 for 1"),
        ({"objective": "sft"}, "--reward is for --objective grpo"),
        ({"num_generations": 1}, "Give at least 2"),
        ({"temperature": 0}, "--temperature cannot be 0"),
        ({"aux_loss_coef": 0.1}, "cannot have --aux-loss-coef"),
        ({"data_weights": [2]}, "cannot have --data-weights"),
        ({"seq_len": 8}, r"line 3: the prompt has 4 tokens, and with 5 new ones it would pass --seq-len 8"),
        ({"max_new_tokens": 10**6}, "line 1: .* would pass the model's context"),
        ({"eval_data": [{"prompt_ids": [1] * 9}], "seq_len": 9}, "eval_data-1.jsonl, line 1: the prompt has 9"),
        ({"eval_split": 0.01}, "leaves none to evaluate"),
        ({"reward": lambda completions, answer: []}, "needs `answer`, which is no column .*, number"),
        ({"reward": "nowhere.py:f"}, "nowhere.py, which is no file"),
        ({"reward": "correct"}, "Give FILE.py:NAME or MODULE:NAME"),
        ({"reward": "no_such_module:f"}, "Cannot import no_such_module .* ModuleNotFoundError"),
        ({"reward": "json:nothing"}, "json has no function or class `nothing`"),
    ],
)
def test_mistakes_are_refused_before_weights_are_loaded(model, tmp_path, monkeypatch, changes, message):
    monkeypatch.delattr("headrace.train.run.load_state")
    with pytest.raises(UserError, match=message):
        headrace.fit(rl_options(model, tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_a_resume_refuses_other_columns_and_init_from_goes_on_in_the_order(model, tmp_path):
    seen = []

    def noting(number, completion_ids):
        seen.append(number[::4])
        return low_ids(completion_ids)

    changes = {"reward": noting, "max_new_tokens": 2, "no_export": True}
    headrace.fit(rl_options(model, tmp_path / "first", **changes, save_steps=1))
    headrace.fit(
        rl_options(model, tmp_path / "next", **changes, max_steps=2, init_from=f"{tmp_path}/first/checkpoint-1")
    )
    assert sorted(seen[0] + seen[1]) == list(range(6))
    assert seen[3:] == seen[1:3]
    other = [record | {"number": 0} for record in PROMPTS]
    with pytest.raises(UserError, match="the data differs"):
        headrace.fit(rl_options(model, tmp_path / "first", **changes, resume=True, data=other))


@pytest.mark.parametrize("sharing", [None, Sharing(multiple=1), Sharing(multiple=64)], ids=str)
@pytest.mark.parametrize(("prompt", "new_tokens", "rows"), [(256, 256, 1), (65, 63, 1), (1, 30, 1), (256, 1024, 2)])
def test_the_default_sequences_hold_a_group_of_the_longest_answers(sharing, prompt, new_tokens, rows):
    seq_len = with_rl_shape(headrace.Options(max_new_tokens=new_tokens), prompt, sharing).seq_len
    group = [{"input_ids": [9] * prompt + [x] * new_tokens} for x in range(8)]
    group = [x | {"labels": [-100] * prompt + x["input_ids"][prompt:]} for x in group]
    packed = Packed(group, describe(FAMILIES["llama"])[1], seq_len, sharing)
    assert len(packed.rows) == rows
    if new_tokens >= 256:  # Short answers may be mostly the room that aligns them.
        assert packed.rows.take([0]).computed_tokens > seq_len - 128


def test_a_resume_takes_held_out_prompts_that_are_the_longest_and_warns_of_other_rewards(model, tmp_path, capsys):
    changes = {"eval_data": [{"prompt_ids": [1] * 70}], "max_new_tokens": 1, "save_steps": 1, "no_export": True}
    headrace.fit(rl_options(model, tmp_path, **changes, reward=[low_ids, low_ids], max_steps=1))
    headrace.fit(rl_options(model, tmp_path, **changes, resume=True, max_steps=2))
    assert "The rewards were low_ids, low_ids_2, and from step 2 on they are low_ids." in capsys.readouterr().err


def test_a_resume_warns_of_rewards_that_have_swapped_their_weights(model, tmp_path, capsys):
    def other(number):
        return number

    changes = {"max_new_tokens": 1, "save_steps": 1, "no_export": True}
    headrace.fit(rl_options(model, tmp_path, **changes, reward=[low_ids, other], reward_weights=[1, 2], max_steps=1))
    headrace.fit(rl_options(model, tmp_path, **changes, reward=[other, low_ids], resume=True, max_steps=2))
    assert "The rewards were low_ids, other, and from step 2 on they are other, low_ids." in capsys.readouterr().err


def test_a_rising_loss_is_no_divergence(model, tmp_path, capsys):
    def length(completion_ids, trainer_state):
        return [len(ids) * (-1000) ** trainer_state.global_step for ids in completion_ids]

    headrace.fit(rl_options(model, tmp_path, reward=length, rl_loss="dr_grpo", max_new_tokens=40, max_steps=2))
    assert describe_divergence([1, 2], [record["loss"] for record in records_of(tmp_path)])
    assert "diverged" not in capsys.readouterr().err


def test_no_checkpoint_adapter_or_run_folder_makes_code_run(model, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in PROMPTS))
    code, run = tmp_path / "noting.py", tmp_path / "run"
    code.write_text(NOTING)
    inputs = {"model": model, "data": tmp_path / "prompts.jsonl"}
    headrace.fit(rl_options(model, run, data=inputs["data"], reward=f"{code}:low_ids", lora_rank=2, save_steps=3))
    assert [path.name for path in run.rglob("*.*") if path.is_file() and b"noting" in path.read_bytes()] == ["run.yaml"]

    code.write_text(f"open({str(tmp_path / 'sprung')!r}, 'w').close()")
    shutil.copy(run / "run.yaml", run / "adapter")
    starts = [
        {"output_dir": run, "resume": True, "max_steps": 4},
        {"output_dir": tmp_path / "next", "init_from": run / "checkpoint-3"},
        {"output_dir": tmp_path / "next", "adapter": run / "adapter", "objective": "grpo"},
    ]
    for start in starts:
        capsys.readouterr()
        assert command("train", **inputs, **start) == 2
        assert "needs a reward function" in capsys.readouterr().err
    for words in (["report", run], ["plan", run / "run.yaml"], ["data", run / "run.yaml"], ["eval", run / "run.yaml"]):
        headrace.cli.main(list(map(str, words)))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 8, "kl_coef": 0.1, "updates_per_rollout": 2}], ids=str)
def test_on_a_gpu_the_graphs_follow_the_weights_and_a_resume_has_the_same_bits(model, tmp_path, changes):
    options = rl_options(
        model, tmp_path, **changes, device="cuda", dtype="bfloat16", max_steps=4, save_steps=2, resume=True
    )
    expected = {name: x.clone() for name, x in load_tensors(headrace.fit(options).model).items()}
    rewards = [record["reward"] for record in records_of(tmp_path)]
    assert all(record["sampler_kl"] < 1e-3 for record in records_of(tmp_path))
    for name in ("checkpoint-4", "final", "adapter"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
    assert_same_bits(load_tensors(headrace.fit(options).model), expected)
    assert [record["reward"] for record in records_of(tmp_path)] == rewards
