"""The quantised forms of gpt-oss and DeepSeek, judged by what transformers makes of the same files."""

import re

import pytest
import torch

from headrace.checkpoint.formats import row_reader, tensor_files
from tests import tiny
from tests.checkpoint.published import as_published, write_folder
from tests.checkpoint.runs import options_for, train
from tests.checkpoint.test_convert import convert
from tests.checkpoint.test_experts import assert_same, assert_same_logits
from tests.checkpoint.test_fp8 import SETTINGS
from tests.oracle import Oracle, load_tensors
from tests.ranks import on_ranks
from tests.tiny import exported_config

pytest.importorskip("accelerate", reason="transformers needs it for quantised models")

# transformers misreads a side that is above 128 and no multiple of it.
FP8 = {"hidden_size": 256, "moe_intermediate_size": 32, "quantization_config": SETTINGS | {"scale_fmt": "ue8m0"}}
CONFIGS = {
    # FC2 is square, as in the real models, so only values show a missed transpose.
    "gpt_oss": {"hidden_size": 64, "intermediate_size": 64, "quantization_config": {"quant_method": "mxfp4"}},
    "deepseek_v3": FP8,
    "deepseek_v4": FP8 | {"expert_dtype": "fp4", "index_n_heads": 32},
}
CONFIGS = {name: tiny.FAMILIES[name] | more for name, more in CONFIGS.items()}
IN_FP8 = re.compile(r"(_proj|_mqa|attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight$")
IN_FP32 = re.compile(r"hc_|attn_sink|\.ape$|gate\.bias|correction_bias")


def plain(config):
    return {key: value for key, value in config.items() if key not in ("quantization_config", "expert_dtype")}


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def quantized(name, x, family):
    """Random codes. Every value that they stand for fits bf16."""
    if family == "gpt_oss" and x.ndim == 3:
        groups = (len(x), x.shape[2], x.shape[1] // 32)
        return {f"{name}_blocks": random_bytes(0, 256, *groups, 16), f"{name}_scales": random_bytes(119, 124, *groups)}
    scale = name.removesuffix("weight") + ("scale" if family == "deepseek_v4" else "weight_scale_inv")
    if ".ffn.experts." in name:
        scales = random_bytes(119, 124, len(x), x.shape[1] // 32).view(torch.float8_e8m0fnu)
        return {name: random_bytes(0, 256, len(x), x.shape[1] // 2).view(torch.int8), scale: scales}
    if family != "gpt_oss" and IN_FP8.search(name):
        scales = random_bytes(116, 120, *(-(-side // 128) for side in x.shape)).view(torch.float8_e8m0fnu)
        return {name: (x * 256).to(torch.float8_e4m3fn), scale: scales.float() if ".mlp." in name else scales}
    return {name: x if IN_FP32.search(name) or not x.is_floating_point() else x.bfloat16()}


@pytest.fixture(scope="module", params=CONFIGS)
def case(request, tmp_path_factory):
    """A quantised folder, and transformers' reading of it."""
    root, config = tmp_path_factory.mktemp(request.param), CONFIGS[request.param]
    saved = sorted(as_published(load_tensors(tiny.save_model(root / "plain", plain(config))), config).items())
    tensors = {key: y for name, x in saved for key, y in quantized(name, x, request.param).items()}
    asking = config | {"quantization_config": config["quantization_config"] | {"dequantize": True}}
    oracle = Oracle(write_folder(root / "reference", tensors, asking))
    oracle.model.float()  # It dequantises to bf16, whatever is asked for.
    return write_folder(root / "source", tensors, config), config, oracle


def test_convert_gives_transformers_logits_in_a_plain_folder(tmp_path, case, monkeypatch):
    monkeypatch.setattr(row_reader, "CHUNK_ELEMENTS", 1)
    source, config, oracle = case
    assert convert(source, tmp_path / "out") == 0
    assert_same_logits(Oracle(tmp_path / "out"), oracle)
    assert exported_config(tmp_path / "out") == plain(config) | {"torch_dtype": "bfloat16"}
    for name, x in load_tensors(tmp_path / "out").items():
        assert x.dtype == (
            torch.int64 if "tid2eid" in name else torch.float32 if IN_FP32.search(name) else torch.bfloat16
        )


def test_a_run_exports_and_resumes_what_convert_writes(tmp_path, case):
    source, config, _ = case
    options = options_for(source, tmp_path, learning_rate=0, dtype="bfloat16", global_batch_size=1, resume=True)
    train(options | {"max_steps": 1})
    train(options | {"max_steps": 2})
    assert convert(source, tmp_path / "out") == 0
    assert_same(load_tensors(tmp_path / "run/final"), load_tensors(tmp_path / "out"))
    assert exported_config(tmp_path / "run/final") == plain(config) | {"torch_dtype": "bfloat16"}


def load_shards(world, source):
    """All weights, and the bytes of routed experts that this rank has read."""
    sizes, read_into = [], tensor_files.StoredTensor.read_into

    def counting(self, buffer, start):
        sizes.append(buffer.numel() * (".experts." in self.entry.name))
        read_into(self, buffer, start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_files.StoredTensor, "read_into", counting)
        return tiny.Run(source, world=world, **({"gtp": 2, "egtp": 2} if world else {})).weights(), sum(sizes)


def test_a_rank_reads_its_own_part_though_that_starts_inside_an_expert(case):
    whole, everything = load_shards(None, case[0])
    for weights, read in on_ranks(2, load_shards, case[0]):
        assert_same(weights, whole)
        assert read < 0.65 * everything


@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_scales_that_do_not_fit_are_refused(tmp_path, case, capsys, fault):
    tensors = load_tensors(case[0])
    name = min(name for name in tensors if ".experts." in name and "scale" in name)
    scales = tensors.pop(name)
    tensors |= {name: torch.cat([scales, scales], 1)} if fault == "misshapen" else {}
    assert convert(write_folder(tmp_path / "source", tensors, case[1]), tmp_path / "out") == 2
    assert re.sub(r"[._](weight_)?scale.*", "", name) in capsys.readouterr().err
