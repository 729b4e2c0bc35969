"""Model graphs, meshes and plans for the schedule's tests, random ones too."""

import math
import random
from dataclasses import replace

from headrace.schedule.build import build_plan
from headrace.schedule.mesh import Mesh
from headrace.schedule.model_graph import ModelGraph, StageNode, WeightNode
from headrace.schedule.placement import Placement, all_on_host
from headrace.schedule.uses import evaluation_uses, training_uses

MESH = Mesh(8, gtp=4, ep=2, egtp=2)  # Every group has several ranks.


def make_graph(layers, *, tied=False, shared=False, exchanges=False, experts=4, hidden=16, inner=12, vocabulary=50):
    """`layers` has a letter for each: M for experts, D for a dense MLP. Layer 1 is block 1."""
    stages = []

    def add(block, name, *weights, **options):
        weights = tuple(WeightNode(f"{block}.{weight}", shape, chain) for weight, shape, chain in weights)
        stages.append(StageNode(f"{block}.{name}", block, weights, **options))

    def mlp(name, width):
        return (f"{name}_up", (2 * width, hidden), "dense"), (f"{name}_down", (hidden, width), "dense")

    embedding = WeightNode("embedding", (vocabulary, hidden), "dense")
    stages.append(StageNode("embedding", 0, (embedding,), saves=False))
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
            add(block, "dispatch", exchanges="ep")
        add(block, "fc1", ("fc1", (experts, 2 * inner, hidden), "fc1"))
        add(block, "fc2", ("fc2", (experts, hidden, inner), "fc2"))
        if exchanges:
            add(block, "combine", exchanges="ep", saves=False)
        if shared == "after":
            add(block, "shared", *mlp("shared", inner))
    head = embedding if tied else WeightNode("head", (vocabulary, hidden), "dense")
    stages.append(StageNode("head", len(layers) + 1, (WeightNode("norm", (hidden,), None), head)))
    return ModelGraph(tuple(stages))


def with_adapters(model_graph):
    """Freezes every weight, and trains a pair of adapters in the chain of each attention and expert matrix."""

    def adapted(weight):
        yield replace(weight, frozen=True)
        if weight.name.endswith(("qkv", "out", "fc1", "fc2")):
            *experts, rows, columns = weight.shape
            yield WeightNode(f"{weight.name}.a", (*experts, 2, columns), weight.chain)
            yield WeightNode(f"{weight.name}.b", (*experts, rows, 2), weight.chain)

    stages = [
        replace(stage, weights=tuple(x for old in stage.weights for x in adapted(old))) for stage in model_graph.stages
    ]
    return ModelGraph(tuple(stages))


def with_frozen(model_graph, names):
    def weights(stage):
        return tuple(replace(weight, frozen=weight.name in names) for weight in stage.weights)

    return ModelGraph(tuple(replace(stage, weights=weights(stage)) for stage in model_graph.stages))


def make_plan(
    layers="MMM",
    mesh=MESH,
    *,
    micro_batches=2,
    recompute=False,
    by_block=False,
    evaluation=False,
    tune=lambda model_graph: model_graph,
    place=lambda model_graph: Placement(),
    variant=None,
    **model,
):
    model_graph = tune(make_graph(layers, exchanges=mesh.ep > 1, **model))
    if evaluation:
        uses = evaluation_uses(model_graph, micro_batches if by_block else 1)
    else:
        uses = training_uses(model_graph, micro_batches, recompute, by_block)
    return build_plan(model_graph, uses, mesh, variant, place(model_graph))


def on_host(*, early, **changes):
    """For `make_plan`: everything on the host, but for the changes."""
    return lambda model_graph: replace(all_on_host(model_graph, recompute=True, early=early), **changes)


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


def random_placement(rng, model_graph, sums_in_buffers):
    def some(items):
        share = rng.choice([0, 0.5, 1, 1])
        return frozenset(item for item in items if rng.random() < share)

    chained = [weight for weight in model_graph.weights.values() if weight.chain]
    trained = [weight for weight in chained if not weight.frozen]
    early = sums_in_buffers and rng.random() < 0.5
    largest = max((math.prod(weight.shape) for weight in trained), default=0)
    return Placement(
        values=some(weight.name for weight in chained),
        gradients=some(weight.name for weight in trained if sums_in_buffers and not early),
        state=some(weight.name for weight in trained),
        inputs=some(range(1, len(model_graph.blocks) - 1)),
        early=early,
        piece=1 + largest // rng.choice([1, 2, 5]),
    )


def random_offloaded_plan(seed, variant=None, **fixed):
    rng = random.Random(f"offloaded {seed}")

    def freeze_some(model_graph):
        return with_frozen(model_graph, rng.sample(list(model_graph.weights), len(model_graph.weights) // 2))

    options = {
        "mesh": rng.choice([Mesh(), random_mesh(rng), random_mesh(rng)]),
        "micro_batches": 1 if variant and variant.merged else rng.randint(1, 3),
        "recompute": rng.random() < 0.7,
        "by_block": rng.random() < 0.7,
        "tune": rng.choice([lambda model_graph: model_graph] * 2 + [with_adapters, freeze_some]),
    } | fixed
    sums_in_buffers = options["by_block"] or options["micro_batches"] == 1
    return random_plan(
        seed, variant, place=lambda model_graph: random_placement(rng, model_graph, sums_in_buffers), **options
    )
