"""From options to the plan that training would run, verified and simulated."""

from dataclasses import dataclass

import torch

from headrace.checkpoint.source import Source
from headrace.config import Options
from headrace.model.build import build_model
from headrace.model.families import describe
from headrace.preview.costs import estimate_costs
from headrace.runtime.program import outline_model
from headrace.schedule.build import Variant, build_plan
from headrace.schedule.hardware import Hardware
from headrace.schedule.mesh import choose_mesh
from headrace.schedule.plan import Plan
from headrace.schedule.simulate import Costs, Simulation, simulate
from headrace.schedule.uses import training_uses
from headrace.schedule.verify import verify


@dataclass(frozen=True)
class Forecast:
    options: Options
    hardware: Hardware
    plan: Plan
    costs: Costs
    simulation: Simulation


def make_forecast(options: Options, hardware: Hardware, variant: Variant | None = None) -> Forecast:
    _, spec = describe(Source(options.model, None).config)
    ranks, experts = options.nproc or 1, spec.experts if spec.moe_layers else 0
    mesh = choose_mesh(ranks, hardware.ranks_per_node(ranks), experts, options.gtp, options.ep, options.egtp)
    model = build_model(spec, options.seq_len, aux_loss_coef=0.0, device=torch.device("cpu"))
    outline = outline_model(model, mesh)
    plan = build_plan(outline, training_uses(outline, options.micro_batches, options.recompute), mesh, variant)
    if (needless := verify(plan)) and variant is None:
        raise AssertionError(f"The plan would stall: {needless[0]}")
    costs = estimate_costs(model, outline, mesh, options)
    return Forecast(options, hardware, plan, costs, simulate(plan, hardware, costs))
