"""The description of a model's tensors. What any other code needs to know of a weight, the weight says."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from headrace.base.matrices import Band, Matrices
from headrace.base.quant_formats import Fp8Recipe, QuantSpec

Kind = Literal[
    "matrix",  # [out, in], which every token is multiplied by
    "experts",  # [E, out, in]
    "table",  # [vocabulary, H]
    "ngrams",  # [rows, width], of which a token only looks a few up
    "vector",  # It acts on each channel apart: a norm, a bias, a depthwise convolution.
    "buffer",  # No gradient moves it.
]
Init = Literal[
    "normal",
    "uniform",  # within 1 / sqrt(columns)
    "ones",
    "zeros",
    "experts",  # A hash router's table. Each row names different experts.
    "A_log",  # the logarithms of decay rates from 1 to 16
    "dt_bias",  # Their softplus lies from 0.001 to 0.1.
]
Section = Literal["attention", "experts", "mlp", "router", "embedding", "head"]  # as the options name them


@dataclass(frozen=True)
class Weight:
    """The description of one parameter or buffer. Stages that name equal weights share one."""

    role: str
    layer: int | None
    shape: tuple[int, ...]
    kind: Kind
    init: Init = "normal"
    parts: tuple[int, ...] = ()  # Rows of the projections that are stacked in it, or in each of its experts.
    bands: tuple[Band, ...] = ()  # Its logical matrices, where those are not its `parts`.
    zero_row: int | None = None
    constants: tuple[int, ...] = ()  # A buffer's values, where the config gives them.
    chain: Literal["dense", "fc1", "fc2"] | None = None  # It is prefetched in this one. None stays whole on each rank.
    decays: bool = False
    dtype: Literal["float32", "int64"] | None = None  # for a buffer that is not held in the run's precision
    groups: int = 1  # A block-diagonal matrix: each group of its rows takes its own group of the input's columns.
    transposed: bool = False  # The experts are stored as [E, in, out].
    section: Section | None = None
    adaptable: bool = False  # Whether LoRA gives it an adapter, where its section is a target.
    quantizable: bool = True  # If not, it is stored and multiplied in the run's precision, as servers hold it.
    one_module: bool = False  # Its parts are one module in transformers, and so share an adapter.
    is_norm_weight: bool = False
    centred: bool = False  # A zero-centred norm weight: stages are handed 1 + its value, in fp32.

    # `build_model` sets these for the run, in one pass. A part itself freezes only what can have no gradient.
    frozen: bool = False  # It gets no gradient buffer, and has no optimizer state.
    muon: bool = False  # Muon updates it, and not AdamW.
    quant: QuantSpec | None = None  # the quantised format in which it is stored and moved
    matmul: Fp8Recipe | None = None  # where its matmuls take FP8 operands
    sampled: bool = False  # It is a sampler's, whose stages are handed it as it is stored.
    adapter: "Adapter | None" = None
    token_rows: "TokenRows | None" = None

    @property
    def name(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def additions(self) -> tuple["Weight", ...]:
        """The weights that LoRA trains in this one's place."""
        factors = (self.adapter.a, self.adapter.b) if self.adapter else ()
        return (*factors, self.token_rows.weight) if self.token_rows else factors

    @property
    def own_token_rows(self) -> "TokenRows | None":
        """The trained token rows, or None, also for a head that shares the embedding's."""
        return self.token_rows if self.token_rows and self.token_rows.weight.role == f"{self.role}_rows" else None

    @property
    def sides(self) -> tuple[tuple[int, ...], int]:
        """The output sizes of the projections that each take their own adapter, and their common input size."""
        height, width = self.shape[:-3:-1] if self.transposed else self.shape[-2:]
        separate = self.parts and self.kind != "experts" and not self.one_module
        return (self.parts if separate else (height,)), width

    @property
    def needs_input(self) -> bool:
        """True if backward needs the activation that the weight was multiplied by."""
        return self.adapter is not None or not self.frozen

    @property
    def saves_fp8_input(self) -> bool:
        """True if the weight's gradient takes the FP8 input of forward's GEMM, so that a stage may save that."""
        return self.matmul == "fp8" and not self.frozen

    @property
    def in_4_bits(self) -> bool:
        """True if uses find the weight as 4-bit codes, in its `stored_entries`."""
        return self.quant is not None and self.quant.direct and self.quant.format.bits == 4

    @property
    def shares_transpose(self) -> bool:
        """True if backward transposes FP8 qdata that lasts for the step, so that micro-batches may share the result."""
        return self.quant is not None and self.quant.direct and not (self.transposed or self.in_4_bits)

    @property
    def is_projection(self) -> bool:
        """True for a layer's large matrices, which are the ones that may be quantised."""
        return self.kind in ("matrix", "experts") and self.chain is not None and self.quantizable

    @property
    def hosted(self) -> bool:
        """True for a frozen n-gram table. It stays whole in pinned host memory, where its stage reads it."""
        return self.kind == "ngrams" and self.frozen

    @property
    def suits_muon(self) -> bool:
        """True for the matrices between the embedding and the head, except routers. A single row is a vector."""
        return self.kind in ("matrix", "experts") and self.role != "router" and min(self.shape[-2:]) > 1

    @property
    def matrices(self) -> Matrices:
        """The logical matrices of a weight that suits Muon."""
        outputs, inputs = self.shape[:-3:-1] if self.transposed else self.shape[-2:]
        sizes = self.parts or (outputs // self.groups,) * self.groups
        matrices = Matrices(self.bands or (Band(sizes),), inputs, self.transposed)
        assert matrices.outputs == outputs, f"The bands of {self.name} do not cover its {outputs} outputs."
        return matrices


def matrix(role: str, layer: int | None, outputs: int | tuple[int, ...], inputs: int, **more: Any) -> Weight:
    """A linear layer's weight, by default in the dense chain. Several `outputs` are stacked projections."""
    rows, parts = (outputs, ()) if isinstance(outputs, int) else (sum(outputs), outputs)
    return replace(Weight(role, layer, (rows, inputs), "matrix", parts=parts, chain="dense", decays=True), **more)


def norm_weight(role: str, layer: int | None, size: int) -> Weight:
    """An RMSNorm's weight."""
    return Weight(role, layer, (size,), "vector", "ones", is_norm_weight=True)


def bias(of: Weight) -> Weight:
    return Weight(f"{of.role}_bias", of.layer, of.shape[:1], "vector", "zeros", of.parts)


class AdapterShape(NamedTuple):
    rank: int
    alpha: float
    skipped: tuple[int, ...] = ()  # those projections of a stack that have no adapter


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter: two low-rank weights beside a frozen one, which together stand for W + scale * B @ A.

    Each projection that is stacked in a matrix has its own A and B. An expert's gate and up share an A. A and B of
    transposed experts keep their shapes, so those gain the transpose of B @ A.
    """

    a: Weight
    b: Weight
    rank: int
    alpha: float
    skipped: tuple[int, ...]
    dropout: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @classmethod
    def of(cls, base: Weight, shape: AdapterShape, dropout: float) -> "Adapter":
        experts = base.shape[:-2]
        heights, width = base.sides
        rank = shape.rank
        parts = tuple(height for number, height in enumerate(heights) if number not in shape.skipped)
        ranks = (rank,) * len(parts)
        shared: dict[str, Any] = {"kind": base.kind, "chain": base.chain if experts else None, "decays": True}
        a = Weight(f"{base.role}_a", base.layer, (*experts, sum(ranks), width), init="uniform", parts=ranks, **shared)
        b = Weight(f"{base.role}_b", base.layer, (*experts, sum(parts), rank), init="zeros", parts=parts, **shared)
        return cls(a, b, rank, shape.alpha, shape.skipped, 0.0 if experts else dropout)


@dataclass(frozen=True)
class TokenRows:
    """Trainable token rows: a small weight that replaces some rows of a frozen embedding or head.

    It has no weight decay, which would wear away what those rows had learnt.
    """

    weight: Weight
    tokens: tuple[int, ...]

    @classmethod
    def of(cls, table: Weight, tokens: tuple[int, ...]) -> "TokenRows":
        return cls(Weight(f"{table.role}_rows", None, (len(tokens), table.shape[1]), "matrix"), tokens)
