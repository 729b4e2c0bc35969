"""Tiny models with awkward sizes, data for them, and a trainer that a test can step and look into."""

import copy
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

from headrace.cli import main
from headrace.config import Options
from headrace.data import IGNORE, Example, pack
from headrace.engine.fused_step import FusedStep
from headrace.kernels.attention.backend import Packing
from headrace.train.build import build_config, load_state
from tests.configs import deepseek_v3, deepseek_v4, dense, gpt_oss, hybrids, lfm2_moe, minimax_m2, qwen4, recent
from tests.configs.wrappers import HEADLESS, WRAPPERS
from tests.oracle import auto_class

VOCAB = 101
_SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 64,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_QWEN = {**_SHAPE, "num_experts": 5, "moe_intermediate_size": 12}
FAMILIES = {
    "qwen3_moe": {**_QWEN, "model_type": "qwen3_moe", "head_dim": 16, "norm_topk_prob": True},
    "qwen2_moe": {**_QWEN, "model_type": "qwen2_moe", "shared_expert_intermediate_size": 28},
    "mixtral": {**_SHAPE, "model_type": "mixtral", "num_local_experts": 5},
    "olmoe": {**_SHAPE, "model_type": "olmoe", "num_experts": 5},
    "granitemoe": {
        **_SHAPE,
        "model_type": "granitemoe",
        "num_local_experts": 5,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    },
}


def _variant(family, **switches):
    return {**FAMILIES[family], **switches}


def _rope(family, kind, **parameters):
    return _variant(family, rope_theta=500.0, rope_scaling={"rope_type": kind, **parameters})


SWITCHES = {
    "qwen3_biases_window_tied": _variant(
        "qwen3_moe",
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=5,
        tie_word_embeddings=True,
        norm_topk_prob=False,
        pad_token_id=7,
    ),
    "qwen3_dense_layers": _variant("qwen3_moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]),
    "qwen3_no_experts": _variant("qwen3_moe", num_experts=0),
    "qwen2_alternating_window": _variant(
        "qwen2_moe", use_sliding_window=True, sliding_window=4, qkv_bias=False, norm_topk_prob=True
    ),
    "qwen2_layer_types": _variant(
        "qwen2_moe",
        use_sliding_window=True,
        sliding_window=6,
        layer_types=["full_attention", "sliding_attention"],
        mlp_only_layers=[0],
        head_dim=12,
    ),
    "qwen2_empty_shared_expert": _variant("qwen2_moe", shared_expert_intermediate_size=0),
    "mixtral_window": _variant("mixtral", sliding_window=3, head_dim=10, rms_norm_eps=0.01, hidden_act="swish"),
    "olmoe_clip_biases": _variant("olmoe", clip_qkv=0.7, attention_bias=True, norm_topk_prob=True),
    "granite_biases_untied": _variant(
        "granitemoe",
        attention_multiplier=None,
        attention_bias=True,
        tie_word_embeddings=False,
        num_key_value_heads=6,
        num_experts_per_tok=5,
    ),
    "rope_linear": _rope("mixtral", "linear", factor=3.0),
    "rope_yarn": _rope("qwen3_moe", "yarn", factor=4.0, original_max_position_embeddings=16),
    "rope_llama3": _rope(
        "olmoe", "llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16
    ),
    "rope_dynamic": _rope("qwen2_moe", "dynamic", factor=4.0) | {"max_position_embeddings": 10},
    "rope_longrope": _rope(
        "granitemoe",
        "longrope",
        short_factor=[1.0, 1.5, 2.0, 2.5],
        long_factor=[2.0, 3.0, 5.0, 7.0],
        original_max_position_embeddings=10,
    ),
}
for _module in (deepseek_v3, deepseek_v4, gpt_oss, lfm2_moe, hybrids, dense, minimax_m2, recent, qwen4):
    FAMILIES |= _module.FAMILIES
    SWITCHES |= _module.SWITCHES
MODELS = FAMILIES | SWITCHES | WRAPPERS


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


# For costly sweeps. These few have every kind of layer between them.
_UNLIKE = (
    "qwen3_moe",
    "mixtral",
    "granitemoe",
    "deepseek_v3",
    "deepseek_v4",
    "gpt_oss",
    "lfm2_moe",
    "qwen3_5_moe_text",
)
_UNLIKE += ("gemma4_text", "nemotron_h")
UNLIKE_FAMILIES_THEN_THE_REST = [name if name in _UNLIKE else exhaustive(name) for name in FAMILIES]


def save_model(folder, config, seed=0, dtype=torch.float32, **saving):
    """Norms and biases are random too, so that none of them can be left out unnoticed."""
    torch.manual_seed(seed)
    settings = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    model = auto_class(settings).from_config(settings)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
        for name, tensor in model.state_dict().items():
            if name.endswith("router.gate.weight"):  # AFMoE's starts at zero, where all experts tie.
                tensor.normal_(0, 0.1)
            elif name.endswith(
                ("e_score_correction_bias", "expert_bias", "layer_scalar", "proj_bias", "position_bias")
            ):
                tensor.add_(torch.randn_like(tensor) * 0.1)
            elif name.endswith("ple.conv1d.weight"):  # It starts at zero.
                tensor.normal_(0, 0.3)
            elif name.endswith(".A_log"):  # Slow decays, so that a state which crossed a document would show.
                tensor.copy_(torch.linspace(-4, 1, len(tensor)))
            elif name.endswith(".dt_bias"):
                tensor.copy_(torch.linspace(1, -1, len(tensor)))
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), model.config.n_routed_experts).argsort()[:, : tensor.shape[1]])
    model.to(dtype).save_pretrained(folder, **saving)
    return folder


def save_named(folder, name):
    if name not in HEADLESS:
        return save_model(folder, MODELS[name])
    config, like = HEADLESS[name]
    save_model(folder, config | {"model_type": like}, save_original_format=False)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def documents(lengths, seed=0, vocab=VOCAB, prompts=True):
    """Random tokens. With `prompts`, the first third of each document has no target."""
    random, examples = np.random.default_rng(seed), []
    for length in lengths:
        ids = random.integers(0, vocab, length, dtype=np.int32)
        examples.append(Example(ids, np.where(np.arange(length) < prompts * length // 3, IGNORE, ids).astype(np.int32)))
    return examples


def batch_of(examples, seq_len, rows):
    """The examples packed into one batch, which is filled up with empty sequences."""
    packed = pack(examples, seq_len, seed=0)
    assert len(packed) <= rows
    return packed.take(np.array([*range(len(packed)), *[-1] * (rows - len(packed))]))


def write_jsonl(path, examples):
    lines = [json.dumps({"input_ids": x.input_ids.tolist(), "labels": x.labels.tolist()}) + "\n" for x in examples]
    path.write_text("".join(lines))
    return path


def command(name, *arguments, **options):
    """Runs the command line in this process, on the CPU in fp32 unless told otherwise."""
    words = [name, *map(str, arguments)]
    for key, value in {"device": "cpu", "dtype": "float32", **options}.items():
        words += ["--" + key.replace("_", "-"), *([] if value is True else [str(value)])]
    return main(words)


def exported_config(folder):
    """Without `architectures`, which an export gains and the tiny configs lack."""
    config = json.loads((folder / "config.json").read_text())
    assert config.pop("architectures")
    return config


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def flatten(tensors):
    """Without an n-gram hash's constants, which would drown all else in a norm."""
    names = sorted(name for name in tensors if not re.search(r"\.ple_embedding\.\w+$", name))
    return torch.cat([tensors[name].flatten().float() for name in names])


class Run:
    """On several ranks, each makes its own, and they call the same methods in the same order."""

    def __init__(
        self, model, one_per_row=False, world=None, hooks=(), variant=None, arrange=None, trees=False, **options
    ):
        """`arrange` changes the planner's strategy. With `trees`, the step takes rows that share prefixes."""
        defaults = {"device": "cpu", "dtype": "float32", "seq_len": 32, "global_batch_size": 4, "micro_batch_size": 2}
        self.config = build_config(Options(model=str(model), **{**defaults, "adam_epsilon": 1e-4, **options}), world)
        self.options = options = self.config.options
        if arrange:
            self.config = replace(self.config, strategy=arrange(self.config.strategy))
        self.loaded = load_state(self.config)
        self.storage = self.loaded.storage
        packing = Packing(options.seq_len, one_per_row, branch_multiple=self.config.sharing.multiple if trees else 0)
        plan = self.loaded.strategy.training_plan(variant) if variant else None
        self.trainer = FusedStep(self.loaded, self.config.step_config, packing, hooks, plan)

    def batch(self, examples):
        return batch_of(examples, self.options.seq_len, self.options.global_batch_size)

    def step(self, examples, learning_rate=0.0):
        self.trainer.submit(self.batch(examples), learning_rate)
        return self.trainer.finish()

    def assignments(self):
        return self.trainer.executor.step_sums.loss_sums.tokens_per_expert.tolist()

    def _by_name(self, pick, weights):
        """Puts all ranks' shards together. Replicas must agree bit for bit."""
        shards = {weight.name: self.storage.shards[weight.name] for weight in weights}
        # As bytes, since pickling a tensor takes far longer.
        own = {name: (x.share.first, pick(x).cpu().view(torch.uint8).numpy().tobytes()) for name, x in shards.items()}
        everyone, wholes = self.config.world.all_gather_object(own), {}
        for weight in weights:
            pieces = {}
            for first, values in (theirs[weight.name] for theirs in everyone):
                if values and pieces.setdefault(first, values) != values:
                    raise AssertionError(f"The replicas of {weight.name} differ.")
            joined = bytearray().join(pieces[x] for x in sorted(pieces))
            dtype = pick(shards[weight.name]).dtype
            wholes[weight] = torch.frombuffer(joined, dtype=dtype).clone() if joined else torch.empty(0, dtype=dtype)
            assert len(wholes[weight]) == weight.size
        return {
            name: wholes[part.weight][part.start :][: np.prod(part.entry.shape)].view(part.entry.shape)
            for name, part in self.config.weights.layout.segments.items()
            if part.weight in wholes
        }

    def weights(self):
        """Copies, under the names of the tensors on disk."""
        return self._by_name(lambda shard: shard.precise, self.config.model.weights)

    def gradients(self):
        return self._by_name(
            lambda shard: shard.real("gradient"), [x for x in self.config.model.weights if not x.frozen]
        )

    def state(self):
        """The bits of everything that one step hands to the next, on this rank."""
        tensors = [
            x.tensors[kind] for x in self.storage.shards.values() for kind in sorted(x.tensors.keys() - {"gradient"})
        ]
        return torch.cat([x.flatten().cpu().view(torch.uint8) for x in (*tensors, self.trainer.optimizer.updates)])


def figures(outcome):
    return [outcome.loss, outcome.aux_loss, outcome.grad_norm]


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


def counting(monkeypatch, module, name):
    """The first argument of each call."""
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: (calls.append(arguments[0]), real(*arguments))[1])
    return calls
