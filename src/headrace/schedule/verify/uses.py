"""Proves that each micro-batch passes every stage once on the way up, and once on the way back."""

from collections import defaultdict

from headrace.schedule.model_graph import ModelGraph
from headrace.schedule.uses import Use
from headrace.schedule.verify.happens_before import HappensBefore, UnsafePlan


def _check_passes(model_graph: ModelGraph, batch: int, uses: list[Use], trains: bool) -> None:
    stages = model_graph.stages
    head = len(model_graph.stages) - 1
    path = [(use.phase, use.stage) for use in uses if use.phase != "recompute"]
    up = [*(("forward", stage) for stage in range(head)), ("loss" if trains else "eval_loss", head)]
    if path[: len(up)] != up:
        raise UnsafePlan("malformed", f"micro-batch {batch} does not pass each stage once, in order, up to its loss")
    stage = head
    for phase, reached in path[len(up) :]:
        if phase != "backward" or not trains:
            raise UnsafePlan("malformed", f"micro-batch {batch} has a {phase} of {stages[reached].name} after its loss")
        if reached >= stage:
            raise UnsafePlan("doubled gradient", f"micro-batch {batch} goes back through {stages[reached].name} again")
        if reached < stage - 1:
            break
        stage = reached
    if trains and any(not weight.frozen for below in stages[:stage] for weight in below.weights):
        raise UnsafePlan("lost gradient", f"micro-batch {batch} has no backward of {stages[stage - 1].name}")


def _check_kept(model_graph: ModelGraph, batch: int, uses: list[Use]) -> None:
    kept: dict[int, str] = {}
    previous: Use | None = None
    for use in uses:
        stage = model_graph.stages[use.stage]
        held = kept.get(use.stage)
        if use.phase == "recompute":
            follows = previous and previous.phase == "recompute" and previous.stage + 1 == use.stage
            handed = previous and follows and previous.passes_on
            if held != "inputs" and not handed:
                raise UnsafePlan("wrong input", f"the recompute of {stage.name} (micro-batch {batch}) has no input")
        elif use.phase == "backward" and stage.saves and held != "activations":
            raise UnsafePlan("wrong input", f"the backward of {stage.name} (micro-batch {batch}) has no activations")
        kept[use.stage] = use.keeps
        previous = use


def check_uses(order: HappensBefore, trains: bool) -> None:
    by_batch: dict[int, list[Use]] = defaultdict(list)
    for op in order.select("use"):
        if op.use is not None:
            by_batch[op.use.micro_batch].append(op.use)
    for batch in range(max(len(by_batch), 1)):
        _check_passes(order.plan.model_graph, batch, by_batch[batch], trains)
        _check_kept(order.plan.model_graph, batch, by_batch[batch])
