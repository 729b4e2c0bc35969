"""The arithmetic that training a token needs. What is recomputed does not count."""

from headrace.model.build import Model
from headrace.model.spec import Spec


def weight_flops(model: Model) -> float:
    """6 x active parameters, without the input embedding. A frozen one has no gradient, and so counts 4 times."""
    spec = model.spec
    used = [*model.head.weights.values(), *(weight for stage in model.stages[1:] for weight in stage.weights.values())]
    return sum(
        (4 if weight.frozen else 6) * weight.size * (spec.top_k / spec.experts if len(weight.shape) == 3 else 1)
        for weight in used
    )


def attention_flops(spec: Spec, context: float) -> float:
    """Of causal attention over documents of length `context`."""
    width = spec.heads * (spec.head_dim + (spec.latent.value_dim if spec.latent else spec.head_dim)) / 2
    reaches = [min(window or context, context) for window in spec.windows[: spec.layers]]
    return 6 * width * sum(reach * (2 - reach / context) for reach in reaches)


def flops_per_token(model: Model, context: float) -> float:
    return weight_flops(model) + attention_flops(model.spec, context)
