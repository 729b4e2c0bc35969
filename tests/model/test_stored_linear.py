"""A sampler's stages on stored weights give what training's give on the dequantised ones."""

import pytest
import torch

from benchmarks import gemv as benchmark
from headrace.base.quant_formats import FP8, INT4, MXFP4
from headrace.kernels.quant.weight_formats import dequantize, quantize
from headrace.model.build import build_model
from headrace.model.core import stored_linear
from headrace.model.core.lora import Lora
from headrace.model.core.quant import QuantPolicy
from headrace.model.core.stage import Tape
from headrace.model.core.stored import stored_entries
from tests.model.decoding import Decoder
from tests.tiny import FAMILIES, counting, exhaustive, relative_error

LORA = Lora(3, 5.0, ("attention", "experts", "mlp"))
POLICIES = {
    "plain": QuantPolicy(),
    "mxfp8": QuantPolicy("mxfp8", keeps_source=True),
    "nvfp4": QuantPolicy("nvfp4", keeps_source=True),
    "fp8 matmul": QuantPolicy(keeps_source=True, matmul="fp8"),
    **{
        x.name: QuantPolicy(keeps_source=True, announced=dict.fromkeys(("experts", "matrix", "mlp"), x))
        for x in (FP8, MXFP4, INT4)
    },
}
WIDE = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}  # for blocks of 4 bits
TEXTS = [[5, 9, 2, 40, 7, 7, 3], [8, 1, 30, 4]]


def dequantized(weight, tensors):
    """The values that the executor hands to a stage in training."""
    quant = weight.quant
    if quant is None:
        return stored_entries("value", weight, tensors)["value"]
    values = torch.empty(weight.shape, device=tensors["codes"].device)
    if weight.size:
        dequantize(values.view(-1), quant.format, quant.width, list(tensors.values()))
    return values.view(values.mT.shape).mT if quant.transposed else values


class StoredDecoder(Decoder):
    """Its `whole` runs training's stages, without FP8 GEMMs."""

    def forward(self, batch):
        if batch.cache is not None:
            return super().forward(batch)
        values = {weight.name: dequantized(weight, tensors) for weight, tensors in self.stored.items()}
        flow = {}
        for stage in build_model(self.model.spec, 40, 0.0, torch.device(self.device), self.model.lora).stages:
            weights = {role: values[weight.name] for role, weight in stage.weights.items()}
            flow = stage.forward(weights, flow, batch, Tape(saving=False), self.loss_sums)
        return flow["hidden"]


CASES = [
    ("qwen3_moe", "plain", LORA),
    ("qwen3_moe", "nvfp4", LORA),
    ("granitemoe", "fp8 matmul", None),
    ("gpt_oss", "mxfp4", LORA),
    ("gpt_oss", "mxfp8", LORA),
    ("deepseek_v3", "fp8", LORA),
    ("deepseek_v4", "mxfp8", LORA),
    ("qwen2_moe", "int4", LORA),
]
THE_REST = [exhaustive(x, y, LORA) for x in FAMILIES for y in ("plain", "mxfp8") if (x, y, LORA) not in CASES]


@pytest.mark.parametrize(("family", "policy", "lora"), CASES + THE_REST, ids=lambda x: x if type(x) is str else "")
def test_prefill_and_decode_equal_the_training_forward(family, policy, lora, device, monkeypatch):
    config = FAMILIES[family] | (WIDE if policy in ("nvfp4", "mxfp4", "int4") else {})
    decoder = StoredDecoder(config, device, lora=lora, quant_policy=POLICIES[policy])
    calls = counting(monkeypatch, stored_linear, "stored_stack")
    expected = decoder.whole(TEXTS)
    assert not calls
    prefilled = decoder.prefill([text[:3] for text in TEXTS], [2, 0])
    decoded = decoder.decode([text[3:] for text in TEXTS], [2, 0])
    for first, rest, whole in zip(prefilled, decoded, expected, strict=True):
        assert relative_error(torch.cat([first, rest]), whole) < 1e-5
    assert calls
    assert any(weight.quant for weight in calls) == (policy != "plain")


def test_a_quantised_shared_expert_may_have_no_width(monkeypatch):
    monkeypatch.setattr("tests.model.decoding.quantize", lambda x, *rest: quantize(x, *rest) if len(x) else None)
    config = FAMILIES["qwen2_moe"] | {"shared_expert_intermediate_size": 0}
    decoder = StoredDecoder(config, quant_policy=POLICIES["mxfp8"])
    assert relative_error(decoder.prefill(TEXTS, [0, 1])[0], decoder.whole(TEXTS)[0]) < 1e-5


def test_the_benchmark_compares_equal_products(capsys):
    arguments = benchmark.parser().parse_args(["--device", "cpu", "--tokens", "3", "--rank", "2"])
    benchmark.compare(FAMILIES["qwen3_moe"] | WIDE, arguments)
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(errors) == 8
    assert max(errors) < 5e-3
