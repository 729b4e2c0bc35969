"""The order in which a step runs its stages."""

from dataclasses import replace
from itertools import groupby

from headrace.schedule.uses import evaluation_uses, training_uses
from tests.schedule.plans import make_graph, with_adapters


def listed(model_graph, uses):
    return [(model_graph.stages[use.stage].name, use.phase, use.keeps) for use in uses]


def test_a_micro_batch_runs_forward_then_the_loss_then_backward():
    model_graph = make_graph("D")
    assert listed(model_graph, training_uses(model_graph, 1, recompute=False)) == [
        ("embedding", "forward", "activations"),
        ("1.attention", "forward", "activations"),
        ("1.mlp", "forward", "activations"),
        ("head", "loss", "nothing"),
        ("1.mlp", "backward", "nothing"),
        ("1.attention", "backward", "nothing"),
        ("embedding", "backward", "nothing"),
    ]


def test_each_stage_is_differentiated_once_for_each_micro_batch():
    model_graph = make_graph("MD", exchanges=True)
    for recompute in (False, True):
        uses = training_uses(model_graph, 3, recompute)
        assert [(use.micro_batch, use.stage) for use in uses if use.differentiates] == [
            (batch, stage) for batch in range(3) for stage in reversed(range(len(model_graph.stages)))
        ]


def test_recompute_keeps_only_the_input_of_a_block_until_it_runs_again():
    model_graph = make_graph("D")
    assert listed(model_graph, training_uses(model_graph, 1, recompute=True))[1:-1] == [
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
        model_graph = make_graph("M", exchanges=True, **options)
        return [
            name for name, phase, _ in listed(model_graph, training_uses(model_graph, 1, True)) if phase == "recompute"
        ]

    assert recomputed() == ["1.attention", "1.route", "1.dispatch", "1.fc1", "1.fc2"]
    assert recomputed(shared="after")[-2:] == ["1.combine", "1.shared"]


def test_evaluation_runs_forward_and_keeps_nothing():
    model_graph = make_graph("D")
    assert listed(model_graph, evaluation_uses(model_graph)) == [
        ("embedding", "forward", "nothing"),
        ("1.attention", "forward", "nothing"),
        ("1.mlp", "forward", "nothing"),
        ("head", "eval_loss", "nothing"),
    ]


def test_block_by_block_all_micro_batches_pass_a_block_before_the_next():
    model_graph = make_graph("DD")
    uses = training_uses(model_graph, 2, recompute=True, by_block=True)
    legs = [leg for leg, _ in groupby((model_graph.stages[use.stage].block, use.micro_batch) for use in uses)]
    assert legs == [(block, batch) for block in (0, 1, 2, 3, 2, 1, 0) for batch in (0, 1)]


def test_each_micro_batch_has_the_same_uses_in_either_order():
    model_graph = make_graph("MD", exchanges=True)
    for recompute in (False, True):
        by_block = training_uses(model_graph, 3, recompute, by_block=True)
        assert sorted(by_block, key=lambda use: use.micro_batch) == training_uses(model_graph, 3, recompute)


def test_backward_stops_above_a_frozen_embedding():
    model_graph = with_adapters(make_graph("D"))
    uses = training_uses(model_graph, 1, recompute=False)
    assert listed(model_graph, uses)[-1] == ("1.attention", "backward", "nothing")
    assert [use for use in uses if not use.passes_on] == uses[-1:]


def test_backward_stops_within_the_block_of_the_first_trained_weight():
    model_graph = make_graph("DD")
    first = [stage.name for stage in model_graph.stages].index("2.mlp")
    frozen = [replace(x, weights=tuple(replace(y, frozen=True) for y in x.weights)) for x in model_graph.stages[:first]]
    model_graph = replace(model_graph, stages=(*frozen, *model_graph.stages[first:]))
    assert listed(model_graph, training_uses(model_graph, 1, recompute=True))[1:] == [
        ("1.attention", "forward", "nothing"),
        ("1.mlp", "forward", "nothing"),
        ("2.attention", "forward", "inputs"),
        ("2.mlp", "forward", "nothing"),
        ("head", "loss", "nothing"),
        ("2.attention", "recompute", "nothing"),
        ("2.mlp", "recompute", "activations"),
        ("2.mlp", "backward", "nothing"),
    ]
    assert [keeps for _, _, keeps in listed(model_graph, training_uses(model_graph, 1, False))[1:5]] == [
        *["nothing"] * 3,
        "activations",
    ]
