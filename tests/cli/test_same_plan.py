from headrace.cli.commands.plan.forecast import make_forecast
from headrace.planner.hardware import load_hardware
from tests.ranks import on_ranks
from tests.tiny import Run


def plan_of_a_trainer(world, model):
    run = Run(model, world=world, micro_batch_size=1, recompute=True, gtp=2, ep=2)
    return run.options, run.trainer.executor.plan


def test_the_plan_that_is_simulated_is_the_one_that_trains(folders):
    for options, plan in on_ranks(2, plan_of_a_trainer, folders("qwen2_layer_types")):
        assert make_forecast(options, load_hardware("h100")).strategy.plan == plan
