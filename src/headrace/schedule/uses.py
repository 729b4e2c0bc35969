"""A step as the list of its uses: every forward, recompute and backward of every stage, in order."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from headrace.schedule.model_graph import ModelGraph


@dataclass(frozen=True)
class Use:
    stage: int
    micro_batch: int
    phase: Literal["forward", "recompute", "backward", "loss", "eval_loss"]  # "loss" is forward and backward in one.
    keeps: Literal["nothing", "inputs", "activations"] = "nothing"  # until the stage's next use on this micro-batch
    passes_on: bool = True  # Whether a later use reads its result.
    keeps_result: bool = False  # Whether attention's result stays from this forward, or has stayed for this recompute.
    # Of its weights, where a backward shares them with those of the other micro-batches.
    transposes: Literal["makes", "reads", "frees"] | None = None

    @property
    def differentiates(self) -> bool:
        """Whether it yields a gradient for each of its stage's trained weights."""
        return self.phase in ("backward", "loss")


class SelectiveRecompute(NamedTuple):
    """What a step with recompute keeps all the same."""

    results: frozenset[int] = frozenset()  # stages
    blocks: frozenset[int] = frozenset()


FULL_RECOMPUTE = SelectiveRecompute()


def _repeat(legs: list[list[Use]], micro_batches: int, by_block: bool) -> list[Use]:
    """A leg is one micro-batch's way through one block, in one direction."""
    batches = range(micro_batches)
    order = [(leg, x) for leg in legs for x in batches] if by_block else [(leg, x) for x in batches for leg in legs]
    return [Use(x.stage, batch, x.phase, x.keeps, x.passes_on, x.keeps_result) for leg, batch in order for x in leg]


def _keeps(model_graph: ModelGraph, stage: int) -> Literal["nothing", "activations"]:
    return "activations" if stage >= model_graph.first_trained else "nothing"


def _forward(model_graph: ModelGraph, block: list[int], recompute: bool, results: frozenset[int]) -> list[Use]:
    if recompute and block[-1] >= model_graph.first_trained:
        return [Use(x, 0, "forward", "inputs" if x == block[0] else "nothing", True, x in results) for x in block]
    return [Use(stage, 0, "forward", _keeps(model_graph, stage)) for stage in block]


def _backward(model_graph: ModelGraph, block: list[int], recompute: bool, results: frozenset[int]) -> list[Use]:
    last = max(stage for stage in block if model_graph.stages[stage].saves or stage == block[0])
    again = [Use(x, 0, "recompute", _keeps(model_graph, x), x < last, x in results) for x in block if x <= last]
    back = [Use(stage, 0, "backward") for stage in reversed(block) if stage >= model_graph.first_trained]
    return again + back if recompute else back


def training_uses(
    model_graph: ModelGraph,
    micro_batches: int,
    recompute: bool,
    by_block: bool = False,
    selective: SelectiveRecompute = FULL_RECOMPUTE,
) -> list[Use]:
    """`by_block` takes all micro-batches through a block before the next, so that one arrival serves them all.

    Backward ends at the first stage that is trained, and those before it keep nothing.
    """
    embedding, *_, (head,) = model_graph.blocks
    layers = {
        number: (model_graph, block, recompute and number not in selective.blocks, selective.results)
        for number, block in enumerate(model_graph.blocks[1:-1], 1)
    }
    legs = [[Use(stage, 0, "forward", "activations") for stage in embedding]]  # It has nothing worth recomputing.
    legs += [_forward(*layer) for layer in layers.values()]
    legs.append([Use(head, 0, "loss")])
    legs += [_backward(*layers[number]) for number in reversed(model_graph.backward_layers)]
    if model_graph.first_trained in embedding:
        legs.append([Use(stage, 0, "backward") for stage in reversed(embedding)])
    legs[-1][-1] = replace(legs[-1][-1], passes_on=False)
    return _repeat(legs, micro_batches, by_block)


def with_transpose_cache(uses: list[Use]) -> list[Use]:
    """They have several micro-batches."""
    ends: dict[int, Literal["makes", "frees"]] = {0: "makes", uses[-1].micro_batch: "frees"}
    return [replace(x, transposes=ends.get(x.micro_batch, "reads")) if x.phase == "backward" else x for x in uses]


def evaluation_uses(model_graph: ModelGraph, micro_batches: int = 1) -> list[Use]:
    """Forward only, block by block."""
    *blocks, (head,) = model_graph.blocks
    legs = [[Use(stage, 0, "forward") for stage in block] for block in blocks]
    return _repeat([*legs, [Use(head, 0, "eval_loss", passes_on=False)]], micro_batches, by_block=True)
