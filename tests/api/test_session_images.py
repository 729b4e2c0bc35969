"""A `Session` and its sampler on images, against transformers."""

import pytest
import torch

from headrace import Session, UserError
from tests.api.test_sample import assert_scored_alike, flat
from tests.plain_losses import options
from tests.ranks import on_ranks
from tests.seeing import END, IMAGE, START, SeeingOracle, example, image, picture, text
from tests.tiny import exhaustive

SHAPE = {"seq_len": 200}
NEVER = {"max_new_tokens": 5, "stop_ids": []}


def prompts_for(name):
    """Whole examples, of which the sampler is given the ids and the pictures."""
    wide, tall = image(name, 28, 12, 1), image(name, 8, 20, 2)
    return [example(text(3, 0), wide, text(2, 1), tall, text(4, 2)), example(text(6, 3)), example(tall, text(1, 4))]


def as_given(whole):
    return {"input_ids": whole.input_ids, "images": [placed.image.original for placed in whole.images]}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen4_exp", "qwen3_vl_moe", "gemma4"])
def test_samples_have_the_log_probabilities_of_transformers_and_of_the_trainer(seeing, name, device):
    prompts = prompts_for(name)
    oracle = SeeingOracle(seeing(name), name)
    with Session(options(seeing(name), device=device, **SHAPE)) as session:
        session.sample([text(4, 0)], **NEVER)  # The tower joins a sampler that has run without it.
        groups = session.sample([as_given(x) for x in prompts], n=2, seed=3, **NEVER)
        assert_scored_alike(session, flat(groups))
    for prompt, group in zip(prompts, groups, strict=True):
        for sample in group:
            ids = torch.tensor(sample["input_ids"])
            if IMAGE not in ids[len(prompt) :]:  # transformers would look for its features.
                logprobs = oracle.logits_of(ids, prompt.images)[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
                assert (logprobs[-5:] - sample["old_logprobs"][-5:]).abs().max() < 1e-4


def test_preempted_answers_see_their_images_again(seeing, monkeypatch):
    from headrace.engine.sampler import sizing
    from headrace.engine.sampler.scheduler import Scheduler
    from tests.tiny import counting

    prompts = [as_given(x) for x in prompts_for("qwen3_vl_moe")]
    preempted = counting(monkeypatch, Scheduler, "_preempt")
    monkeypatch.setattr(sizing.Workload, "shape_within", lambda x, _: sizing.SamplerShape(x.layout, 5, 8))
    with Session(options(seeing("qwen3_vl_moe"), **SHAPE)) as session:
        assert_scored_alike(session, flat(session.sample(prompts, n=3, max_new_tokens=36, stop_ids=[])))
    assert preempted


def two_calls(world, folder, **more):
    """The first call is on text, so a Session without `max_image_tokens` loads the tower between two passes."""
    with Session(options(folder, **SHAPE, **more)) as session:
        session.forward_backward([{"input_ids": text(9, 0)}])
        prompts = [{"input_ids": [5, START, IMAGE, END, 6], "images": [picture(28, 12, seed)]} for seed in (1, 2)]
        samples = flat(session.sample(prompts, n=2, seed=0, **NEVER))
        session.forward_backward(samples)
        metrics = session.optim_step(0.0)
    return metrics["loss"], metrics["grad_norm"], len(samples[0]["input_ids"])


def test_a_session_that_was_planned_for_text_keeps_its_sums_when_images_come(seeing, device):
    planned = two_calls(None, seeing("qwen3_5_moe"), device=device, max_image_tokens=64)
    assert planned[2] == 4 + 21 + 5
    assert two_calls(None, seeing("qwen3_5_moe"), device=device) == pytest.approx(planned, rel=1e-5)


@pytest.mark.parametrize("name", [exhaustive("qwen3_vl_moe")])
def test_two_ranks_equal_one(seeing, name):
    for result in on_ranks(2, two_calls, seeing(name)):
        assert result == pytest.approx(two_calls(None, seeing(name)), rel=1e-5)


def test_a_drawn_image_token_is_an_ordinary_token(seeing):
    with Session(options(seeing("qwen3_vl_moe"), **SHAPE)) as session:
        ((sample,),) = session.sample([as_given(prompts_for("qwen3_vl_moe")[2])], **NEVER)
        longer = {"input_ids": [*sample["input_ids"], IMAGE, 5], "images": sample["images"]}
        (logprobs,) = session.forward([longer])
    assert logprobs[-2] < 0 and (logprobs[-7:-2] - sample["old_logprobs"][-5:]).abs().max() < 1e-4


def test_mistakes_are_refused_and_the_session_goes_on(seeing, folders, monkeypatch):
    pictures = [picture(28, 12, 0)]
    with Session(options(seeing("qwen3_5"), seq_len=24)) as session:
        for given, words in [
            ({"input_ids": [5, 6], "images": pictures}, "Example 0: the ids have the image token 100 0 times"),
            ({"input_ids": [5, IMAGE], "images": ["absent.png"]}, r"Example 0: image 1 \(.*absent.png\)"),
            ({"input_ids": [5, 5, 5, IMAGE, 6], "images": pictures}, "bring it to 25 ids, and a row holds 24"),
            ({"input_ids": [5, IMAGE], "pixel_values": torch.zeros(4)}, "`pixel_values`, which would be ignored"),
        ]:
            with pytest.raises(UserError, match=words):
                session.forward([given])
        with pytest.raises(UserError, match="Prompt 0 ends within an image"):
            session.sample([{"input_ids": [5, IMAGE], "images": pictures}], max_new_tokens=1)
        with monkeypatch.context() as patch, pytest.raises(UserError, match="Open it with `max_image_tokens`"):
            patch.setattr("headrace.planner.images.FP32", 2**50)
            session.forward([{"input_ids": [IMAGE, 6], "images": pictures}])
        assert session.forward([{"input_ids": [IMAGE, 6], "image": pictures[0]}])[0].nonzero().tolist() == [[21]]
    with Session(options(folders("qwen3_moe"))) as session, pytest.raises(UserError, match="would not see"):
        session.forward([{"input_ids": [5, 6], "images": pictures}])
