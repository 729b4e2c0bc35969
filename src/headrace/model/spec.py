"""A model as its family describes it: an embedding, blocks of parts, a head, and perhaps a layer for MTP."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from headrace.model.part import Block, require
from headrace.model.parts.embedding import Embedding
from headrace.model.parts.experts import Experts
from headrace.model.parts.head import Head
from headrace.model.parts.router import Router
from headrace.model.tuning import Tuning


class Mtp(NamedTuple):
    """The layer for multi-token prediction. It has the number after the last block's."""

    block: Block
    head: Head
    counted_in: str = "num_nextn_predict_layers"  # the setting that says how many such layers the model has


@dataclass(frozen=True, kw_only=True)
class Spec:
    config: Any  # that of transformers
    hidden_size: int
    init_std: float
    embedding: Embedding
    blocks: tuple[Block, ...]
    head: Head
    mtp: Mtp | None = None
    centred_norms: bool = False  # They scale by 1 + their gain.
    either_orientation: bool = False  # Fused experts are published as [E, in, out], and also load as [E, out, in].
    mtp_loss_weight: float = 0.0  # With one, this run trains that layer.
    tuning: Tuning = Tuning()

    def __post_init__(self) -> None:
        require({"Sizes must be positive": min(self.vocab_size, self.hidden_size, self.layers) > 0})
        # The step's counts are one table, and the token exchange has one budget.
        shapes = {(router.experts, router.rule.top_k) for router in self.routers.values()}
        require({"All routed layers must have as many experts, and choose as many": len(shapes) <= 1})

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @property
    def streams(self) -> int:
        """Of the residual, which is [T, streams * H] between blocks."""
        return self.embedding.streams

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def mtp_depth(self) -> int:
        """The MTP layers that the config states."""
        return (getattr(self.config, self.mtp.counted_in, None) or 0) if self.mtp else 0

    @property
    def trained_blocks(self) -> tuple[Block, ...]:
        return (*self.blocks, self.mtp.block) if self.mtp and self.mtp_loss_weight else self.blocks

    @cached_property
    def routers(self) -> dict[int, Router]:
        """By their layers."""
        return {n: part for n, block in enumerate(self.trained_blocks) for part in block if isinstance(part, Router)}

    @property
    def experts(self) -> int:
        """0 in a model without any."""
        return next((router.experts for router in self.routers.values()), 0)

    @property
    def top_k(self) -> int:
        return next((router.rule.top_k for router in self.routers.values()), 0)

    @property
    def interleaves_experts(self) -> bool:
        """Whether the rows of gate and up alternate."""
        return any(isinstance(part, Experts) and part.activation.interleaved for block in self.blocks for part in block)
