"""The feed-forward parts that every token takes: a dense layer's MLP, and a shared expert."""

from dataclasses import dataclass

from torch import Tensor

from headrace.kernels.autograd import SwiGLU
from headrace.kernels.swiglu import Activation
from headrace.model.linear import cost_of_products
from headrace.model.part import Part, Site, require
from headrace.model.plain import Call, PlainStage
from headrace.model.sizes import Sizes
from headrace.model.stage import Stage
from headrace.model.weight import Weight, gain, matrix
from headrace.work import StageCost, Work


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    """With its own norm and residual."""

    width: int
    eps: float
    activation: Activation = Activation()

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    def stages(self, site: Site) -> list[Stage]:
        return [MlpStage(self, site)]


@dataclass(frozen=True, kw_only=True)
class SharedExpert(Part):
    width: int
    activation: Activation = Activation()
    gated: bool = False  # by a sigmoid for each token
    adds: bool = True  # to "hidden". Otherwise it starts that.

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", "normed") if self.adds else ("normed",)

    def stages(self, site: Site) -> list[Stage]:
        return [SharedExpertStage(self, site)]


def _projections(prefix: str, site: Site, width: int) -> tuple[Weight, Weight]:
    return (
        matrix(f"{prefix}_fc1", site.layer, (width, width), site.hidden_size),
        matrix(f"{prefix}_fc2", site.layer, site.hidden_size, width),
    )


def _feed_forward(call: Call, prefix: str, x: Tensor, activation: Activation) -> Tensor:
    return call.project(f"{prefix}_fc2", SwiGLU.apply(call.project(f"{prefix}_fc1", x), activation))


def _cost(stage: Stage, sizes: Sizes, width: int, frozen: bool, kept: int) -> StageCost:
    """`kept` counts the tensors of the residual's size that it saves."""
    hidden, narrow = sizes.hidden, sizes.of(width)
    products = cost_of_products(stage.weights.values(), sizes)
    backward = Work(
        traffic=6 * hidden + 5 * narrow,
        kernels=12,
        transient=2 * hidden + (3 if frozen else 2) * narrow,  # A saved one is freed first.
    )
    return StageCost(
        products.forward + Work(traffic=5 * hidden + 3 * narrow, kernels=6, transient=2 * hidden),
        products.backward + backward,
        saved=kept * hidden + (2 if frozen else 3) * narrow,
    )


class MlpStage(PlainStage):
    kind = "mlp"

    def __init__(self, part: Mlp, site: Site) -> None:
        self.part = part
        super().__init__(gain("mlp_norm", site.layer, site.hidden_size), *_projections("dense", site, part.width))

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        (hidden,) = inputs
        x = call.norm("mlp_norm", hidden, self.part.eps)
        return hidden + _feed_forward(call, "dense", x, self.part.activation)

    def cost(self, sizes: Sizes) -> StageCost:
        frozen = self.weights["dense_fc1"].frozen
        return _cost(self, sizes, self.part.width, frozen, kept=1 if frozen else 2)


class SharedExpertStage(PlainStage):
    kind = "shared expert"

    def __init__(self, part: SharedExpert, site: Site) -> None:
        self.part, self.inputs = part, part.reads
        gate = matrix("shared_gate", site.layer, 1, site.hidden_size, chain=None)
        super().__init__(*_projections("shared", site, part.width), *[gate] * part.gated)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        hidden, x = inputs[0], inputs[-1]
        y = _feed_forward(call, "shared", x, self.part.activation)
        if not self.part.gated:
            return hidden + y if self.part.adds else y
        gate = call.project("shared_gate", x).sigmoid()
        return hidden.addcmul(y, gate) if self.part.adds else y * gate

    def cost(self, sizes: Sizes) -> StageCost:
        return _cost(self, sizes, self.part.width, self.weights["shared_fc1"].frozen, kept=1 + self.part.gated)
