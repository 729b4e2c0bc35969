"""Attention whose kernels norm and rotate q themselves, against the same stage in fp32."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from headrace.kernels.attention.backend import Packing
from headrace.kernels.forest import Forest
from headrace.model.core.batch import Batch
from headrace.model.core.stage import Gradient, Tape
from headrace.model.parts import attention
from headrace.model.parts.attention import Attention, AttentionStage
from tests.kernels.attention.test_backend import geometry
from tests.kernels.attention.test_gluon import CHATS, launcher  # noqa: F401
from tests.kernels.compare import DEVICE
from tests.planner.tracing import META, as_on_a_gpu
from tests.tiny import assert_close

HIDDEN = 64
QWEN3 = {"heads": 32, "kv_heads": 4, "head_dim": 128, "qk_norm": "each head"}
GPT_OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "sinks": True, "qkv_bias": True}


def stage_of(groups=1, **settings):
    rope = SimpleNamespace(angles=lambda flow: (flow["cos"], flow["sin"]))
    part = Attention(**{"scale": settings["head_dim"] ** -0.5, "eps": 1e-6, "rope": rope} | settings)
    return AttentionStage(part, SimpleNamespace(layer=0, hidden_size=HIDDEN)).sliced(groups)


def results(stage, forest, packing, dtype, frozen=(), pairs=None, **extras):
    """The stage's branch, and all its gradients. Each dtype gets the same values."""
    device = forest.positions.device
    generator = torch.Generator().manual_seed(0)

    def random(*shape, scale=1.0, mean=0.0):
        return (torch.randn(shape, generator=generator) * scale + mean).bfloat16().to(device, dtype)

    tokens = forest.positions.numel()
    weights = {
        role: random(*x.shape, scale=x.shape[1] ** -0.5) if len(x.shape) == 2 else random(*x.shape, scale=0.3, mean=0.7)
        for role, x in stage.weights.items()
    }
    gradients = {role: Gradient(torch.empty_like(x), False) for role, x in weights.items() if role not in frozen}
    angles = random(tokens, pairs or stage.part.head_dim // 2, scale=2).float()
    flow = {"hidden": random(tokens, HIDDEN, scale=0.01), "cos": 1.1 * angles.cos(), "sin": 1.1 * angles.sin()}
    batch = Batch(None, None, forest, None, None, None, None, packing, **extras)
    tape = Tape(saving=True)
    out = stage.forward(weights, flow, batch, tape, None)["hidden"]
    dflow = stage.backward(weights, gradients, {"hidden": random(tokens, HIDDEN)}, batch, tape)
    named = {"out": out, "dhidden": dflow["hidden"]} | {f"d{role}": x.buffer for role, x in gradients.items()}
    return {name: x.float() for name, x in named.items()}


@pytest.mark.parametrize(
    ("rows", "settings", "frozen"),
    [
        ([[140, 1, 29, -3]], QWEN3 | {"heads": 8, "kv_heads": 1}, ()),
        ([[70, 21]], QWEN3 | {"heads": 8, "kv_heads": 2, "gated": True, "groups": 2, "eps": 0}, ()),
        ([[50, 21]], QWEN3 | {"heads": 8, "kv_heads": 2, "head_dim": 64}, ("q_norm",)),
        ([[9, 66], [75]], GPT_OSS | {"heads": 12, "kv_heads": 2, "window": 20}, ()),
    ],
    ids=["a pack of 8", "groups of gated heads", "a frozen norm", "no norm"],
)
def test_results_and_gradients_are_those_of_a_separate_rope(launcher, monkeypatch, rows, settings, frozen):  # noqa: F811
    stage = stage_of(**settings)
    expected = results(stage, *geometry(rows, DEVICE), torch.float32, frozen)
    monkeypatch.setattr("headrace.kernels.attention.varlen_attention_gluon", launcher)
    monkeypatch.setattr(attention, "fuses_rope", lambda *_: True)
    assert_close(results(stage, *geometry(rows, DEVICE), torch.bfloat16, frozen), expected, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "forks"),
    [
        (QWEN3, False),
        (QWEN3, True),
        (GPT_OSS, False),
        (GPT_OSS | {"window": 128}, False),
        (QWEN3 | {"kv_heads": 8}, False),
    ],
)
def test_at_real_sizes_results_are_right_and_repeat(settings, forks):
    stage = stage_of(**settings)
    forest, packing = geometry(CHATS, "cuda")
    layout = forest._replace(forks=forks), packing
    first = results(stage, *layout, torch.bfloat16)
    assert_close(first, results(stage, forest, packing, torch.float32), 2e-2)
    for _ in range(10):
        assert all(map(torch.equal, first.values(), results(stage, *layout, torch.bfloat16).values()))


@pytest.mark.parametrize(
    ("settings", "fused"),
    [
        ({}, True),
        ({"qk_norm": None}, True),
        ({"forks": True}, True),
        ({"window": 8}, True),
        ({"forks": True, "window": 8}, False),
        ({"images": SimpleNamespace(earlier_queries=torch.empty(1, 1024, device=META)), "window": 8}, False),
        ({"qk_norm": "all heads"}, False),
        ({"interleaved": True}, False),
        ({"clip": 1.0}, False),
        ({"pairs": 32}, False),
        ({"rope": None}, False),
        ({"head_dim": 256}, False),
        ({"kv_heads": 16}, False),
        ({"capability": (10, 0)}, False),
    ],
)
def test_the_kernels_take_only_the_rope_that_they_can_compute(settings, fused):
    settings = QWEN3 | settings
    grid = torch.empty(1, 1024, device=META, dtype=torch.int32)
    forest = Forest(grid, grid, grid, settings.pop("forks", False))
    extras = {name: settings.pop(name, None) for name in ("pairs", "images")}
    launched = []
    with as_on_a_gpu(lambda kernel, *_, **__: launched.append(kernel.fn.__name__), settings.pop("capability", (9, 0))):
        results(stage_of(**settings), forest, Packing(1024, False), torch.bfloat16, **extras)
    assert launched.count("rope_forward") == (2 if fused else 4)
