import torch
from torch.nn.functional import linear

from headrace.model.plain import PlainStage
from headrace.model.stage import Gradient, Tape, Weight, by_role


def test_backward_uses_the_weights_it_is_handed_and_not_those_of_the_forward():
    def function(weights, hidden, extra):
        return linear(linear(hidden, weights["a"]).tanh() * extra, weights["b"][1:].T)

    torch.manual_seed(0)
    stage = PlainStage(by_role(Weight("a", 0, (3, 4)), Weight("b", 0, (4, 4))), function, ("hidden", "extra"))
    weights = {"a": torch.randn(3, 4), "b": torch.randn(4, 4)}
    hidden, extra, dhidden, dextra = torch.randn(5, 4), torch.randn(5, 3), torch.randn(5, 4), torch.randn(5, 3)
    expected = torch.func.vjp(function, weights, hidden, extra)[1](dhidden)

    first = {role: weight.clone() for role, weight in weights.items()}
    tape = Tape(saving=True)
    stage.forward(first, {"hidden": hidden, "extra": extra}, None, tape, None)
    for weight in first.values():
        weight.fill_(torch.nan)
    gradients = {"a": Gradient(torch.ones(3, 4), True), "b": Gradient(torch.full((4, 4), torch.nan), False)}
    dflow = stage.backward(weights, gradients, {"hidden": dhidden, "extra": dextra}, None, tape)

    torch.testing.assert_close(gradients["a"].buffer, expected[0]["a"] + 1)
    torch.testing.assert_close(gradients["b"].buffer, expected[0]["b"])
    torch.testing.assert_close(dflow, {"hidden": expected[1], "extra": expected[2] + dextra})
