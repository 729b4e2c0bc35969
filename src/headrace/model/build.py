"""From a spec to the list of stages."""

from dataclasses import dataclass
from typing import Any

import torch

from headrace.model.attention import attention_stages
from headrace.model.embedding import Embedding
from headrace.model.head import Head
from headrace.model.lora import Adapter
from headrace.model.mlp import dense_mlp, shared_expert
from headrace.model.moe import ExpertFC1, ExpertFC2, Router
from headrace.model.mtp import MtpHead, MtpInput, projection
from headrace.model.rotary import Rotary
from headrace.model.spec import Lora, Spec
from headrace.model.stage import LossStage, Stage, Weight


@dataclass(frozen=True)
class Model:
    """Stages in the order of the forward pass. It describes weights and holds none."""

    spec: Spec
    blocks: tuple[dict[str, Stage], ...]  # the embedding, then the layers; stages by kind
    head: LossStage
    lora: Lora | None = None
    adapters: tuple[Adapter, ...] = ()

    @property
    def stages(self) -> list[Stage]:
        return [stage for block in self.blocks for stage in block.values()]

    @property
    def weights(self) -> list[Weight]:
        """Each weight once, in order of first use."""
        used = [*(stage.weights for stage in self.stages), self.head.weights]
        return list(dict.fromkeys(weight for weights in used for weight in weights.values()))

    @property
    def base_weights(self) -> list[Weight]:
        """Those that a model folder holds: all but the adapters'."""
        return [weight for weight in self.weights if self.lora is None or weight.frozen]


@dataclass(frozen=True)
class Architecture:
    """How most families put their blocks together. A block is its stages, by kind."""

    spec: Spec
    seq_len: int
    aux_loss_coef: float
    device: torch.device
    lora: Lora | None

    def embedding(self) -> Stage:
        return Embedding(self.spec, Rotary(self.spec, self.seq_len, self.device), self.lora)

    def feed_forward(self, layer: int) -> dict[str, Stage]:
        spec, lora = self.spec, self.lora
        if layer in spec.dense_layers:
            return {"mlp": dense_mlp(spec, layer, lora)}
        stages: dict[str, Stage] = {"router": Router(spec, layer, self.aux_loss_coef, lora)}
        if spec.shared_expert_width is not None:
            stages["shared expert"] = shared_expert(spec, layer, spec.shared_expert_width, lora)
        return {**stages, "fc1": ExpertFC1(spec, layer, lora), "fc2": ExpertFC2(spec, layer, lora)}

    def layer(self, layer: int) -> dict[str, Stage]:
        return {**attention_stages(self.spec, layer, self.lora), **self.feed_forward(layer)}

    def mtp_block(self) -> dict[str, Stage]:
        return {"mtp input": MtpInput(projection(self.spec)), **self.layer(self.spec.layers)}

    def head(self, embedding: Weight) -> LossStage:
        return Head(self.spec, embedding, self.lora)

    def mtp_head(self, embedding: Weight) -> LossStage:
        return Head(self.spec, embedding, self.lora, mtp=True)


def _adapters(stage: Any) -> list[Adapter]:
    """A stage has one as `adapter`, several by role as `adapters`, or none."""
    return list(filter(None, [getattr(stage, "adapter", None), *getattr(stage, "adapters", {}).values()]))


def build_model(
    spec: Spec, seq_len: int, aux_loss_coef: float, device: torch.device, lora: Lora | None = None
) -> Model:
    parts = (spec.architecture or Architecture)(spec, seq_len, aux_loss_coef, device, lora)
    embedding, layers = parts.embedding(), [parts.layer(layer) for layer in range(spec.layers)]
    adapters = tuple(adapter for layer in layers for stage in layer.values() for adapter in _adapters(stage))
    head = parts.head(table := embedding.weights["embedding"])
    if spec.mtp_loss_weight:
        layers.append(parts.mtp_block())
        head = MtpHead(head, parts.mtp_head(table), spec.mtp_loss_weight)
    return Model(spec, ({"embedding": embedding}, *layers), head, lora, adapters)
