"""A step as the list of its uses: every forward, recompute and backward of every stage, in order.

Activation checkpointing (recompute) and the order of the micro-batches are decided here, as plain data.
"""

import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from headrace.schedule.model_graph import ModelGraph


@dataclass(frozen=True)
class Use:
    """One run of one stage on one micro-batch."""

    stage: int
    micro_batch: int
    phase: Literal["forward", "recompute", "backward", "loss", "eval_loss"]  # "loss" is forward and backward in one.
    keeps: Literal["nothing", "inputs", "activations"] = "nothing"  # until the stage's next use on this micro-batch
    passes_on: bool = True  # Whether a later use reads its result.
    keeps_attention: bool = False  # Whether attention's output is saved by this forward, or was for this recompute.
    keeps_output: bool = False  # The same for the output of the stage's last matmul.
    # The FP8 weight-transpose cache: the first micro-batch's backward fills it, and the last frees it.
    transpose_cache: Literal["fills", "reads", "frees"] | None = None

    @property
    def differentiates(self) -> bool:
        """Whether the use yields a gradient for each of its stage's trained weights."""
        return self.phase in ("backward", "loss")


_use = functools.lru_cache(maxsize=1 << 14)(Use)  # The planner lists the same uses many times.


class SelectiveRecompute(NamedTuple):
    """Selective activation checkpointing: what is saved, and not recomputed."""

    attention_stages: frozenset[int] = frozenset()  # They save attention's output,
    output_stages: frozenset[int] = frozenset()  # these the output of their last matmul,
    blocks: frozenset[int] = frozenset()  # and these all their activations.

    def of(self, stage: int) -> tuple[bool, bool]:
        """`keeps_attention` and `keeps_output`, for the stage's forward and its recompute."""
        return stage in self.attention_stages, stage in self.output_stages


FULL_RECOMPUTE = SelectiveRecompute()


def _repeat(legs: list[list[Use]], micro_batches: int, by_block: bool) -> list[Use]:
    """Repeats the legs for each micro-batch. A leg is one micro-batch's way through one block, in one direction."""
    batches = range(micro_batches)
    if by_block:
        order = [(leg, batch) for leg in legs for batch in batches]
    else:
        order = [(leg, batch) for batch in batches for leg in legs]
    return [
        _use(x.stage, batch, x.phase, x.keeps, x.passes_on, x.keeps_attention, x.keeps_output)
        for leg, batch in order
        for x in leg
    ]


def _keeps(model_graph: ModelGraph, stage: int) -> Literal["nothing", "activations"]:
    return "activations" if stage >= model_graph.first_trained else "nothing"


def _forward(model_graph: ModelGraph, block: list[int], recompute: bool, saved: SelectiveRecompute) -> list[Use]:
    if recompute and block[-1] >= model_graph.first_trained:
        return [_use(x, 0, "forward", "inputs" if x == block[0] else "nothing", True, *saved.of(x)) for x in block]
    return [_use(stage, 0, "forward", _keeps(model_graph, stage)) for stage in block]


def _backward(model_graph: ModelGraph, block: list[int], recompute: bool, saved: SelectiveRecompute) -> list[Use]:
    last = max(stage for stage in block if model_graph.stages[stage].saves or stage == block[0])
    recomputes = [_use(x, 0, "recompute", _keeps(model_graph, x), x < last, *saved.of(x)) for x in block if x <= last]
    backwards = [_use(stage, 0, "backward") for stage in reversed(block) if stage >= model_graph.first_trained]
    return recomputes + backwards if recompute else backwards


def training_uses(
    model_graph: ModelGraph,
    micro_batches: int,
    recompute: bool,
    by_block: bool = False,
    selective: SelectiveRecompute = FULL_RECOMPUTE,
) -> list[Use]:
    """The uses of a training step. With `recompute`, it saves only each block's input: activation checkpointing.

    `by_block` takes all micro-batches through a block before the next, so that one arrival serves them all. Backward
    ends at the first stage that is trained, and those before it keep nothing.
    """
    embedding, *_, (head,) = model_graph.blocks
    layers = {
        number: (model_graph, block, recompute and number not in selective.blocks, selective)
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
    """Makes the backwards of several micro-batches share the transposes of FP8 weights."""
    ends: dict[int, Literal["fills", "frees"]] = {0: "fills", uses[-1].micro_batch: "frees"}
    return [replace(x, transpose_cache=ends.get(x.micro_batch, "reads")) if x.phase == "backward" else x for x in uses]


def evaluation_uses(model_graph: ModelGraph, micro_batches: int = 1) -> list[Use]:
    """The uses of an evaluation: forward only, block by block."""
    *blocks, (head,) = model_graph.blocks
    legs = [[Use(stage, 0, "forward") for stage in block] for block in blocks]
    return _repeat([*legs, [Use(head, 0, "eval_loss", passes_on=False)]], micro_batches, by_block=True)
