"""The feed-forward parts that every token takes: a dense layer's MLP, and a shared expert."""

from dataclasses import dataclass, replace

from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.swiglu import Activation, SwiGLU
from headrace.model.core.autograd_stage import AutogradStage, Call
from headrace.model.core.costs import Sizes, matmul_cost
from headrace.model.core.part import Part, Site, require
from headrace.model.core.stage import Stage
from headrace.model.core.weight import Weight, matrix, norm_weight

_NOTHING = Work()


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    """A dense MLP, with its own norm and residual connection."""

    width: int
    eps: float
    activation: Activation = Activation()
    scale: float = 1.0  # of its result
    one_module: bool = False  # for gate and up, in transformers
    post_norm: bool = False  # of its result, before that joins the residual stream
    bare: bool = False  # Other parts stand for its norm and its residual connection.

    section = "mlp"

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    def stages(self, site: Site) -> list[Stage]:
        return [MlpStage(self, site)]


@dataclass(frozen=True, kw_only=True)
class SharedExpert(Part):
    width: int
    activation: Activation = Activation()
    scale: float = 1.0  # of its result
    gated: bool = False  # by a sigmoid for each token
    adds: bool = True  # to "hidden". Otherwise it starts that, without a scale.
    one_module: bool = False  # for gate and up, in transformers

    section = "mlp"

    def __post_init__(self) -> None:
        require({"Sizes must be positive": self.width >= 0})

    @property
    def reads(self) -> tuple[str, ...]:
        return ("hidden", "normed") if self.adds else ("normed",)

    def stages(self, site: Site) -> list[Stage]:
        return [SharedExpertStage(self, site)]


def projections(
    prefix: str, site: Site, width: int, activation: Activation, one_module: bool = False
) -> tuple[Weight, Weight]:
    widths = (width,) * activation.inputs
    adaptable = width > 0
    return (
        matrix(f"{prefix}_fc1", site.layer, widths, site.hidden_size, adaptable=adaptable, one_module=one_module),
        matrix(f"{prefix}_fc2", site.layer, site.hidden_size, width, adaptable=adaptable),
    )


def feed_forward(call: Call, prefix: str, x: Tensor, activation: Activation) -> Tensor:
    return call.project(f"{prefix}_fc2", SwiGLU.apply(call.project(f"{prefix}_fc1", x), activation))


def feed_forward_cost(stage: Stage, prefix: str, sizes: Sizes, kept: int, more: Work = _NOTHING) -> StageCost:
    """The cost of an MLP that saves `kept` tensors of the residual's size. `more` is other work, in each direction."""
    fc1 = stage.weights[f"{prefix}_fc1"]
    fc2 = stage.weights[f"{prefix}_fc2"]
    hidden = sizes.hidden
    gate_up = sizes.of(fc1.shape[0])
    act = sizes.of(fc2.shape[1])
    held = act if fc2.needs_input else 0  # Backward frees it before it makes the gradient of `gate_up`.
    matmuls = matmul_cost(stage.weights.values(), sizes)
    forward = Work(traffic=5 * hidden + gate_up + act, kernels=6, transient=2 * hidden)
    backward = Work(traffic=6 * hidden + 2 * gate_up + act, kernels=12, transient=2 * hidden + gate_up + act - held)
    saved = kept * hidden + gate_up + held
    return StageCost(matmuls.forward + forward + more, matmuls.backward + backward + more, saved=saved)


class MlpStage(AutogradStage):
    kind = "mlp"
    sliceable = True

    def __init__(self, part: Mlp, site: Site) -> None:
        self.part = part
        norms = ("mlp_norm", "mlp_post_norm") if part.post_norm else () if part.bare else ("mlp_norm",)
        super().__init__(
            *(norm_weight(role, site.layer, site.hidden_size) for role in norms),
            *projections("dense", site, part.width, part.activation, part.one_module),
        )

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        (hidden,) = inputs
        part = self.part
        if part.bare:
            return feed_forward(call, "dense", hidden, part.activation)
        y = feed_forward(call, "dense", call.norm("mlp_norm", hidden, part.eps), part.activation)
        if part.post_norm:
            y = call.norm("mlp_post_norm", y, part.eps)
        return hidden.add(y, alpha=part.scale)

    def cost(self, sizes: Sizes) -> StageCost:
        kept = (not self.part.bare) + self.weights["dense_fc1"].needs_input + self.part.post_norm
        more = Work(traffic=3 * sizes.hidden, kernels=3) if self.part.post_norm else _NOTHING
        return feed_forward_cost(self, "dense", sizes, kept, more)


class SharedExpertStage(AutogradStage):
    kind = "shared expert"
    sliceable = True

    def __init__(self, part: SharedExpert, site: Site) -> None:
        self.part = part
        self.inputs = part.reads
        weights = list(projections("shared", site, part.width, part.activation, part.one_module))
        if part.gated:
            weights.append(matrix("shared_gate", site.layer, 1, site.hidden_size, chain=None))
        super().__init__(*weights)

    def compute(self, call: Call, *inputs: Tensor) -> Tensor:
        part = self.part
        hidden = inputs[0]
        x = inputs[-1]
        if part.gated and not part.adds:  # The gate scales FC2's input, which is narrower than its output.
            act = SwiGLU.apply(call.project("shared_fc1", x), part.activation)
            return call.project("shared_fc2", act * call.project("shared_gate", x).sigmoid())
        y = feed_forward(call, "shared", x, part.activation)
        if not part.adds:
            return y
        if part.gated:
            return hidden.addcmul(y, call.project("shared_gate", x).sigmoid(), value=part.scale)
        return hidden.add(y, alpha=part.scale)

    def cost(self, sizes: Sizes) -> StageCost:
        part = self.part
        cost = feed_forward_cost(self, "shared", sizes, kept=1 + (part.gated and part.adds))
        return replace(cost, saved=cost.saved + sizes.of(part.width)) if part.gated and not part.adds else cost
