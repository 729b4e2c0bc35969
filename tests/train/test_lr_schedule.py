import pytest
import torch
from transformers import get_scheduler

from headrace.config import Options, load_options
from headrace.config.checks import check_schedule
from headrace.errors import UserError
from headrace.train.lr_schedule import learning_rate
from tests.checkpoint.runs import options_for, train
from tests.tiny import read_metrics


def rates(kind, warmup, steps, **more):
    options = Options(learning_rate=2.0, lr_scheduler=kind, warmup_steps=warmup, **more)
    return [learning_rate(options, step, steps) for step in range(1, steps + 1)]


@pytest.mark.parametrize("kind", ["constant", "linear", "cosine"])
def test_after_a_warm_up_that_wastes_no_step_the_rate_is_that_of_transformers(kind):
    scheduler = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=4, num_training_steps=20)
    expected = [2 * scheduler.lr_lambdas[0](step) for step in range(4, 20)]
    assert rates(kind, 4, 20) == pytest.approx([0.5, 1.0, 1.5, 2.0, *expected])


def test_wsd_holds_the_peak_and_decays_over_the_last_fifth():
    assert rates("wsd", 2, 22) == pytest.approx([1.0] + [2.0] * 18 + [1.5, 1.0, 0.5])


def test_a_floor_lifts_the_decay_as_in_transformers_and_leaves_the_warm_up():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    scheduler = get_scheduler("cosine_with_min_lr", optimizer, 4, 20, {"min_lr_rate": 0.1})
    expected = [2 * scheduler.lr_lambdas[0](step) for step in range(4, 20)]
    assert rates("cosine", 4, 20, min_lr_ratio=0.1) == pytest.approx([0.5, 1.0, 1.5, 2.0, *expected])
    assert rates("linear", 0, 4, min_lr_ratio=0.5) == pytest.approx([2.0, 1.75, 1.5, 1.25])
    assert rates("wsd", 2, 10, min_lr_ratio=0.5, decay_ratio=0.5) == pytest.approx([1] + [2] * 6 + [1.75, 1.5, 1.25])


@pytest.mark.parametrize(
    ("given", "word"), [({"decay_ratio": 0.5}, "wsd"), ({"lr_scheduler": "constant", "min_lr_ratio": 0.1}, "decay")]
)
def test_an_option_that_the_schedule_does_not_read_is_refused(given, word):
    with pytest.raises(UserError, match=word):
        check_schedule(Options(**given))


def test_another_schedule_displaces_what_it_does_not_read(tmp_path):
    (tmp_path / "run.yaml").write_text("lr_scheduler: wsd\ndecay_ratio: 0.5\nmin_lr_ratio: 0.1")
    for kind, expected in {"wsd": (0.5, 0.1), "linear": (0.2, 0.1), "constant": (0.2, 0)}.items():
        options = load_options(tmp_path / "run.yaml", {"lr_scheduler": kind})
        assert (options.decay_ratio, options.min_lr_ratio) == expected


def test_random_weights_get_a_rate_for_pretraining_and_a_longer_wsd_run_keeps_its_shape(tmp_path, folders):
    options = options_for(folders("mixtral") / "config.json", tmp_path, learning_rate=None, warmup_steps=0)
    train(options | {"lr_scheduler": "wsd", "decay_ratio": 0.5, "min_lr_ratio": 0.1, "max_steps": 2})
    train(options | {"lr_scheduler": "wsd", "max_steps": 6, "resume": True})
    expected = [3e-4] * 4 + [2.1e-4, 1.2e-4]
    assert [record["lr"] for record in read_metrics(tmp_path / "run")] == pytest.approx(expected)


def test_a_run_may_end_inside_its_warm_up():
    assert rates("cosine", 4, 2) == [0.5, 1.0]
