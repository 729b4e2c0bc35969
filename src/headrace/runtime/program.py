"""A model's stages as a mesh runs them, and their outline for the schedule."""

from collections.abc import Iterator

from headrace.model.build import Model
from headrace.model.stage import Stage, Weight
from headrace.runtime.exchange_stages import Dispatch, ExpertGroup, Return
from headrace.schedule.mesh import Mesh
from headrace.schedule.outline import Outline, StageOutline, WeightOutline


def _walk(model: Model, mesh: Mesh) -> Iterator[tuple[int, str, Stage | None]]:
    """The block, kind and stage of all but the head. The token exchange's stages are None."""
    for number, block in enumerate(model.blocks):
        for kind, stage in block.items():
            if kind == "fc1" and mesh.ep > 1:
                yield number, "dispatch", None
            yield number, kind, stage
            if kind == "fc2" and mesh.ep > 1:
                yield number, "return", None


def _outline_weights(weights: dict[str, Weight]) -> tuple[WeightOutline, ...]:
    return tuple(
        WeightOutline(weight.name, weight.shape, weight.chain, weight.frozen, weight.dtype)
        for weight in weights.values()
    )


def outline_model(model: Model, mesh: Mesh) -> Outline:
    """A stage's name is its kind, followed by its layer."""
    stages = [
        StageOutline(
            name=f"{kind} {block - 1}" if block else kind,
            block=block,
            weights=() if stage is None else _outline_weights(stage.weights),
            exchanges=stage is None,
            saves=kind != "return",
        )
        for block, kind, stage in _walk(model, mesh)
    ]
    return Outline((*stages, StageOutline("head", len(model.blocks), _outline_weights(model.head.weights))))


def list_stages(model: Model, mesh: Mesh, group: ExpertGroup | None) -> list[Stage]:
    """Those of the outline, but for the head."""
    exchange: dict[str, Stage] = {"dispatch": Dispatch(group), "return": Return(group)} if group else {}
    return [stage or exchange[kind] for _, kind, stage in _walk(model, mesh)]
