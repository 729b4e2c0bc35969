"""`Session.sample` against transformers and against the trainer, on whole models in fp32."""

import json
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from headrace import Session, UserError
from headrace.engine.sampler import sizing
from headrace.engine.sampler.scheduler import Scheduler, fewest_pages
from tests.oracle import Oracle
from tests.plain_losses import LORA, examples, options
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, MODELS, VOCAB, exhaustive, save_model

# With their answers, they pass every tiny window, a page, and a compressed entry of each rate.
PROMPTS = [np.random.default_rng(length).integers(3, VOCAB, length).tolist() for length in (1, 2, 9, 17, 14)]
NEW = 12
GROWING_ROPE = ("rope_dynamic", "rope_longrope")
EACH_KIND_OF_CACHE = ("gpt_oss", "deepseek_v3", "deepseek_v4_tied_sigmoid", "qwen3_5_moe_text", "nemotron_h")
ALL_MODELS = [name if name in EACH_KIND_OF_CACHE else exhaustive(name) for name in MODELS if name not in GROWING_ROPE]


def flat(groups):
    return [example for group in groups for example in group]


def ids(groups):
    return [example["input_ids"] for example in flat(groups)]


def update(session):
    session.forward_backward(examples([30, 20]))
    session.optim_step(0.02)


def assert_scored_alike(session, samples):
    """The trainer, routing for itself, has the sampler's log-probabilities and experts."""
    free = [example | {"routing": None} for example in samples]
    routes = "routing" in samples[0]
    logprobs, routing = session.forward(free, return_routing=True) if routes else (session.forward(free), [])
    assert max((own - x["old_logprobs"]).abs().max() for own, x in zip(logprobs, samples, strict=True)) < 1e-4
    for own, example in zip(routing, samples, strict=False):
        assert own[:-1].sort().values.tolist() == example["routing"].sort().values.tolist()


@contextmanager
def short_of_pages():
    """Five slots, and one page more than the least. Answers must be recomputed, unless a page holds one."""
    page_sizes = []

    def shape_within(workload, pieces):
        page_sizes.append(workload.layout.page_size)
        return sizing.SamplerShape(workload.layout, 5, fewest_pages(17 + NEW, workload.layout.page_size) + 1)

    with (
        patch.object(sizing.Workload, "shape_within", shape_within),
        patch("headrace.model.core.cache._PAGE_SIZE", 1),
        patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt,
    ):
        yield
    assert preempt.called or page_sizes[0] >= NEW


def greedy(oracle, prompt):
    """What transformers answers, with a cache of its own."""
    given = torch.tensor([prompt])
    oracle.model.generation_config.eos_token_id = None
    output = oracle.model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=NEW, do_sample=False)
    return output[0].tolist()


def check_family(folder, scratch, device, **changes):
    with Session(options(folder, device=device, seq_len=32, **changes)) as session:
        before = session.sample(PROMPTS, max_new_tokens=NEW, temperature=0, stop_ids=[])
        update(session)
        answers = session.sample(PROMPTS, max_new_tokens=NEW, temperature=0, stop_ids=[])
        assert (answers[0][0]["old_logprobs"] - before[0][0]["old_logprobs"]).abs().max() > 1e-3
        settings = {"n": 2, "max_new_tokens": NEW, "temperature": 0.8, "stop_ids": range(3), "seed": 1}
        samples = session.sample(PROMPTS, **settings)
        with short_of_pages():
            squeezed = session.sample(PROMPTS, **settings)
        assert ids(squeezed) == ids(samples)
        assert_scored_alike(session, flat([*answers, *samples, *squeezed]))
        session.export(scratch / "final")
    return Oracle(scratch / "final"), ids(answers)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_with_adapters_greedy_answers_are_those_of_transformers_and_logprobs_the_trainers(
    folders, tmp_path, device, name
):
    oracle, answers = check_family(folders(name), tmp_path, device, **LORA)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert oracle.logits(torch.tensor(answer))[len(prompt) - 1 : -1].argmax(1).tolist() == answer[len(prompt) :]


@pytest.mark.parametrize("name", [name if name == "qwen3_moe" else exhaustive(name) for name in FAMILIES])
def test_after_a_full_update_greedy_answers_are_those_of_transformers_generate(folders, tmp_path, device, name):
    oracle, answers = check_family(folders(name), tmp_path, device)
    assert answers[2:4] == [greedy(oracle, prompt) for prompt in PROMPTS[2:4]]


@pytest.mark.parametrize(
    "changes",
    [
        {"weight_format": "nvfp4", "offload": True, **LORA},
        exhaustive({"weight_format": "mxfp8", "offload": True}),
        exhaustive({"lora_rank": 3, "lora_targets": ("head", "attention"), "train_tokens": ("5", "7")}),
    ],
    ids=["nvfp4", "mxfp8", "head"],
)
def test_quantised_offloaded_and_adapted_weights_are_the_trainers(tmp_path, device, changes):
    model = save_model(tmp_path / "model", FAMILIES["qwen3_moe"] | {"hidden_size": 64, "moe_intermediate_size": 32})
    with Session(options(model, device=device, **changes)) as session:
        for _ in range(2):
            update(session)
            assert_scored_alike(session, flat(session.sample(PROMPTS[2:], n=2, max_new_tokens=4)))


@pytest.mark.parametrize("name", GROWING_ROPE)
def test_rope_that_grows_with_the_length_is_exact_or_refused(folders, name):
    with Session(options(folders(name))) as session:
        assert_scored_alike(session, flat(session.sample(PROMPTS[:2], max_new_tokens=8)))
        with pytest.raises(UserError, match="RoPE of type"):
            session.sample(PROMPTS[:2], max_new_tokens=9)


@pytest.fixture(scope="module")
def session(folders):
    with Session(options(folders("qwen3_moe"), **LORA)) as session:
        yield session


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, 0, 1), (2, 6, 1), (0.7, 0, 0.4), exhaustive(0.4, 12, 0.8)]
)
def test_frequencies_follow_temperature_top_k_and_top_p(session, folders, temperature, top_k, top_p):
    draws, prompt = 2000, PROMPTS[1]
    logits = TemperatureLogitsWarper(float(temperature))(
        None, Oracle(folders("qwen3_moe")).logits(torch.tensor(prompt))
    )
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or VOCAB)(None, logits))
    expected = kept[-1].detach().softmax(0) * draws
    (group,) = session.sample([prompt], draws, 1, temperature, top_p, top_k, seed=0)
    counts = Counter(example["input_ids"][-1] for example in group)
    observed = torch.tensor([counts[token] for token in range(VOCAB)])
    assert observed[expected == 0].sum() == 0
    freedom = (expected > 0).sum() - 1
    chi_squared = ((observed - expected).square() / expected)[expected > 0].sum()
    assert chi_squared < freedom + 4 * (2 * freedom).sqrt()
    drawn = logits[-1].log_softmax(0)[[example["input_ids"][-1] for example in group]]
    assert (torch.stack([example["old_logprobs"][-1] for example in group]) - drawn).abs().max() < 1e-4


def test_a_sample_goes_into_every_loss_as_it_is(session):
    samples = flat(session.sample(PROMPTS[1:3], n=2, max_new_tokens=4, temperature=1.5, top_k=20, stop_ids=[]))
    assert [x["labels"] for x in samples[:1]] == [[-100] * 2 + samples[0]["input_ids"][2:]]
    logprob = sum(example["old_logprobs"].sum().item() for example in samples)
    assert session.forward_backward(samples).loss == pytest.approx(-logprob, rel=1e-5)
    assert session.forward_backward(samples, lambda _, x: torch.cat(x).sum()).loss == pytest.approx(logprob, rel=1e-5)
    for loss in ("ppo", "importance_sampling"):  # Every ratio is 1.
        assert session.forward_backward([x | {"advantages": 1} for x in samples], loss).loss == pytest.approx(-16, 1e-5)
    assert session.optim_step(0)["tokens"] == 4 * 16


def test_an_answer_ends_with_its_first_stop_token_which_defaults_to_the_models(session):
    endless = session.sample(PROMPTS[:2], n=20, max_new_tokens=NEW, stop_ids=[], seed=3)
    assert {(x["finish_reason"], len(x["labels"]) - x["labels"].count(-100)) for x in flat(endless)} == {
        ("length", NEW)
    }
    stopped = session.sample(PROMPTS[:2], n=20, max_new_tokens=NEW, seed=3)
    for whole, cut in zip(flat(endless), flat(stopped), strict=True):
        end = whole["labels"].index(2) + 1 if 2 in whole["labels"] else None
        assert (cut["input_ids"], cut["finish_reason"]) == (whole["input_ids"][:end], "stop" if end else "length")
        assert len(cut["old_logprobs"]) == len(cut["input_ids"]) == len(cut["routing"]) + 1
    assert ids(stopped) != ids(endless)


def test_draws_depend_on_the_seed_the_prompts_index_and_the_answer_alone(session):
    first, twin = session.sample([PROMPTS[2]] * 2, n=3, max_new_tokens=6, seed=5)
    assert len({tuple(x) for x in ids([first, twin])}) == 6
    others = session.sample([PROMPTS[3], {"input_ids": torch.tensor(PROMPTS[2])}], n=2, max_new_tokens=6, seed=5)
    assert ids(others[1:]) == ids([twin[:2]])
    assert ids(session.sample([PROMPTS[2]], n=3, max_new_tokens=6, seed=6)) != ids([first])


def test_without_a_seed_each_call_draws_anew_and_a_checkpoint_goes_on_alike(folders, tmp_path):
    def two_calls(session):
        return [ids(session.sample(PROMPTS[:1], max_new_tokens=6)) for _ in range(2)]

    with Session(options(folders("qwen3_moe"), **LORA)) as session:
        calls = two_calls(session)
        session.forward_backward(examples([8]))
        session.optim_step(0)
        session.save(tmp_path / "saved")
        calls += two_calls(session)
    assert len({json.dumps(call) for call in calls}) == 4
    with Session(options(folders("qwen3_moe"), **LORA), tmp_path / "saved") as session:
        assert two_calls(session) == calls[2:]


def sample_and_train(world, model, changes):
    """It samples between the halves of a step. The second call leaves a rank without a prompt."""
    with Session(options(model, **changes)) as session:
        update(session)
        session.forward_backward(examples([9, 12]))
        groups = session.sample(PROMPTS, n=2, max_new_tokens=5) + session.sample(PROMPTS[3:4], max_new_tokens=3)
        assert_scored_alike(session, flat(groups))
        session.forward_backward(flat(groups))
        if world and world.size > 1:
            with pytest.raises(UserError, match="The ranks differ"):
                session.sample(PROMPTS, max_new_tokens=5, seed=world.rank)
        return ids(groups), session.optim_step(0)["grad_norm"]


@pytest.mark.parametrize("mesh", [{"gtp": 2, "ep": 2}, exhaustive({"gtp": 1, "egtp": 2, "cp": 2, "offload": True})])
def test_two_ranks_draw_what_one_does(folders, mesh):
    expected, norm = sample_and_train(None, folders("qwen3_moe"), {})
    assert on_ranks(2, sample_and_train, folders("qwen3_moe"), mesh) == [(expected, pytest.approx(norm, 1e-4))] * 2


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([], {}, "There are no prompts"),
        ([5, 6], {}, "Prompt 0 is no flat list"),
        (["Hello"], {}, "Prompt 0 is no flat list"),
        ([[5], []], {}, "Prompt 1 is empty"),
        ([[5], [VOCAB]], {}, "Prompt 1 holds 101"),
        ([[5], [5] * 29], {}, "Prompt 1 has 29 ids, so with 4 new ones it would not fit a row of 32"),
        ([{"input_ids": [5, 0], "attention_mask": [1, 0]}], {}, "marks padding"),
        ([[5]], {"n": 0}, "`n` cannot be 0"),
        ([[5]], {"max_new_tokens": 1.5}, "`max_new_tokens` cannot be 1.5"),
        ([[5]], {"temperature": -1}, "`temperature` cannot be -1"),
        ([[5]], {"temperature": float("nan")}, "`temperature` cannot be nan"),
        ([[5]], {"top_p": 0}, "`top_p` cannot be 0"),
        ([[5]], {"top_k": -1}, "`top_k` cannot be -1"),
        ([[5]], {"stop_ids": ["</s>"]}, "`stop_ids` is no flat list"),
        ([[5]], {"seed": "a"}, "`seed` cannot be 'a'"),
    ],
)
def test_a_mistake_is_refused_by_its_name(session, prompts, settings, message):
    with pytest.raises(UserError, match=message):
        session.sample(prompts, **{"max_new_tokens": 4} | settings)


def test_an_interrupt_or_a_nan_leaves_the_session_as_it_was(session):
    def draw():
        return ids(session.sample(PROMPTS, n=2, max_new_tokens=4, seed=0))

    expected = draw()
    with patch.object(Scheduler, "receive", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        draw()
    poisoned = patch("headrace.model.parts.head.rms_norm", lambda x, *_: x * torch.nan)
    with poisoned, pytest.raises(UserError, match="logits are not finite"):
        draw()
    assert draw() == expected
