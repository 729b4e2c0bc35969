"""How V4's blocks are put together, and the stages at which its streams begin and end."""

from dataclasses import dataclass

import torch

from headrace.model.build import Architecture
from headrace.model.embedding import Embedding
from headrace.model.head import Head
from headrace.model.mtp import MtpInput
from headrace.model.stage import Batch, Flow, Gradients, LossStage, Stage, Tally, Tape, Weight, Weights
from headrace.model.v4.attention import Attention
from headrace.model.v4.mtp import MtpProjection
from headrace.model.v4.rotary import TwoRotaries
from headrace.model.v4.spec import V4Spec
from headrace.model.v4.streams import Collapse, Expand


class StreamEmbedding(Embedding):
    """Every stream starts as the embedding."""

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        flow = super().forward(weights, flow, batch, tape, tally)
        return {**flow, "hidden": torch.cat([flow["hidden"]] * self.spec.streams, 1)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        dhidden = dflow["hidden"].unflatten(1, (self.spec.streams, -1)).sum(1)
        return super().backward(weights, gradients, {**dflow, "hidden": dhidden}, batch, tape)


class StreamHead:
    def __init__(self, collapse: Collapse, head: Head) -> None:
        self.collapse, self.head, self.weights = collapse, head, collapse.weights | head.weights

    def loss(self, weights: Weights, gradients: Gradients | None, flow: Flow, batch: Batch, tally: Tally) -> Flow:
        tape = Tape(saving=gradients is not None)
        collapsed = self.collapse.forward(weights, flow, batch, tape, tally)
        dflow = self.head.loss(weights, gradients, collapsed, batch, tally)
        return {} if gradients is None else self.collapse.backward(weights, gradients, dflow, batch, tape)


@dataclass(frozen=True)
class V4Architecture(Architecture):
    spec: V4Spec

    def embedding(self) -> Stage:
        return StreamEmbedding(self.spec, TwoRotaries(self.spec, self.device), self.lora)

    def layer(self, layer: int) -> dict[str, Stage]:
        spec, lora = self.spec, self.lora
        return {
            "attention collapse": Collapse(spec, "attention", layer, lora),
            spec.attention_kinds[layer]: Attention(spec, layer, lora),
            "attention expand": Expand(),
            "mlp collapse": Collapse(spec, "mlp", layer, lora),
            **self.feed_forward(layer),
            "mlp expand": Expand(),
        }

    def mtp_block(self) -> dict[str, Stage]:
        return {"mtp input": MtpInput(MtpProjection(self.spec)), **self.layer(self.spec.layers)}

    def head(self, embedding: Weight) -> LossStage:
        collapse = Collapse(self.spec, "head", None, self.lora, final=True)
        return StreamHead(collapse, Head(self.spec, embedding, self.lora))

    def mtp_head(self, embedding: Weight) -> LossStage:
        collapse = Collapse(self.spec, "mtp", self.spec.layers, self.lora, final=True)
        return StreamHead(collapse, Head(self.spec, embedding, self.lora, mtp=True))
