"""The model graph: a model as the schedule sees it, a list of stages with the shapes of their weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from headrace.base.matrices import Matrices
from headrace.base.quant_formats import QuantSpec

Chain = Literal["dense", "fc1", "fc2"]


@dataclass(frozen=True)
class WeightNode:
    """A weight's name, shape and prefetch chain, without its values."""

    name: str
    shape: tuple[int, ...]  # Of the logical weight. In the chains fc1 and fc2, the first axis is the experts.
    chain: Chain | None  # None for what stays whole on every rank: norms, biases and routers.
    frozen: bool = False
    dtype: str | None = None  # where it is not the run's
    quant: QuantSpec | None = None  # The quantised form in which it is stored and gathered.
    decays: bool = False
    muon: Matrices | None = None  # Its logical matrices, if Muon updates it.
    hosted: bool = False  # It is frozen and in no chain, and its uses read it in host memory.
    looked_up: bool = False  # It is frozen, and its uses read only a few of its rows.

    @property
    def quantized(self) -> bool:
        return self.quant is not None

    @property
    def dequantizes(self) -> bool:
        """Whether the weight is dequantised into a chain's buffer before a use reads it."""
        return self.quant is not None and not self.quant.direct

    def room(self, elements: int) -> int:
        """The values of a chain's buffer that so many of its elements take. A value has at least two bytes."""
        if self.quant is None or self.dequantizes:
            return elements
        return -(-max(extent.stop for extent in self.quant.packed(elements).values()) // 2)

    @property
    def is_expert(self) -> bool:
        return self.chain in ("fc1", "fc2")


@dataclass(frozen=True)
class StageNode:
    """A stage's name, block and weights, without its code."""

    name: str
    block: int  # The embedding is block 0, and the head is the last. Both are blocks of one stage.
    weights: tuple[WeightNode, ...] = ()
    exchanges: Literal["ep", "cp"] | None = None  # The ranks among which it sends tokens.
    saves: bool = True  # Whether its backward needs activations, which recompute then has to bring back.

    @property
    def kind(self) -> str:
        return self.name.removesuffix(f" {self.block - 1}")

    @property
    def trained(self) -> list[WeightNode]:
        return [weight for weight in self.weights if not weight.frozen]


@dataclass(frozen=True)
class ModelGraph:
    """The stages of a model in forward order, from the embedding to the head."""

    stages: tuple[StageNode, ...]
    slices: int = 1  # The widest stages take a micro-batch in this many slices, to save memory.

    @cached_property
    def weights(self) -> dict[str, WeightNode]:
        return {weight.name: weight for stage in self.stages for weight in stage.weights}

    @cached_property
    def trained(self) -> dict[str, WeightNode]:
        return {name: weight for name, weight in self.weights.items() if not weight.frozen}

    @cached_property
    def first_trained(self) -> int:
        """The stage at which backward ends."""
        return next((index for index, stage in enumerate(self.stages) if stage.trained), len(self.stages) - 1)

    @property
    def backward_layers(self) -> range:
        """The blocks between the embedding and the head that backward reaches."""
        return range(max(self.stages[self.first_trained].block, 1), len(self.blocks) - 1)

    @cached_property
    def blocks(self) -> list[list[int]]:
        """The indices of each block's stages."""
        blocks: dict[int, list[int]] = {}
        for index, stage in enumerate(self.stages):
            blocks.setdefault(stage.block, []).append(index)
        return list(blocks.values())
