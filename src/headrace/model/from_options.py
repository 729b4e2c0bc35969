"""Applies the options that depend on the model's family. Each is honoured or refused."""

import math
import sys
from dataclasses import replace

import torch

from headrace.base.sharing import Sharing
from headrace.config import LAYER_RANGE, LORA_TARGETS, Options
from headrace.errors import UserError
from headrace.model.build import build_model
from headrace.model.core.batch import Column, Objective
from headrace.model.core.lora import Lora
from headrace.model.objectives.cross_entropy import CROSS_ENTROPY, CrossEntropyWithZLoss
from headrace.model.objectives.distillation import Distillation
from headrace.model.objectives.dpo import Dpo
from headrace.model.parts.router import EXPERT_BIAS, REPLAY
from headrace.model.spec import Spec


def lora_of(options: Options, spec: Spec) -> Lora | None:
    """The run's LoRA settings, or None for full fine-tuning."""
    if not options.lora_rank:
        return None
    # Beside experts, MLPs are left out: PEFT before 0.22 takes their adapters for those of experts.
    wanted = options.lora_targets or ("attention", "experts" if spec.experts else "mlp")
    targets = tuple(target for target in LORA_TARGETS if target in wanted)
    return Lora(options.lora_rank, options.lora_alpha or 2.0 * options.lora_rank, targets, options.lora_dropout)


def _refuse_beside_adapters(options: Options, flag: str) -> None:
    if options.lora_rank:
        other = "--adapter" if options.adapter else "--lora-rank"
        raise UserError(f"{flag} changes tensors that an adapter cannot hold. Leave out either it or {other}.")


def configure(spec: Spec, options: Options) -> Spec:
    """The spec as this run trains it: with its MTP layer, its optimizer, its adapters and its frozen weights."""
    kind = spec.config.model_type
    if options.router_bias_rate:
        if not any(router.chooses_by == "expert_bias" for router in spec.routers.values()):
            raise UserError(f"This {kind} model has no router bias for --router-bias-rate. Use --aux-loss-coef.")
        _refuse_beside_adapters(options, "--router-bias-rate")
    if options.mtp_loss_weight:
        if spec.mtp is None:
            raise UserError(f"Models of type {kind} have no layer for --mtp-loss-weight. Leave it out.")
        depth = spec.mtp_depth
        if depth > 1:
            raise UserError(f"The model has {depth} MTP layers, and only one can be trained. Drop --mtp-loss-weight.")
        _refuse_beside_adapters(options, "--mtp-loss-weight")
    tuning = replace(spec.tuning, muon=options.optimizer == "muon")
    spec = replace(spec, mtp_loss_weight=options.mtp_loss_weight, tuning=tuning)
    if lora := lora_of(options, spec):
        return _adapted(spec, lora)
    return _frozen(spec, options) if options.freeze else spec


def untied(spec: Spec) -> Spec:
    """The spec with a head that has its own weight, so that an adapter can change it alone."""
    if not spec.head.tied:
        return spec
    return replace(spec, head=replace(spec.head, tied=False), tuning=replace(spec.tuning, unties=True))


def _adapted(spec: Spec, lora: Lora) -> Spec:
    spec = untied(spec) if "head" in lora.targets else spec
    model = build_model(spec, 1, 0.0, torch.device("cpu"), lora)
    if not model.adapters and spec.tuning.adapters is None:
        present = [target for target in LORA_TARGETS if any(x.adaptable and x.section == target for x in model.weights)]
        raise UserError(
            f"This model has no {' or '.join(lora.targets)} for --lora-targets. Choose from {', '.join(present)}."
        )
    if lora.dropout and not any(adapter.dropout for adapter in model.adapters.values()):
        raise UserError("--lora-dropout does not apply to experts, and only they have adapters. Leave it out.")
    return spec


def _frozen_layers(word: str, count: int) -> range:
    match = LAYER_RANGE.fullmatch(word)
    if not match:
        return range(0)
    first = int(match[1])
    last = int(match[2] or match[1])
    if not first <= last < count:
        raise UserError(f"--freeze cannot be {word}. Give a first and a last layer within layers:0-{count - 1}.")
    return range(first, last + 1)


def _frozen(spec: Spec, options: Options) -> Spec:
    sections = {word for word in options.freeze if not LAYER_RANGE.fullmatch(word)}
    if spec.head.tied and "head" in sections:
        sections.add("embedding")
    layers = frozenset(layer for word in options.freeze for layer in _frozen_layers(word, spec.layers))
    spec = replace(spec, tuning=replace(spec.tuning, frozen_sections=frozenset(sections), frozen_layers=layers))
    weights = build_model(spec, 1, 0.0, torch.device("cpu")).weights
    if all(weight.frozen for weight in weights if weight.layer is not None or weight.kind == "table"):
        raise UserError("--freeze leaves no layer, embedding or head to train. Freeze less.")
    if options.router_bias_rate and all(spec.tuning.freezes(x) for x in weights if x.role == EXPERT_BIAS):
        raise UserError("--freeze holds every router's bias, which --router-bias-rate would move. Leave one out.")
    return spec


def default_aux_loss_coef(spec: Spec, bare: bool) -> float:
    wanted = bare or getattr(spec.config, "output_router_logits", False)
    return (getattr(spec.config, "router_aux_loss_coef", None) or 0.0) if wanted else 0.0


def objective_of(options: Options) -> Objective:
    if options.objective == "dpo":
        return Dpo(options.dpo_beta)
    if options.objective == "distill":
        return Distillation(options.teacher_top_k)
    return CrossEntropyWithZLoss(options.z_loss_coef) if options.z_loss_coef else CROSS_ENTROPY


def sharing_of(options: Options, spec: Spec) -> Sharing | None:
    """The rule by which the run's examples share prefixes, or None if the options or the model keep them flat."""
    blocks = replace(spec, mtp_loss_weight=options.mtp_loss_weight).trained_blocks
    parts = [part for block in blocks for part in block]
    multiples = [part.branch_multiple or 0 for part in parts]
    if options.share_prefixes is False or not all(multiples):
        return None
    ranges = {rope.distinct_lengths(sys.maxsize) for part in parts for rope in part.ropes}
    varying = [length for shortest, longest in ranges if shortest < longest for length in (shortest, longest)]
    return Sharing(
        multiple=math.lcm(*multiples),
        lookahead=1 if options.mtp_loss_weight else 0,
        rope_lengths=(min(varying, default=0), max(varying, default=0)),
        whole_images=spec.vision is not None and spec.vision.bidirectional,
    )


def replay_columns(spec: Spec) -> dict[str, Column]:
    """The batch columns for routing replay, which give the routers their experts and return those taken."""
    return {REPLAY: Column(torch.int16, (spec.layers, spec.top_k), absent=-1)} if spec.experts else {}
