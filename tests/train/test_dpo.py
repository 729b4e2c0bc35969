"""`--objective dpo` against a plain reference and TRL's trainer."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

import headrace
from headrace.model.parts import head
from tests.data.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.oracle import Oracle, load_tensors
from tests.plain_losses import LORA, assert_gradients, assert_same_bits, logprobs, options, oracle_at
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, command, exhaustive, read_metrics, save_model

BETA = 0.3


def pairs(count=7, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            f"{side}_ids": random.integers(0, 101, random.integers(1, 8)).tolist()
            for side in ("prompt", "chosen", "rejected")
        }
        for _ in range(count)
    ]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def side(pair, name):
    prompt, answer = pair["prompt_ids"], pair[f"{name}_ids"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def plain_figures(policy, reference, records):
    def rewards(name):
        sides = [side(pair, name) for pair in records]
        return torch.stack([BETA * (logprobs(policy, x) - logprobs(reference, x).detach()).sum() for x in sides])

    chosen, rejected = rewards("chosen"), rewards("rejected")
    return {
        "loss": -torch.nn.functional.logsigmoid(chosen - rejected).mean(),
        "reward_chosen": chosen.mean(),
        "reward_rejected": rejected.mean(),
        "reward_margin": (chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).float().mean(),
    }


def train(world, model, folder, changes):
    """Each step takes all the data."""
    settings = {"objective": "dpo", "dpo_beta": BETA, "global_batch_size": 8, "max_steps": 2, "save_steps": 1}
    settings |= {"learning_rate": 2e-3, "data": str(folder / "pairs.jsonl"), "output_dir": str(folder / "run")}
    if world:
        world.all_gather_object(None)
    return headrace.fit(options(model, **settings | changes))


def check_second_step(model, folder):
    first, second = read_metrics(folder / "run")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    policy = oracle_at(folder / "run/checkpoint-1", model)
    expected = plain_figures(policy, Oracle(model), pairs())
    assert expected["reward_margin"] > 0.01
    assert {name: second[name] for name in expected} == pytest.approx(
        {n: x.item() for n, x in expected.items()}, abs=1e-5
    )
    assert_gradients(folder / "run/checkpoint-2", policy, expected["loss"])


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_loss_rewards_and_gradients(folders, tmp_path, monkeypatch, family, lora, offload, device):
    monkeypatch.setattr(head, "_MAX_CHUNK_TOKENS", 24)  # Pairs then lie across the head's chunks.
    write(tmp_path / "pairs.jsonl", pairs())
    train(None, folders(family), tmp_path, lora | {"offload": offload, "micro_batch_size": 2, "device": device})
    check_second_step(folders(family), tmp_path)


def train_on_ranks(world, model, folder, changes):
    train(world, model, folder, changes)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"ep": 2, **LORA}),
        ("qwen3_5_moe_text", {"gtp": 2, "offload": True}),
        exhaustive("qwen3_moe", {"gtp": 1, "ep": 2}),
        exhaustive("qwen3_5_moe_text", {"ep": 2, **LORA}),
    ],
    ids=str,
)
def test_on_a_mesh(folders, tmp_path, family, changes):
    write(tmp_path / "pairs.jsonl", pairs())
    on_ranks(2, train_on_ranks, folders(family), tmp_path, changes)
    check_second_step(folders(family), tmp_path)


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_trl_s_trainer_has_the_same_loss_and_gradients_from_the_same_text(tmp_path, family, lora):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, tokenizer = save_model(tmp_path / "model", FAMILIES[family] | {"vocab_size": VOCAB_SIZE}), tiny_tokenizer()
    tokenizer.save_pretrained(model)
    records = [
        {"prompt": f"{n} + {n}:", "chosen": f" {2 * n}", "rejected": " " + "no" * (n % 3 + 1)} for n in range(3, 8)
    ]
    write(tmp_path / "pairs.jsonl", records)
    train(None, model, tmp_path, lora)

    policy = oracle_at(tmp_path / "run/checkpoint-1", model)
    settings = trl.DPOConfig(
        str(tmp_path / "trl"), beta=BETA, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
    )
    settings.router_aux_loss_coef = 0.0
    trainer = trl.DPOTrainer(
        policy.model,
        Oracle(model).model,
        settings,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer,
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    assert loss.item() < math.log(2) - 0.005
    assert read_metrics(tmp_path / "run")[1]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_gradients(tmp_path / "run/checkpoint-2", policy, loss)


def test_held_out_pairs_are_scored_reported_and_evaluated(folders, tmp_path, capsys):
    model, held = folders("qwen3_moe"), pairs(5, seed=1)
    write(tmp_path / "pairs.jsonl", pairs())
    result = train(
        None, model, tmp_path, {"eval_data": write(tmp_path / "held.jsonl", held), "keep_best": True, "max_steps": 1}
    )
    assert result.metrics["initial_eval_reward_accuracy"] == 0.5
    final = Oracle(result.model)
    expected = {f"eval_{name}": x.item() for name, x in plain_figures(final, Oracle(model), held).items()}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert "eval_accuracy" not in result.metrics

    assert headrace.cli.main(["report", str(tmp_path / "run")]) == 0
    page = (tmp_path / "run/report.html").read_text()
    assert all(f"<h2>{title}</h2>" in page for title in ("Rewards", "Reward margin", "Preference accuracy"))
    assert "<h2>reward_margin</h2>" not in page

    capsys.readouterr()
    assert command("eval", tmp_path / "run/run.yaml") == 0
    *_, scored, figures = capsys.readouterr().out.splitlines()
    chosen = torch.cat([logprobs(final, side(pair, "chosen")) for pair in held])
    assert "the chosen answers in all of" in scored
    assert json.loads(figures)["loss"] == pytest.approx(-chosen[chosen != 0].mean().item(), abs=1e-5)


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "lora"])
def test_it_resumes_bit_for_bit_with_its_cache_and_without(folders, tmp_path, lora, capsys):
    model, cache = folders("qwen3_moe"), tmp_path / "cache"
    write(tmp_path / "pairs.jsonl", pairs(20))
    changes = lora | {"dtype": "bfloat16", "global_batch_size": 2, "max_steps": 4, "save_steps": 2, "resume": True}
    changes |= {"data_cache": str(cache), "eval_split": 0.2}
    expected = train(None, model, tmp_path, changes)
    weights = {name: x.clone() for name, x in load_tensors(expected.model).items()}
    for cached in (True, False):
        for name in ("checkpoint-4", "final", "adapter", *([] if cached else ["../cache"])):
            shutil.rmtree(tmp_path / "run" / name, ignore_errors=True)
        capsys.readouterr()
        result = train(None, model, tmp_path, changes)
        assert ("under the reference" in capsys.readouterr().out) != cached
        assert_same_bits(load_tensors(result.model), weights)
        assert result.metrics["eval_loss"] == expected.metrics["eval_loss"]


def test_a_run_that_holds_its_weights_otherwise_has_a_reference_of_its_own(folders, tmp_path):
    write(tmp_path / "pairs.jsonl", pairs())
    for number, held in enumerate([{}, {"freeze": ("experts",)}, {"matmul": "mxfp8"}, {"matmul": "fp8"}]):
        changes = held | {"weight_format": "mxfp8", "max_steps": 1, "output_dir": str(tmp_path / str(number))}
        assert train(None, folders("qwen3_moe"), tmp_path, changes).metrics["reward_margin"] == 0


def test_the_reference_has_the_adapter_that_the_run_starts_from(folders, tmp_path):
    model = folders("qwen3_moe")
    write(tmp_path / "pairs.jsonl", pairs())
    first = train(None, model, tmp_path, LORA | {"learning_rate": 0.05})
    assert first.metrics["loss"] < 0.6
    again = train(
        None, model, tmp_path, {"adapter": str(first.adapter), "output_dir": str(tmp_path / "on"), "max_steps": 1}
    )
    assert again.metrics["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "sft", "dpo_beta": 0.1}, "Give --objective dpo"),
        ({"objective": "sft"}, "--dpo-beta is for --objective dpo"),
        ({"teacher": "other"}, "--teacher is for --objective distill"),
        ({"mtp_loss_weight": 0.1}, "would learn the rejected answers"),
    ],
)
def test_options_that_contradict_the_objective_are_refused(folders, tmp_path, changes, message):
    write(tmp_path / "pairs.jsonl", pairs())
    with pytest.raises(headrace.UserError, match=message):
        train(None, folders("qwen3_moe"), tmp_path, changes)
