from types import SimpleNamespace

import pytest
import torch

from headrace.model.build import _for_the_run
from headrace.model.core.autograd_stage import AutogradStage
from headrace.model.core.lora import Lora
from headrace.model.core.quant import QuantPolicy
from headrace.model.core.stage import Gradient, Tape
from headrace.model.core.weight import bias, matrix, norm_weight
from headrace.model.spec import Tuning


class Stage(AutogradStage):
    inputs = ("hidden", "extra")
    cost = None

    def compute(self, call, hidden, extra):
        act = call.project("a", hidden).tanh() * extra * call.batch.positions
        return call.project("b", act * call.vector("g"))


@pytest.mark.parametrize("lora", [None, Lora(2, 6, ("mlp",))])
def test_backward_uses_the_weights_it_is_handed_and_not_those_of_the_forward(lora):
    def function(weights, hidden, extra):
        a = weights["a"] + 3 * weights["a_b"] @ weights["a_a"] if lora else weights["a"]
        act = (hidden @ a.T + weights["a_bias"]).tanh() * extra * batch.positions
        return (act * weights["g"]) @ torch.block_diag(*weights["b"].chunk(2)).T

    torch.manual_seed(0)
    a = matrix("a", 0, 6, 4, adaptable=True, section="mlp")
    stage = Stage(a, bias(a), norm_weight("g", 0, 6), matrix("b", 0, 4, 3, groups=2))
    stage.revise(lambda weight: _for_the_run(weight, Tuning(), lora, QuantPolicy()))
    weights = {role: torch.randn(weight.shape) for role, weight in stage.weights.items()}
    hidden = torch.randn(5, 4)
    extra = torch.randn(5, 6)
    dhidden = torch.randn(5, 4)
    dextra = torch.randn(5, 6)
    batch = SimpleNamespace(positions=torch.arange(5)[:, None])
    result, vjp = torch.func.vjp(function, weights, hidden, extra)
    expected = vjp(dhidden)

    first = {role: weight.clone() for role, weight in weights.items()}
    tape = Tape(saving=True)
    flow = stage.forward(first, {"hidden": hidden, "extra": extra}, batch, tape, None)
    for weight in first.values():
        weight.fill_(torch.nan)
    added, *written = [role for role, weight in stage.weights.items() if not weight.frozen]
    gradients = {role: Gradient(torch.full_like(weights[role], torch.nan), False) for role in written}
    gradients[added] = Gradient(torch.ones_like(weights[added]), True)
    dflow = stage.backward(weights, gradients, {"hidden": dhidden, "extra": dextra}, batch, tape)

    assert gradients.keys() == ({"a_a", "a_b"} if lora else {"a", "a_bias", "g", "b"})
    torch.testing.assert_close(flow["hidden"], result)
    for role, gradient in gradients.items():
        torch.testing.assert_close(gradient.buffer, expected[0][role] + (role == added))
    torch.testing.assert_close(dflow, {"hidden": expected[1], "extra": expected[2] + dextra})
