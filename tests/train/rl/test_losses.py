"""The losses of `--objective grpo` and their gradients, against TRL's trainer on the same samples."""

import copy
import dataclasses

import pytest
import torch

import headrace
from headrace.train.rl.losses import SAMPLER_CAP
from headrace.train.rl.updates import Updater
from tests.data.tiny import VOCAB_SIZE, tiny_tokenizer
from tests.oracle import Oracle
from tests.plain_losses import LORA, READABLE, assert_gradients, oracle_at
from tests.tiny import FAMILIES, exhaustive, save_model
from tests.train.rl.tasks import PROMPTS, records_of, rl_options

GROUP, NEW_TOKENS, TEMPERATURE = 4, 6, 0.8
WEIGHTS = [1.0, 0.5]


def uneven(completion_ids, number, **_):
    """One group has equal rewards, and some answers have none."""
    values = [None if ids[0] % 7 == 0 else ids[0] % 5 / 4 for ids in completion_ids]
    return [0.3 if own == 1 else value for own, value in zip(number, values, strict=True)]


def short(completion_ids, number, **_):
    return [None if own == 1 or ids[0] % 7 == 0 else -len(ids) for own, ids in zip(number, completion_ids, strict=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tenth of its tokens stop an answer, so that lengths differ."""
    folder = save_model(tmp_path_factory.mktemp("model"), FAMILIES["qwen3_moe"] | {"vocab_size": VOCAB_SIZE})
    tiny_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(30))}}}')
    return folder


def train(model, folder, monkeypatch, updates, **changes):
    """Takes a step of one update, and then one of `updates`, from a sampler that is far off. Returns its rollouts."""
    real, seen = Updater.update, []

    def update(updater, groups, *rest):
        updater._options = dataclasses.replace(updater._options, updates_per_rollout=updates if seen else 1)
        noise = torch.Generator().manual_seed(0)
        seen.append([rollout for group in groups for rollout in group])
        for (example,) in (rollout.examples for rollout in seen[-1]):
            example["old_logprobs"] += torch.randn(len(example["labels"]), generator=noise)
            example["routing"] = None  # TRL replays none.
        return real(updater, groups, *rest)

    options = {"data": PROMPTS[:4], "prompts_per_step": 4, "num_generations": GROUP, "max_new_tokens": NEW_TOKENS}
    options |= {"reward": [uneven, short], "reward_weights": WEIGHTS, "temperature": TEMPERATURE, "seq_len": 24}
    options |= {"max_steps": 2, "save_steps": 1, "lr_scheduler": "constant", "warmup_steps": 0, "no_export": True}
    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", update)
        headrace.fit(rl_options(model, folder, **options, **READABLE, **changes))
    return seen[1]


def as_trl_s(oracle):
    add_head = pytest.importorskip("trl.trainer.utils").add_fused_lm_head
    add_head(oracle.model, temperature=TEMPERATURE, outputs=("log_probs", "entropy"))
    return oracle.model.train()


def trl_on(rollouts, policy, model, folder, kind, kl_coef):
    """TRL's trainer, and its own batch of these rollouts, with its rewards, advantages and reference."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    losses = {
        "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    }
    settings = trl.GRPOConfig(
        str(folder),
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []},
        **{"num_generations": GROUP, "per_device_train_batch_size": len(rollouts), "reward_weights": WEIGHTS},
        **{"max_completion_length": NEW_TOKENS, "temperature": TEMPERATURE, "num_iterations": 2},
        **{"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 2.0},
        **{"router_aux_loss_coef": 0.0, **losses.get(kind, {"loss_type": kind})},
    )
    samples = {
        "prompt_ids": [x.record.ids for x in rollouts],
        "completion_ids": [x.completion_ids for x in rollouts],
        "logprobs": [x.examples[0]["old_logprobs"][len(x.record.ids) :].tolist() for x in rollouts],
    }
    records = [{"prompt": "", "number": x.record.fields["number"]} for x in rollouts]
    trainer = trl.GRPOTrainer(
        Oracle(model).model,
        [uneven, short],
        settings,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tiny_tokenizer(),
        rollout_func=lambda *_: copy.deepcopy(samples),
    )
    trainer.beta, trainer.ref_model, trainer.model = kl_coef, trainer.model, as_trl_s(policy)
    batch = trainer._generate_and_score_completions(records)
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    return trainer, batch


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "kl_coef", "lora"),
    [
        *[(kind, 0, {}) for kind in ("dapo", "dr_grpo", "cispo")],
        ("gspo", 0.3, {}),
        *[exhaustive(kind, 0.3, {}) for kind in ("dapo", "dr_grpo", "cispo")],
        exhaustive("gspo", 0, {}),
        exhaustive("dapo", 0.3, LORA),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_trl_s_on_policy_and_where_ratios_clip(
    model, tmp_path, monkeypatch, kind, kl_coef, lora
):
    changes = {"rl_loss": kind, "kl_coef": kl_coef, "learning_rate": 0.03, **lora}
    rollouts = train(model, tmp_path / "1", monkeypatch, 1, **changes)
    train(model, tmp_path / "2", monkeypatch, 2, **changes)
    first, both = (records_of(tmp_path / name)[1] for name in "12")
    assert first["signal_share"] == 0.75
    assert 0 < first["cut_share"] < 1
    assert None in [rollout.reward for rollout in rollouts]

    before = oracle_at(tmp_path / "1/checkpoint-1", model)
    trainer, batch = trl_on(rollouts, before, model, tmp_path / "trl", kind, kl_coef)
    old, mask = batch["old_per_token_logps"], batch["completion_mask"].bool()
    assert (old - batch["sampling_per_token_logps"])[mask].exp().max() > SAMPLER_CAP
    loss = trainer._compute_loss(before.model, batch | {"old_per_token_logps": None})
    assert first["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert_gradients(tmp_path / "1/checkpoint-2", before, loss)

    after = oracle_at(tmp_path / "1/checkpoint-2", model)
    loss = trainer._compute_loss(as_trl_s(after), batch)
    assert 2 * both["loss"] - first["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert_gradients(tmp_path / "2/checkpoint-2", after, loss)
    logged = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    sides = ["cispo_clip_ratio"] if kind == "cispo" else ["clip_ratio/low_mean", "clip_ratio/high_mean"]
    assert all(logged[side] > 0 for side in sides)
    if kind != "gspo":  # There TRL counts sequences.
        assert 2 * both["clipped_share"] == pytest.approx(sum(logged[side] for side in sides))
    assert first["reward"] == pytest.approx(logged["reward"])
