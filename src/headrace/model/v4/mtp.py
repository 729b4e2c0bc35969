"""The start of V4's MTP block. It takes the main model's streams before they are collapsed, and keeps them apart."""

import torch

from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights, by_role
from headrace.model.v4.graph import Graph
from headrace.model.v4.spec import V4Spec


class MtpProjection:
    """Each stream is normed and projected, and gains the same projection of the following token's embedding."""

    def __init__(self, spec: V4Spec) -> None:
        self.spec, size, layer = spec, spec.hidden_size, spec.layers
        self.weights = by_role(
            Weight("mtp_embedding_norm", layer, (size,), "ones"),
            Weight("mtp_hidden_norm", layer, (size,), "ones"),
            Weight("mtp_embedding_projection", layer, (size, size), chain="dense"),
            Weight("mtp_hidden_projection", layer, (size, size), chain="dense"),
        )

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        graph, size, eps = Graph(self.weights, weights, {}), self.spec.hidden_size, self.spec.norm_eps
        streams, following = inputs = [flow[name].detach().requires_grad_() for name in ("hidden", "following")]
        with torch.set_grad_enabled(tape.saving):
            state = graph.project("mtp_hidden_projection", graph.norm("mtp_hidden_norm", streams.view(-1, size), eps))
            token = graph.project("mtp_embedding_projection", graph.norm("mtp_embedding_norm", following, eps))
            joined = (state.view(len(token), -1, size) + token[:, None]).flatten(1)
        tape.saved = (graph,)
        return {**flow, "hidden": graph.close(inputs, joined)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dstreams, dfollowing = tape.saved[0].backward(weights, gradients, dflow["hidden"])
        return {**dflow, "hidden": dstreams, "following": dfollowing}
