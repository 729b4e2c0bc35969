"""A model as its family describes it: an embedding, blocks of parts, a head, and perhaps a layer for MTP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from headrace.base.images import ImageLoad, Vision
from headrace.model.core.lora import Lora
from headrace.model.core.part import Block, require
from headrace.model.core.weight import Adapter, AdapterShape, TokenRows, Weight
from headrace.model.parts.deepstack import with_deepstack
from headrace.model.parts.embedding import Embedding
from headrace.model.parts.experts import Experts
from headrace.model.parts.head import Head
from headrace.model.parts.router import Router


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The choice of which weights a run trains, and by what means."""

    frozen_sections: frozenset[str] = frozenset()
    frozen_layers: frozenset[int] = frozenset()
    muon: bool = False  # for the weights that suit it

    # Under LoRA:
    adapters: Mapping[str, AdapterShape] | None = None  # Those of a stored adapter, by the names of their weights.
    embedding_tokens: tuple[int, ...] = ()  # Their rows are trained. A tied head shares them.
    head_tokens: tuple[int, ...] = ()
    unties: bool = False  # The source's head is its embedding. An adapter changes only the head, so the run has both.

    def freezes(self, weight: Weight) -> bool:
        return weight.section in self.frozen_sections or weight.layer in self.frozen_layers

    def adapter_of(self, weight: Weight, lora: Lora) -> Adapter | None:
        if self.adapters is not None:
            shape = self.adapters.get(weight.name)
        else:
            shape = AdapterShape(lora.rank, lora.alpha) if weight.adaptable and weight.section in lora.targets else None
        return Adapter.of(weight, shape, lora.dropout) if shape else None

    def rows_of(self, weight: Weight) -> TokenRows | None:
        if self.unties and weight.role == "head":  # PEFT keeps their rows tied.
            return self.rows_of(replace(weight, role="embedding"))
        tokens = {"embedding": self.embedding_tokens, "head": self.head_tokens}.get(weight.role)
        return TokenRows.of(weight, tokens) if tokens else None


class Mtp(NamedTuple):
    """The layer for multi-token prediction. It has the number after the last block's."""

    block: Block
    head: Head
    counted_in: str = "num_nextn_predict_layers"  # the setting that says how many such layers the model has


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A model's architecture, as a family reads it from the config, and what the run trains of it."""

    config: Any  # that of transformers
    hidden_size: int
    init_std: float
    embedding: Embedding
    blocks: tuple[Block, ...]
    head: Head
    mtp: Mtp | None = None
    vision: Vision | None = None  # Without it, the model takes no images.
    centred_norms: bool = False  # Zero-centred RMSNorm: it scales by 1 + its weight.
    either_orientation: bool = False  # Fused experts are published as [E, in, out], and also load as [E, out, in].
    mtp_loss_weight: float = 0.0  # With one, this run trains that layer.
    tuning: Tuning = Tuning()
    images: ImageLoad | None = None  # With it, this run loads the tower.

    def __post_init__(self) -> None:
        require({"Sizes must be positive": min(self.vocab_size, self.hidden_size, self.layers) > 0})
        # The step's counts are one table, and the token dispatcher has one capacity.
        shapes = {(router.experts, router.config.top_k) for router in self.routers.values()}
        require({"All routed layers must have as many experts, and choose as many": len(shapes) <= 1})

    def with_vision(self, vision: Vision | None) -> "Spec":
        """The spec of this text model behind a tower."""
        if vision is None:
            return self
        return replace(self, vision=vision, blocks=with_deepstack(self.blocks, vision.deepstack_layers))

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @property
    def hc_mult(self) -> int:
        """The number of residual streams. The residual is [T, hc_mult * H] between blocks."""
        return self.embedding.hc_mult

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def mtp_depth(self) -> int:
        """The number of MTP layers that the config states."""
        return (getattr(self.config, self.mtp.counted_in, None) or 0) if self.mtp else 0

    @property
    def trained_blocks(self) -> tuple[Block, ...]:
        return (*self.blocks, self.mtp.block) if self.mtp and self.mtp_loss_weight else self.blocks

    @cached_property
    def routers(self) -> dict[int, Router]:
        """The routers, by layer."""
        return {n: part for n, block in enumerate(self.trained_blocks) for part in block if isinstance(part, Router)}

    @property
    def experts(self) -> int:
        """The number of routed experts in a layer; 0 in a dense model."""
        return next((router.experts for router in self.routers.values()), 0)

    @property
    def top_k(self) -> int:
        return next((router.config.top_k for router in self.routers.values()), 0)

    @property
    def interleaves_experts(self) -> bool:
        """True if the rows of the experts' gate and up projections alternate."""
        return any(isinstance(part, Experts) and part.activation.interleaved for block in self.blocks for part in block)
