"""The feed-forward parts that every token takes: a dense layer's MLP, and a shared expert."""

from dataclasses import dataclass

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.swiglu import Activation, SwiGLU
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Section, Weight, matrix, norm_weight

_NOTHING = Work()


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    """With its own norm and residual."""

    width: int
    eps: float
    activation: Activation = Activation()
    scale: float = 1.0  # of its result
    one_module: bool = False  # for gate and up, in transformers

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    @property
    def section(self) -> Section:
        return "mlp"

    def stages(self, site: Site) -> list[Stage]:
        return [MlpStage(self, site)]


@dataclass(frozen=True, kw_only=True)
class SharedExpert(Part):
    width: int
    activation: Activation = Activation()
    scale: float = 1.0  # of its result
    gated: bool = False  # by a sigmoid for each token
    adds: bool = True  # to "hidden". Otherwise it starts that, with neither gate nor scale.
    one_module: bool = False  # for gate and up, in transformers

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", "normed") if self.adds else ("normed",)

    @property
    def section(self) -> Section:
        return "mlp"

    def stages(self, site: Site) -> list[Stage]:
        return [SharedExpertStage(self, site)]


def projections(
    prefix: str, site: Site, width: int, activation: Activation, one_module: bool = False
) -> tuple[Weight, Weight]:
    widths, adaptable = (width,) * activation.inputs, width > 0
    return (
        matrix(f"{prefix}_fc1", site.layer, widths, site.hidden_size, adaptable=adaptable, one_module=one_module),
        matrix(f"{prefix}_fc2", site.layer, site.hidden_size, width, adaptable=adaptable),
    )


def feed_forward(call: Call, prefix: str, x: Tensor, activation: Activation) -> Tensor:
    return call.project(f"{prefix}_fc2", SwiGLU.apply(call.project(f"{prefix}_fc1", x), activation))


def feed_forward_cost(stage: Stage, prefix: str, sizes: Sizes, kept: int, more: Work = _NOTHING) -> StageCost:
    """`kept` counts the tensors of the residual's size that it saves. `more` is other work, in each direction."""
    fc1, fc2 = stage.weights[f"{prefix}_fc1"], stage.weights[f"{prefix}_fc2"]
    hidden, wide, narrow = sizes.hidden, sizes.of(fc1.shape[0]), sizes.of(fc2.shape[1])
    held = narrow if fc2.needs_input else 0  # Backward frees it before it makes the gradient of `wide`.
    products = matmul_cost(stage.weights.values(), sizes)
    forward = Work(traffic=5 * hidden + wide + narrow, kernels=6, transient=2 * hidden)
    backward = Work(traffic=6 * hidden + 2 * wide + narrow, kernels=12, transient=2 * hidden + wide + narrow - held)
    saved = kept * hidden + wide + held
    return StageCost(products.forward + forward + more, products.backward + backward + more, saved=saved)


class MlpStage(AutogradStage):
    kind, wide = "mlp", True

    def __init__(self, part: Mlp, site: Site) -> None:
        self.part = part
        norm = norm_weight("mlp_norm", site.layer, site.hidden_size)
        super().__init__(norm, *projections("dense", site, part.width, part.activation, part.one_module))

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        (hidden,) = inputs
        x = call.norm("mlp_norm", hidden, self.part.eps)
        return hidden.add(feed_forward(call, "dense", x, self.part.activation), alpha=self.part.scale)

    def cost(self, sizes: Sizes) -> StageCost:
        return feed_forward_cost(self, "dense", sizes, kept=1 + self.weights["dense_fc1"].needs_input)


class SharedExpertStage(AutogradStage):
    kind, wide = "shared expert", True

    def __init__(self, part: SharedExpert, site: Site) -> None:
        self.part, self.inputs = part, part.reads
        gate = matrix("shared_gate", site.layer, 1, site.hidden_size, chain=None)
        matrices = projections("shared", site, part.width, part.activation, part.one_module)
        super().__init__(*matrices, *[gate] * part.gated)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        part, hidden, x = self.part, inputs[0], inputs[-1]
        y = feed_forward(call, "shared", x, part.activation)
        if not part.adds:
            return y
        if part.gated:
            return hidden.addcmul(y, call.project("shared_gate", x).sigmoid(), value=part.scale)
        return hidden.add(y, alpha=part.scale)

    def cost(self, sizes: Sizes) -> StageCost:
        return feed_forward_cost(self, "shared", sizes, kept=1 + self.part.gated)
