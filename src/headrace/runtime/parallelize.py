"""A model's stages as a mesh runs them, and their model graph for the schedule."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from headrace.base.cost import StageCost
from headrace.errors import UserError
from headrace.model.build import Model, build_model
from headrace.model.core.costs import Sizes
from headrace.model.core.sliced import SlicedExperts
from headrace.model.core.stage import Stage, StageBase
from headrace.model.core.weight import Weight
from headrace.model.parts.experts import FC2
from headrace.model.parts.mlp import SharedExpertStage
from headrace.model.parts.router import ROUTING
from headrace.model.spec import Spec
from headrace.runtime.moe.stages import Combine, Dispatch, ExpertGroup
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, StageNode, WeightNode


def _parallelize(block: Sequence[Stage], mesh: Mesh, slices: int, group: ExpertGroup | None) -> list[Stage]:
    """A block's stages, with dispatch and combine around the experts under EP, and wide stages in slices."""
    stages: list[Stage] = []
    for stage in block:
        if isinstance(stage, FC2) and mesh.ep > 1:
            stages.pop()
            shared = [stages.pop()] if stages[-1].kind == SharedExpertStage.kind else []
            stages += [Dispatch(group, shared, stage.first), stage, Combine(group)]
        elif isinstance(stage, FC2) and slices > 1:
            stages[-1] = SlicedExperts([stage.first, stage], slices, ROUTING)
        else:
            stages.append(stage.sliced(slices) if slices > 1 and not _exchanges(stage, mesh) else stage)
    return stages


def _walk(model: Model, mesh: Mesh, slices: int, group: ExpertGroup | None = None) -> Iterator[tuple[int, Stage]]:
    """Each stage but the head, with its block."""
    for number, block in enumerate(model.blocks):
        yield from ((number, stage) for stage in _parallelize(block, mesh, slices, group))


def _weight_nodes(stage: StageBase, model: Model) -> tuple[WeightNode, ...]:
    def node(x: Weight) -> WeightNode:
        muon = x.matrices if x.muon else None
        looked_up = x.kind == "table" and x.frozen and x not in model.head.weights.values()
        return WeightNode(x.name, x.shape, x.chain, x.frozen, x.dtype, x.quant, x.decays, muon, x.hosted, looked_up)

    return tuple(map(node, stage.weights.values()))


def _exchanges(stage: StageBase, mesh: Mesh) -> Literal["ep", "cp"] | None:
    if isinstance(stage, Dispatch | Combine):
        return "ep"
    return "cp" if mesh.cp > 1 and stage.cp_support == "exchanges" else None


def check_context_parallel(spec: Spec, mesh: Mesh) -> None:
    """Refuses --cp for a model with a stage that cannot divide a sequence among ranks."""
    if mesh.cp == 1:
        return
    for stage in build_model(spec, mesh.cp, 0.0, torch.device("cpu")).stages:
        if stage.cp_support == "needs all":
            raise UserError(
                f"The {stage.kind} of {spec.config.model_type} needs a whole row on one rank. Leave --cp out."
            )


def build_model_graph(model: Model, mesh: Mesh, slices: int = 1) -> ModelGraph:
    """The model graph for the schedule. A stage's name is its kind, followed by its layer."""
    stages = [
        StageNode(
            name=f"{stage.kind} {block - 1}" if block else stage.kind,
            block=block,
            weights=_weight_nodes(stage, model),
            exchanges=_exchanges(stage, mesh),
            saves=not isinstance(stage, Combine),
        )
        for block, stage in _walk(model, mesh, slices)
    ]
    head_weights = _weight_nodes(model.head, model)
    head = StageNode(model.head.kind, len(model.blocks), head_weights, _exchanges(model.head, mesh))
    return ModelGraph((*stages, head), slices)


def cost_stages(model: Model, mesh: Mesh, slices: int, sizes: Sizes) -> list[StageCost]:
    """The cost of each stage, in the order of the model graph."""
    return [*(stage.cost(sizes) for _, stage in _walk(model, mesh, slices)), model.head.cost(sizes)]


def list_stages(model: Model, mesh: Mesh, slices: int, group: ExpertGroup | None) -> list[Stage]:
    """The stages of the model graph, without the head."""
    return [stage for _, stage in _walk(model, mesh, slices, group)]
