"""Each epoch takes every sequence once, in an order that the seed and the step decide."""

import pytest

from headrace.data import Order, steps_per_epoch


@pytest.mark.parametrize(("rows", "size", "steps"), [(10, 4, 3), (8, 4, 2), (1, 4, 1), (3, 1, 3)])
def test_each_epoch_takes_every_row_once_and_fills_its_last_batch_with_padding(rows, size, steps):
    assert steps_per_epoch(rows, size) == steps
    order = Order(rows, size, seed=0)
    for epoch in range(3):
        taken = [row for step in range(steps) for row in order.batch(epoch * steps + step).tolist()]
        assert sorted(taken[:rows]) == list(range(rows))
        assert taken[rows:] == [-1] * (steps * size - rows)


def test_every_seed_and_epoch_has_an_order_of_its_own():
    assert len({tuple(Order(30, 30, seed).batch(epoch)) for seed in range(3) for epoch in range(3)}) == 9


def test_a_step_has_the_same_rows_whichever_steps_came_before():
    order = Order(10, 4, seed=5)
    sequential = [order.batch(step).tolist() for step in range(9)]
    assert [order.batch(step).tolist() for step in (7, 0, 4)] == [sequential[7], sequential[0], sequential[4]]
    assert Order(10, 4, seed=5).batch(8).tolist() == sequential[8]


def test_changing_a_batch_does_not_change_the_order():
    order = Order(4, 4, seed=0)
    order.batch(0)[:] = 9
    assert sorted(order.batch(0)) == [0, 1, 2, 3]
