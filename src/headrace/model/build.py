"""From a spec to the list of stages."""

from dataclasses import dataclass

import torch

from headrace.model.attention import Attention
from headrace.model.embedding import Embedding
from headrace.model.head import Head
from headrace.model.lora import Adapter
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


def _layer(spec: Spec, layer: int, aux_loss_coef: float, lora: Lora | None) -> dict[str, Stage]:
    stages: dict[str, Stage] = {"attention": Attention(spec, layer, lora)}
    if layer in spec.dense_layers:
        return {**stages, "mlp": dense_mlp(spec, layer, lora)}
    stages["router"] = Router(spec, layer, aux_loss_coef, lora)
    if spec.shared_expert_width is not None:
        stages["shared expert"] = shared_expert(spec, layer, spec.shared_expert_width, lora)
    return {**stages, "fc1": ExpertFC1(spec, layer, lora), "fc2": ExpertFC2(spec, layer, lora)}


def _adapters(stage: Stage) -> list[Adapter]:
    if isinstance(stage, Attention):
        return list(stage.adapters.values())
    return [stage.adapter] if isinstance(stage, ExpertFC1 | ExpertFC2) and stage.adapter else []


def build_model(
    spec: Spec, seq_len: int, aux_loss_coef: float, device: torch.device, lora: Lora | None = None
) -> Model:
    embedding = Embedding(spec, Rotary(spec, seq_len, device), lora)
    layers = [_layer(spec, layer, aux_loss_coef, lora) for layer in range(spec.layers)]
    head = Head(spec, embedding.weights["embedding"], lora)
    adapters = tuple(adapter for layer in layers for stage in layer.values() for adapter in _adapters(stage))
    return Model(spec, ({"embedding": embedding}, *layers), head, lora, adapters)
