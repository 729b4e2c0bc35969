"""The feed-forward stages that every token takes: a dense layer's MLP, and a shared expert."""

from torch import Tensor
from torch.nn.functional import linear

from headrace.kernels.autograd import RMSNorm, SwiGLU
from headrace.kernels.swiglu import Activation
from headrace.model.lora import declare
from headrace.model.plain import PlainStage
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Weight, Weights


def activation(spec: Spec) -> Activation:
    limit = None if spec.swiglu_limit is None else float(spec.swiglu_limit)
    return Activation(limit, slope=1.702, shift=1.0, interleaved=True) if spec.gpt_oss_experts else Activation(limit)


def _projections(prefix: str, layer: int, hidden_size: int, width: int) -> tuple[Weight, Weight]:
    return (
        Weight(f"{prefix}_fc1", layer, (2 * width, hidden_size), parts=(width, width), chain="dense"),
        Weight(f"{prefix}_fc2", layer, (hidden_size, width), chain="dense"),
    )


def dense_mlp(spec: Spec, layer: int, lora: Lora | None) -> PlainStage:
    def forward(weights: Weights, hidden: Tensor) -> Tensor:
        x = RMSNorm.apply(hidden, weights["mlp_norm"], spec.norm_eps)
        y = linear(SwiGLU.apply(linear(x, weights["dense_fc1"]), activation(spec)), weights["dense_fc2"])
        return hidden.add(y, alpha=spec.residual_scale)

    norm = Weight("mlp_norm", layer, (spec.hidden_size,), "ones")
    return PlainStage(declare(lora, norm, *_projections("dense", layer, spec.hidden_size, spec.dense_width)), forward)


def shared_expert(spec: Spec, layer: int, width: int, lora: Lora | None) -> PlainStage:
    def expert(weights: Weights, x: Tensor) -> Tensor:
        return linear(SwiGLU.apply(linear(x, weights["shared_fc1"]), activation(spec)), weights["shared_fc2"])

    def gate(weights: Weights, x: Tensor) -> Tensor:
        return linear(x, weights["shared_gate"]).sigmoid()

    def alone(weights: Weights, x: Tensor) -> Tensor:
        return expert(weights, x) * gate(weights, x) if spec.shared_expert_gate else expert(weights, x)

    def added(weights: Weights, hidden: Tensor, x: Tensor) -> Tensor:
        if spec.shared_expert_gate:
            return hidden.addcmul(expert(weights, x), gate(weights, x), value=spec.residual_scale)
        return hidden.add(expert(weights, x), alpha=spec.residual_scale)

    gates = [Weight("shared_gate", layer, (1, spec.hidden_size))] if spec.shared_expert_gate else []
    weights = declare(lora, *_projections("shared", layer, spec.hidden_size, width), *gates)
    if spec.streams > 1:
        return PlainStage(weights, alone, reads=("normed",))
    return PlainStage(weights, added, reads=("hidden", "normed"))
