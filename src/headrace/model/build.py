"""Builds the list of stages from a spec."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from headrace.model.core.lora import Lora
from headrace.model.core.part import Block, Site
from headrace.model.core.quant import QuantPolicy
from headrace.model.core.rope import RopeTable
from headrace.model.core.stage import LossStage, Stage, StageBase
from headrace.model.core.weight import Adapter, Section, Weight
from headrace.model.parts.mtp import MtpHeads
from headrace.model.spec import Spec, Tuning

# transformers has these beside a layer's modules, so they belong to the layer and to none of its sections.
_LAYER_NORMS = {"attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm"}
_LAYER_NORMS |= {"dense_post_norm", "experts_post_norm"}


@dataclass(frozen=True)
class Model:
    """A model's stages, in the order of the forward pass. It describes weights and holds none."""

    spec: Spec
    blocks: tuple[tuple[Stage, ...], ...]  # the embedding, then the layers
    head: LossStage
    lora: Lora | None = None

    @property
    def stages(self) -> list[Stage]:
        """All stages but the head."""
        return [stage for block in self.blocks for stage in block]

    @cached_property
    def weights(self) -> list[Weight]:
        """Each weight once, in order of first use. That order seeds initialisation and rounding."""
        stages: list[StageBase] = [*self.stages, self.head]
        return list(dict.fromkeys(weight for stage in stages for weight in stage.weights.values()))

    @cached_property
    def adapters(self) -> dict[Weight, Adapter]:
        """The LoRA adapters, by the weights that they adapt."""
        return {weight: weight.adapter for weight in self.weights if weight.adapter}

    @cached_property
    def base_weights(self) -> list[Weight]:
        """The weights that a model folder holds: all but what LoRA adds."""
        added = {addition.name for weight in self.weights for addition in weight.additions}
        return [weight for weight in self.weights if weight.name not in added]

    def flops(self, context: float) -> float:
        """The model FLOPs of training one token, in documents of `context` tokens."""
        return sum(stage.flops(context) for stage in self.stages) + self.head.flops(context)


def build_model(
    spec: Spec,
    seq_len: int,
    aux_loss_coef: float,
    device: torch.device,
    lora: Lora | None = None,
    quant_policy: QuantPolicy | None = None,
) -> Model:
    blocks = spec.trained_blocks
    outside = Site(None, spec.hidden_size, spec.vocab_size, len(spec.routers), aux_loss_coef, device)
    parts = [part for block in blocks for part in block]
    ropes = dict.fromkeys(rope for part in parts for rope in part.ropes)
    sections = spec.vision.rope_sections if spec.vision else ()
    tables = [RopeTable(rope, seq_len, device, sections) for rope in ropes]
    embedding = spec.embedding.stage(outside, tables, keeps=any("embedded" in part.reads for part in parts))
    _check_flow(blocks, set(embedding.writes))

    layers = [_stages(block, replace(outside, layer=layer)) for layer, block in enumerate(blocks)]
    table = embedding.weights["embedding"]
    head = spec.head.stage(outside, table)
    if spec.mtp and spec.mtp_loss_weight:
        mtp_head = spec.mtp.head.stage(replace(outside, layer=spec.layers), table)
        head = MtpHeads(head, mtp_head, spec.mtp_loss_weight, spec.hc_mult)

    model = Model(spec, ((embedding,), *layers), head, lora)
    for stage in (*model.stages, head):
        if spec.centred_norms:
            stage.revise(_centred)
        stage.revise(partial(_for_the_run, tuning=spec.tuning, lora=lora, quant_policy=quant_policy or QuantPolicy()))
    return model


def build_sampled_model(trained: Model, seq_len: int, device: torch.device) -> Model:
    """The model that samples from the weights of `trained`, for up to `seq_len` positions. It has no MTP layer.

    Its stages take each weight's `stored_entries`. They never quantise activations, also where training's GEMMs do.
    """
    model = build_model(replace(trained.spec, mtp_loss_weight=0.0), seq_len, 0.0, device, trained.lora)
    quants = {weight.name: weight.quant for weight in trained.weights}
    for stage in (*model.stages, model.head):
        stage.revise(lambda weight: replace(weight, quant=quants[weight.name], sampled=True))
    return model


def _stages(block: Block, site: Site) -> tuple[Stage, ...]:
    stages = [(stage, part.section) for part in block for stage in part.stages(site)]
    for stage, section in stages:
        stage.revise(partial(_within, section))
    return tuple(stage for stage, _ in stages)


def _within(section: Section | None, weight: Weight) -> Weight:
    return weight if section is None or weight.role in _LAYER_NORMS else replace(weight, section=section)


def _check_flow(blocks: tuple[Block, ...], present: set[str]) -> None:
    """Asserts that each part finds the flow entries that it reads. A fault is the family's, not the config's."""
    for layer, block in enumerate(blocks):
        for part in block:
            if missing := set(part.reads) - present:
                raise AssertionError(
                    f"{type(part).__name__} of layer {layer} reads {min(missing)}, which is not there."
                )
            present = (present - set(part.takes)) | set(part.writes)


def _centred(weight: Weight) -> Weight:
    return replace(weight, centred=True, init="zeros") if weight.is_norm_weight else weight


def _for_the_run(weight: Weight, tuning: Tuning, lora: Lora | None, quant_policy: QuantPolicy) -> Weight:
    """Decides, in this one place, whether a weight is frozen, adapted, quantised, multiplied in FP8 or Muon's."""
    weight = replace(weight, frozen=weight.frozen or tuning.freezes(weight))
    frozen = replace(weight, frozen=weight.frozen or lora is not None)
    return replace(
        frozen,
        chain=None if frozen.hosted else weight.chain,
        muon=tuning.muon and weight.suits_muon and not weight.frozen,
        quant=quant_policy(weight),
        matmul=quant_policy.matmul_of(weight),
        adapter=tuning.adapter_of(weight, lora) if lora else None,
        token_rows=tuning.rows_of(weight) if lora else None,
    )
