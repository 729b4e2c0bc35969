"""A model's stages as a mesh runs them, and their outline for the schedule."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import torch

from headrace.errors import UserError
from headrace.model.build import Model, build_model
from headrace.model.sizes import Sizes
from headrace.model.spec import Spec
from headrace.model.stage import Described, Stage
from headrace.runtime.exchange_stages import Dispatch, ExpertGroup, Return
from headrace.schedule.mesh import Mesh
from headrace.schedule.outline import Outline, StageOutline, WeightOutline
from headrace.work import StageCost

_Exchange = type[Dispatch] | type[Return]  # They can be made only once the ranks are connected.


def _walk(model: Model, mesh: Mesh) -> Iterator[tuple[int, Stage | _Exchange]]:
    """Each stage but the head, with its block. Tokens are exchanged around those that run among the experts."""
    for number, block in enumerate(model.blocks):
        for away, stages in groupby(block, key=lambda stage: stage.among_experts and mesh.ep > 1):
            if away:
                yield number, Dispatch
            yield from ((number, stage) for stage in stages)
            if away:
                yield number, Return


def _outline_weights(stage: Described) -> tuple[WeightOutline, ...]:
    return tuple(
        WeightOutline(x.name, x.shape, x.chain, x.frozen, x.dtype, narrow=x.narrow, decays=x.decays)
        for x in stage.weights.values()
    )


def _exchanges(stage: Described, mesh: Mesh) -> Literal["cp"] | None:
    return "cp" if mesh.cp > 1 and stage.along_row == "exchanges" else None


def check_span(spec: Spec, mesh: Mesh) -> None:
    for stage in build_model(spec, mesh.cp, 0.0, torch.device("cpu")).stages if mesh.cp > 1 else ():
        if stage.along_row == "needs all":
            raise UserError(
                f"The {stage.kind} of {spec.config.model_type} needs a whole row on one rank. Leave --cp out."
            )


def outline_model(model: Model, mesh: Mesh) -> Outline:
    """A stage's name is its kind, followed by its layer."""
    stages = [
        StageOutline(
            name=f"{stage.kind} {block - 1}" if block else stage.kind,
            block=block,
            weights=_outline_weights(stage) if isinstance(stage, Stage) else (),
            exchanges=_exchanges(stage, mesh) if isinstance(stage, Stage) else "ep",
            saves=stage is not Return,
        )
        for block, stage in _walk(model, mesh)
    ]
    head = StageOutline(model.head.kind, len(model.blocks), _outline_weights(model.head), _exchanges(model.head, mesh))
    return Outline((*stages, head))


def cost_stages(model: Model, mesh: Mesh, sizes: Sizes) -> list[StageCost]:
    """In the order of the outline."""
    return [*(stage.cost(sizes) for _, stage in _walk(model, mesh)), model.head.cost(sizes)]


def list_stages(model: Model, mesh: Mesh, group: ExpertGroup | None) -> list[Stage]:
    """Those of the outline, but for the head."""
    exchanges = {kind: kind(group) for kind in (Dispatch, Return)} if group else {}
    return [stage if isinstance(stage, Stage) else exchanges[stage] for _, stage in _walk(model, mesh)]
