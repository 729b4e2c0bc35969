import pytest
import torch
from transformers import get_scheduler

from headrace.config import Options
from headrace.train.lr_schedule import learning_rate


def rates(kind, warmup, steps):
    options = Options(learning_rate=2.0, lr_scheduler=kind, warmup_steps=warmup)
    return [learning_rate(options, step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_after_a_warm_up_that_wastes_no_step_the_rate_is_that_of_transformers(kind):
    scheduler = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=4, num_training_steps=20)
    expected = [2 * scheduler.lr_lambdas[0](step) for step in range(4, 20)]
    assert rates(kind, 4, 20) == pytest.approx([0.5, 1.0, 1.5, 2.0, *expected])


def test_wsd_holds_the_peak_and_decays_over_the_last_fifth():
    assert rates("wsd", 2, 22) == pytest.approx([1.0] + [2.0] * 18 + [1.5, 1.0, 0.5])


def test_a_run_may_end_inside_its_warm_up():
    assert rates("cosine", 4, 2) == [0.5, 1.0]
