"""The feed-forward stages that every token takes: a dense layer's MLP, and a shared expert."""

from torch import Tensor
from torch.nn.functional import linear

from headrace.kernels.autograd import RMSNorm, SwiGLU
from headrace.model.lora import declare
from headrace.model.plain import PlainStage
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Weight, Weights


def _projections(prefix: str, layer: int, hidden_size: int, width: int) -> tuple[Weight, Weight]:
    return (
        Weight(f"{prefix}_fc1", layer, (2 * width, hidden_size), parts=(width, width), chain="dense"),
        Weight(f"{prefix}_fc2", layer, (hidden_size, width), chain="dense"),
    )


def dense_mlp(spec: Spec, layer: int, lora: Lora | None) -> PlainStage:
    def forward(weights: Weights, hidden: Tensor) -> Tensor:
        x = RMSNorm.apply(hidden, weights["mlp_norm"], spec.norm_eps)
        y = linear(SwiGLU.apply(linear(x, weights["dense_fc1"])), weights["dense_fc2"])
        return hidden.add(y, alpha=spec.residual_scale)

    norm = Weight("mlp_norm", layer, (spec.hidden_size,), "ones")
    return PlainStage(declare(lora, norm, *_projections("dense", layer, spec.hidden_size, spec.dense_width)), forward)


def shared_expert(spec: Spec, layer: int, width: int, lora: Lora | None) -> PlainStage:
    def forward(weights: Weights, hidden: Tensor, x: Tensor) -> Tensor:
        y = linear(SwiGLU.apply(linear(x, weights["shared_fc1"])), weights["shared_fc2"])
        return hidden.addcmul(y, linear(x, weights["shared_gate"]).sigmoid(), value=spec.residual_scale)

    gate = Weight("shared_gate", layer, (1, spec.hidden_size))
    weights = declare(lora, *_projections("shared", layer, spec.hidden_size, width), gate)
    return PlainStage(weights, forward, reads=("hidden", "normed"))
