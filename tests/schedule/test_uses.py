from headrace.schedule.uses import training_uses

TIED = [[["embedding"]], [["attention"], ["experts"]], [["norm", "embedding"]]]


def test_each_gradient_is_overwritten_by_its_first_use_alone():
    uses = training_uses(TIED, micro_batches=2, recompute=False)
    assert [(use.micro_batch, use.stage, use.overwrites) for use in uses if use.overwrites] == [
        (0, 3, {"norm", "embedding"}),
        (0, 2, {"experts"}),
        (0, 1, {"attention"}),
    ]


def test_recompute_keeps_only_the_input_of_a_block_until_it_runs_again():
    assert [(use.stage, use.phase, use.keeps) for use in training_uses(TIED, 1, recompute=True)][1:-1] == [
        (1, "forward", "inputs"),
        (2, "forward", "nothing"),
        (3, "loss", "nothing"),
        (1, "recompute", "activations"),
        (2, "recompute", "activations"),
        (2, "backward", "nothing"),
        (1, "backward", "nothing"),
    ]
