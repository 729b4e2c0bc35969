"""Outlines, meshes and plans for the schedule's tests, random ones too."""

import random

from headrace.schedule.build import build_plan
from headrace.schedule.mesh import Mesh
from headrace.schedule.outline import Outline, StageOutline, WeightOutline
from headrace.schedule.uses import evaluation_uses, training_uses

MESH = Mesh(8, gtp=4, ep=2, egtp=2)  # Every group has several ranks.


def make_outline(layers, *, tied=False, shared=False, exchanges=False, experts=4, hidden=16, inner=12, vocabulary=50):
    """`layers` has a letter for each: M for experts, D for a dense MLP. Layer 1 is block 1."""
    stages = []

    def add(block, name, *weights, **options):
        weights = tuple(WeightOutline(f"{block}.{weight}", shape, chain) for weight, shape, chain in weights)
        stages.append(StageOutline(f"{block}.{name}", block, weights, **options))

    def mlp(name, width):
        return (f"{name}_up", (2 * width, hidden), "dense"), (f"{name}_down", (hidden, width), "dense")

    embedding = WeightOutline("embedding", (vocabulary, hidden), "dense")
    stages.append(StageOutline("embedding", 0, (embedding,), saves=False))
    for block, layer in enumerate(layers, 1):
        projections = ("qkv", (3 * hidden, hidden), "dense"), ("out", (hidden, hidden), "dense")
        add(block, "attention", ("norm", (hidden,), None), *projections)
        if layer == "D":
            add(block, "mlp", ("mlp_norm", (hidden,), None), *mlp("mlp", 4 * inner))
            continue
        add(block, "route", ("mlp_norm", (hidden,), None), ("router", (experts, hidden), None))
        if shared == "before":
            add(block, "shared", *mlp("shared", inner))
        if exchanges:
            add(block, "dispatch", exchanges=True)
        add(block, "fc1", ("fc1", (experts, 2 * inner, hidden), "fc1"))
        add(block, "fc2", ("fc2", (experts, hidden, inner), "fc2"))
        if exchanges:
            add(block, "combine", exchanges=True, saves=False)
        if shared == "after":
            add(block, "shared", *mlp("shared", inner))
    head = embedding if tied else WeightOutline("head", (vocabulary, hidden), "dense")
    stages.append(StageOutline("head", len(layers) + 1, (WeightOutline("norm", (hidden,), None), head)))
    return Outline(tuple(stages))


def make_plan(layers="MMM", mesh=MESH, *, micro_batches=2, recompute=False, evaluation=False, variant=None, **model):
    outline = make_outline(layers, exchanges=mesh.ep > 1, **model)
    uses = evaluation_uses(outline) if evaluation else training_uses(outline, micro_batches, recompute)
    return build_plan(outline, uses, mesh, variant)


def random_mesh(rng):
    def divisor(number):
        return rng.choice([size for size in range(1, number + 1) if number % size == 0])

    ranks = rng.choice([1, 2, 3, 4, 6, 8, 12, 16])
    ep = divisor(ranks)
    return Mesh(ranks, divisor(ranks), ep, divisor(ranks // ep))


def random_plan(seed, variant=None, *, depth=6, **fixed):
    rng = random.Random(seed)
    options = {
        "layers": "".join(rng.choices("MMD", k=rng.randint(1, depth))),
        "mesh": random_mesh(rng),
        "micro_batches": rng.randint(1, 3),
        "recompute": rng.random() < 0.5,
        "evaluation": rng.random() < 0.15,
        "tied": rng.random() < 0.5,
        "shared": rng.choice([False, "before", "after"]),
        "experts": rng.randint(1, 9),
        "hidden": rng.randint(3, 40),
        "inner": rng.randint(3, 40),
        "vocabulary": rng.randint(5, 200),
    }
    return make_plan(variant=variant, **options | fixed)
