"""PEFT as the reference for adapters. It is told of their layout here, apart from the code that saves them."""

import warnings
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from tests.oracle import TOWER, Oracle

RANK = 3
ALPHA = 5.0
ALL_TARGETS = ("attention", "experts", "mlp", "head")
# Before 0.22, PEFT takes the MLPs of an MoE family, and AFMoE's attention gate, for its experts.
_PEFT_ADAPTS_MLPS = Version(version("peft")) >= Version("0.22")
LAYER_TARGETS = ALL_TARGETS[:3] if _PEFT_ADAPTS_MLPS else ()
needs_mlp_adapters = pytest.mark.skipif(not _PEFT_ADAPTS_MLPS, reason="needs PEFT 0.22")
ROW_TOKENS = ("0", "7", "51", "100")  # The first two are some models' padding.
# For each projection that gets an adapter, the roles that it has in one family or another.
_ROLES = {
    "self_attn.q_proj": ("qkv", "qkvg", "qk", "q"),
    "self_attn.k_proj": ("qkv", "qkvg", "qk"),
    "self_attn.v_proj": ("qkv", "qkvg"),
    **{f"self_attn.{x}_proj": ("qkvg",) for x in ("gate", "g")},
    "self_attn.o_proj": ("out",),
    "self_attn.q_a_proj": ("q_down", "query_down"),
    "self_attn.q_b_proj": ("q_up", "query_up"),
    "self_attn.kv_a_proj_with_mqa": ("kv_down",),
    "self_attn.kv_b_proj": ("kv_up",),
    "self_attn.kv_proj": ("key_value",),
    "self_attn.o_b_proj": ("out",),
    "self_attn.out_proj": ("out",),
    **{f"linear_attn.in_proj_{x}": ("mixer_in",) for x in ("qkv", "z", "b", "a", "qkvz", "ba")},
    "linear_attn.out_proj": ("mixer_out",),
    **{f"mixer.{x}_proj": ("qkv",) for x in "qkv"},
    "mixer.o_proj": ("out",),
    "mixer.in_proj": ("mixer_in",),
    "mamba.in_proj": ("mixer_in",),
    "conv.in_proj": ("mixer_in",),
    "conv.out_proj": ("mixer_out",),
    **{f"{x}.{y}_proj": ("dense_fc1",) for x in ("mlp", "mixer") for y in ("gate", "up")},
    **{f"{x}.down_proj": ("dense_fc2",) for x in ("mlp", "mixer")},
    **{f"shared_expert{s}.{y}_proj": ("shared_fc1",) for s in ("", "s") for y in ("gate", "up")},
    **{f"shared_expert{s}.down_proj": ("shared_fc2",) for s in ("", "s")},
    **{f"feed_forward.{x}": ("dense_fc1",) for x in ("w1", "w3")},
    "feed_forward.w2": ("dense_fc2",),
    "shared_mlp.input_linear": ("dense_fc1", "shared_fc1"),
    "shared_mlp.output_linear": ("dense_fc2", "shared_fc2"),
    "lm_head": ("head",),
}
_STACKS = {
    "qkv": [["q_proj", "k_proj", "v_proj"]],
    "qkvg": [["q_proj", "k_proj", "v_proj", "gate_proj", "g_proj"]],
    "qk": [["q_proj", "k_proj"]],
    "mixer_in": [["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], ["in_proj_qkvz", "in_proj_ba"]],
    "dense_fc1": [["gate_proj", "up_proj"], ["w1", "w3"]],
    "shared_fc1": [["gate_proj", "up_proj"]],
}


def adapter_weights(run):
    return [weight for weight in run.config.model.weights if not weight.frozen]


def randomize(run, seed=0, std=0.1):
    """B starts at zero, which would hide every mistake in A. The values do not depend on the mesh."""
    generator = torch.Generator().manual_seed(seed)
    for weight in adapter_weights(run):
        if weight.init != "uniform":
            shard = run.storage.shards[weight.name]
            values = torch.randn(weight.size, generator=generator) * std
            shard.write(shard.share.first, values.bfloat16().narrow(0, shard.share.first, shard.share.count))


def whole(run, kind=None):
    """The adapters, or their gradients, put together from all ranks."""
    shards = {weight: run.storage.shards[weight.name] for weight in adapter_weights(run)}
    own = {x.name: (s.share.first, (s.real(kind) if kind else s.precise).float().cpu()) for x, s in shards.items()}
    tensors = {weight.name: torch.full(weight.shape, torch.nan) for weight in shards}
    for theirs in run.config.world.all_gather_object(own):
        for name, (first, values) in theirs.items():
            tensors[name].view(-1).narrow(0, first, len(values)).copy_(values)
    return tensors


def _prefix(name):
    return f"layers.{name.partition('.layers.')[2].partition('.')[0]}." if ".layers." in name else ""


def _roles(name):
    return _ROLES.get(".".join(name.split(".")[-2:] if ".layers." in name else name.split(".")[-1:]), ())


def _stack_role(parameter):
    return "fc2" if parameter.endswith("down_proj") else "fc1"


def as_in_peft(tensors, model):
    """The adapters under the names of that PEFT model's parameters."""
    arranged = {}
    for name, module in model.named_modules():
        if name.endswith(".token_adapter") and not module.tied_adapter:
            table = "head" if ".lm_head." in name else "embedding"
            arranged[f"{name}.trainable_tokens_delta.default"] = tensors[f"{table}_rows"]
        if not hasattr(module, "lora_A"):
            continue
        prefix = _prefix(name)
        if parameter := getattr(module, "parameter_name", None):
            a, b = (tensors[f"{prefix}{_stack_role(parameter)}_{x}"] for x in "ab")
            a = torch.cat(list(a))
            b = torch.stack(list(b), -1).flatten(1)
        else:
            parent, _, leaf = name.rpartition(".")
            (role,) = (role for role in _roles(name) if f"{prefix}{role}_a" in tensors)
            a, b = (tensors[f"{prefix}{role}_{x}"] for x in "ab")
            if stack := next((stack for stack in _STACKS.get(role, ()) if leaf in stack), None):
                stack = [x for x in stack if hasattr(model.get_submodule(parent), x)]
                widths = [model.get_submodule(f"{parent}.{x}").out_features for x in stack]
                a = a.chunk(len(stack))[stack.index(leaf)]
                b = b.split(widths)[stack.index(leaf)]
        arranged |= {f"{name}.lora_A.default.weight": a, f"{name}.lora_B.default.weight": b}
    assert sum(x.numel() for x in arranged.values()) == sum(x.numel() for x in tensors.values())
    return arranged


class PeftOracle(Oracle):
    """PEFT changes the model in place, so the oracle's methods see the adapters."""

    def adapt(self, tensors=None, rank=RANK, alpha=ALPHA, tokens=ROW_TOKENS):
        """Adapts what `tensors` has, or else all but the head."""
        from peft import LoraConfig, get_peft_model

        def wanted(name, roles):
            return any(f"{_prefix(name)}{role}_a" in tensors if tensors else role != "head" for role in roles)

        stacks = [name for name, x in self.model.named_parameters() if x.ndim == 3 and ".experts." in name]
        modules = {name: x for name, x in self.model.named_modules() if not TOWER.search(name)}
        embedding = next(name for name, x in modules.items() if x is self.model.get_input_embeddings())
        head = "lm_head" + ".base_layer" * wanted("lm_head", ["head"])
        tables = [
            name for role, name in (("embedding", embedding), ("head", head)) if f"{role}_rows" in (tensors or ())
        ]
        config = LoraConfig(
            r=rank,
            lora_alpha=alpha,
            target_modules=[name for name in modules if wanted(name, _roles(name))],
            target_parameters=[name for name in stacks if wanted(name, [_stack_role(name)])],
            trainable_token_indices={name: list(map(int, tokens)) for name in tables} or None,
        )
        if not _PEFT_ADAPTS_MLPS and any(name.endswith("self_attn.gate_proj") for name in config.target_modules):
            pytest.skip("needs PEFT 0.22")
        self.peft = get_peft_model(self.model, config)
        if tensors:
            assert not self.peft.load_state_dict(as_in_peft(tensors, self.peft), strict=False).unexpected_keys
        return self

    def drop(self, factor_of, tensors):
        """Multiplies each dense adapter's input by what `factor_of` gives for the name of its weight."""
        for name, module in self.peft.named_modules():
            if hasattr(module, "lora_A") and not getattr(module, "parameter_name", None):
                (own,) = (_prefix(name) + role for role in _roles(name) if f"{_prefix(name)}{role}_a" in tensors)
                module.lora_A.default.register_forward_pre_hook(lambda _, x, own=own: x[0] * factor_of(own))

    def load(self, folder):
        from peft import PeftModel, get_peft_model_state_dict
        from safetensors import safe_open

        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # PEFT only warns of missing keys.
            warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")
            self.peft = PeftModel.from_pretrained(self.model, folder)
        expected = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        if self.model.config.model_type == "laguna":  # PEFT cannot load these under the names that it saves.
            expected = {name.replace(".shared_experts.", ".shared_expert.") for name in expected}
        assert set(safe_open(folder / "adapter_model.safetensors", "pt").keys()) == set(expected)
        return self

    def adapter_gradients(self):
        return {name: x.grad for name, x in self.peft.named_parameters() if ".lora_" in name or "_delta." in name}
