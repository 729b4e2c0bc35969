"""The order in which a step runs its stages."""

from headrace.schedule.uses import evaluation_uses, training_uses
from tests.schedule.plans import make_outline


def listed(outline, uses):
    return [(outline.stages[use.stage].name, use.phase, use.keeps) for use in uses]


def test_a_micro_batch_runs_forward_then_the_loss_then_backward():
    outline = make_outline("D")
    assert listed(outline, training_uses(outline, 1, recompute=False)) == [
        ("embedding", "forward", "activations"),
        ("1.attention", "forward", "activations"),
        ("1.mlp", "forward", "activations"),
        ("head", "loss", "nothing"),
        ("1.mlp", "backward", "nothing"),
        ("1.attention", "backward", "nothing"),
        ("embedding", "backward", "nothing"),
    ]


def test_each_stage_is_differentiated_once_for_each_micro_batch():
    outline = make_outline("MD", exchanges=True)
    for recompute in (False, True):
        uses = training_uses(outline, 3, recompute)
        assert [(use.micro_batch, use.stage) for use in uses if use.differentiates] == [
            (batch, stage) for batch in range(3) for stage in reversed(range(len(outline.stages)))
        ]


def test_recompute_keeps_only_the_input_of_a_block_until_it_runs_again():
    outline = make_outline("D")
    assert listed(outline, training_uses(outline, 1, recompute=True))[1:-1] == [
        ("1.attention", "forward", "inputs"),
        ("1.mlp", "forward", "nothing"),
        ("head", "loss", "nothing"),
        ("1.attention", "recompute", "activations"),
        ("1.mlp", "recompute", "activations"),
        ("1.mlp", "backward", "nothing"),
        ("1.attention", "backward", "nothing"),
    ]


def test_recompute_stops_at_the_last_stage_that_saves_anything():
    def recomputed(**options):
        outline = make_outline("M", exchanges=True, **options)
        return [name for name, phase, _ in listed(outline, training_uses(outline, 1, True)) if phase == "recompute"]

    assert recomputed() == ["1.attention", "1.route", "1.dispatch", "1.fc1", "1.fc2"]
    assert recomputed(shared="after")[-2:] == ["1.combine", "1.shared"]


def test_evaluation_runs_forward_and_keeps_nothing():
    outline = make_outline("D")
    assert listed(outline, evaluation_uses(outline)) == [
        ("embedding", "forward", "nothing"),
        ("1.attention", "forward", "nothing"),
        ("1.mlp", "forward", "nothing"),
        ("head", "eval_loss", "nothing"),
    ]
