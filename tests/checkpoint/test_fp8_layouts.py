"""The FP8 layouts in which Mistral Small 4 and MiMo-V2-Flash are published, against the values that they stand for."""

import pytest
import torch

from headrace.checkpoint.formats import row_reader
from headrace.checkpoint.formats.fp8 import SETTINGS
from tests.checkpoint.published import write_folder
from tests.checkpoint.test_convert import convert
from tests.checkpoint.test_experts import assert_same
from tests.configs.recent import FAMILIES
from tests.configs.wrappers import WRAPPERS
from tests.oracle import TOWER, Oracle, load_tensors
from tests.tiny import Run, documents, save_model

MIMO = FAMILIES["mimo_v2_flash"] | {"hidden_size": 160, "num_attention_heads": 4, "head_dim": 192, "v_head_dim": 128}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def codes_like(tensor):
    return (torch.randn(tensor.shape) * 50).to(torch.float8_e4m3fn)


def random_scales(*shape):
    return (torch.rand(shape) + 0.5) / 500


def one_scale_for_each_matrix(plain):
    """The quantised tensors. `plain` takes their values."""
    stored = {}
    for name, tensor in plain.items():
        if TOWER.search(name) or not name.endswith(("_proj", "_proj.weight")):
            continue
        stacked = tensor.ndim == 3
        codes = codes_like(tensor)
        scales = random_scales(len(tensor), 1, 1) if stacked else random_scales()
        for_servers = f"{name}_activation_scale" if stacked else name.replace(".weight", ".activation_scale")
        stored |= {name: codes, f"{name}_scale_inv": scales, for_servers: torch.ones(scales.shape[:1])}
        tensor.copy_(codes.float() * scales)
    return stored


def blocks_over_each_head(plain):
    """Likewise. Each of the global layer's two heads is a matrix of 192 + 128 rows, and so of three blocks."""
    keys, values = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "kv")
    codes = codes_like(torch.empty(2, 320, 160))
    scales = random_scales(2, 3, 2)
    exact = codes.float() * torch.kron(scales, torch.ones(1, 128, 128))[:, :320, :160]
    stored = {}
    for name, rows, blocks in ((keys, slice(192), slice(2)), (values, slice(192, None), slice(2, None))):
        stored |= {name: codes[:, rows].flatten(0, 1), f"{name}_scale_inv": scales[:, blocks].flatten(0, 1)}
        plain[name].copy_(exact[:, rows].flatten(0, 1))
    queries = keys.replace("k_proj", "q_proj")
    stored |= {queries: codes_like(plain[queries]), f"{queries}_scale_inv": torch.full((6, 2), 2.0**-9)}
    plain[queries].copy_(stored[queries].float() * 2.0**-9)
    return stored


@pytest.mark.parametrize(
    ("config", "settings", "quantize", "role"),
    [(WRAPPERS["mistral3"], STATIC, one_scale_for_each_matrix, "fc1"), (MIMO, SETTINGS, blocks_over_each_head, "qkv")],
    ids=["mistral", "mimo"],
)
def test_lora_holds_the_codes_and_convert_writes_their_values(tmp_path, monkeypatch, config, settings, quantize, role):
    monkeypatch.setattr(row_reader, "CHUNK_ELEMENTS", 1)
    rounded = load_tensors(save_model(tmp_path / "saved", config, dtype=torch.bfloat16))
    plain = {name: x.float() for name, x in rounded.items()}
    source = write_folder(tmp_path / "source", rounded | quantize(plain), config | {"quantization_config": settings})
    oracle = Oracle(write_folder(tmp_path / "exact", plain, config))

    run = Run(source, lora_rank=2)
    examples = documents([20, 11])
    assert role in {x.role for x in run.config.model.weights if x.quant}
    assert run.step(examples).loss == pytest.approx(oracle.losses(run.batch(examples))[0].item(), rel=1e-5)
    assert convert(source, tmp_path / "out") == 0
    written = {name: x.float() for name, x in load_tensors(tmp_path / "out").items()}
    assert_same(written, {name: x.bfloat16().float() for name, x in plain.items()})
