"""A model's stages as a mesh runs them, and their outline for the schedule."""

from collections.abc import Container, Iterator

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


def _outline_weights(weights: dict[str, Weight], quantized: Container[Weight] = ()) -> tuple[WeightOutline, ...]:
    return tuple(WeightOutline(x.name, x.shape, x.chain, x.frozen, x.dtype, x in quantized) for x in weights.values())


def _matrices(model: Model) -> set[Weight]:
    """The large matrices of the layers. The embedding, the head, biases and adapters are not among them.

    Nor is a frozen one in a model that is trained, since a checkpoint must hold it whole.
    """
    chained = [x for x in model.base_weights if x.layer is not None and x.chain and x.frozen == bool(model.lora)]
    return {weight for weight in chained if len(weight.shape) >= (2 if weight.chain == "dense" else 3)}


def outline_model(model: Model, mesh: Mesh, mxfp8: bool = False) -> Outline:
    """A stage's name is its kind, followed by its layer."""
    quantized = _matrices(model) if mxfp8 else set()
    stages = [
        StageOutline(
            name=f"{kind} {block - 1}" if block else kind,
            block=block,
            weights=() if stage is None else _outline_weights(stage.weights, quantized),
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
