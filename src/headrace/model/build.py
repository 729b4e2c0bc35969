"""From a spec to the list of stages."""

from dataclasses import dataclass

import torch

from headrace.model.attention import Attention
from headrace.model.embedding import Embedding
from headrace.model.head import Head
from headrace.model.mlp import dense_mlp, shared_expert
from headrace.model.moe import ExpertFC1, ExpertFC2, Router
from headrace.model.rotary import Rotary
from headrace.model.spec import Lora, Spec
from headrace.model.stage import LossStage, Stage, Weight


@dataclass(frozen=True)
class Model:
    """Stages in the order of the forward pass. It describes weights and holds none."""

    spec: Spec
    blocks: tuple[dict[str, Stage], ...]  # the embedding, then the layers; stages by kind
    head: LossStage

    @property
    def stages(self) -> list[Stage]:
        return [stage for block in self.blocks for stage in block.values()]

    @property
    def weights(self) -> list[Weight]:
        """Each weight once, in order of first use."""
        used = [*(stage.weights for stage in self.stages), self.head.weights]
        return list(dict.fromkeys(weight for weights in used for weight in weights.values()))


def _layer(spec: Spec, layer: int, aux_loss_coef: float) -> dict[str, Stage]:
    stages: dict[str, Stage] = {"attention": Attention(spec, layer)}
    if layer in spec.dense_layers:
        return {**stages, "mlp": dense_mlp(spec, layer)}
    stages["router"] = Router(spec, layer, aux_loss_coef)
    if spec.shared_expert_width is not None:
        stages["shared expert"] = shared_expert(spec, layer, spec.shared_expert_width)
    return {**stages, "fc1": ExpertFC1(spec, layer), "fc2": ExpertFC2(spec, layer)}


def build_model(
    spec: Spec, seq_len: int, aux_loss_coef: float, device: torch.device, lora: Lora | None = None
) -> Model:
    embedding = Embedding(spec, Rotary(spec, seq_len, device))
    layers = [_layer(spec, layer, aux_loss_coef) for layer in range(spec.layers)]
    return Model(spec, ({"embedding": embedding}, *layers), Head(spec, embedding.weights["embedding"]))
