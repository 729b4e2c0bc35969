"""PEFT as the reference for adapters. It is told of their layout here, apart from the code that saves them."""

import warnings

import torch

from tests.oracle import TOWER, Oracle

RANK, ALPHA = 3, 5.0
# For each projection that gets an adapter, the roles that it has in one family or another.
_ROLES = {
    "self_attn.q_proj": ("qkv", "qk", "q"),
    "self_attn.k_proj": ("qkv", "qk"),
    "self_attn.v_proj": ("qkv",),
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
}
_STACKS = {
    "qkv": [["q_proj", "k_proj", "v_proj"]],
    "qk": [["q_proj", "k_proj"]],
    "mixer_in": [["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], ["in_proj_qkvz", "in_proj_ba"]],
}


def adapter_weights(run):
    return [weight for weight in run.setup.model.weights if not weight.frozen]


def randomize(run, seed=0, std=0.1):
    """B starts at zero, which would hide every mistake in A. The values do not depend on the mesh."""
    generator = torch.Generator().manual_seed(seed)
    for weight in adapter_weights(run):
        if weight.init == "zeros":
            shard, values = run.storage.shards[weight.name], torch.randn(weight.size, generator=generator) * std
            shard.write(shard.share.first, values.bfloat16().narrow(0, shard.share.first, shard.share.count))


def whole(run, kind=None):
    """The adapters, or their gradients, put together from all ranks."""
    shards = {weight: run.storage.shards[weight.name] for weight in adapter_weights(run)}
    own = {x.name: (s.share.first, (s.real(kind) if kind else s.precise).float().cpu()) for x, s in shards.items()}
    tensors = {weight.name: torch.full(weight.shape, torch.nan) for weight in shards}
    for theirs in run.setup.world.collect(own):
        for name, (first, values) in theirs.items():
            tensors[name].view(-1).narrow(0, first, len(values)).copy_(values)
    return tensors


def as_in_peft(tensors, model):
    """By the names of that PEFT model's parameters."""
    arranged = {}
    for name, module in model.named_modules():
        if not hasattr(module, "lora_A"):
            continue
        prefix = f"layers.{name.partition('.layers.')[2].partition('.')[0]}."
        if parameter := getattr(module, "parameter_name", None):
            a, b = (tensors[f"{prefix}{'fc2' if parameter == 'down_proj' else 'fc1'}_{x}"] for x in "ab")
            a, b = torch.cat(list(a)), torch.stack(list(b), -1).flatten(1)
        else:
            parent, _, leaf = name.rpartition(".")
            (role,) = (role for role in _ROLES[".".join(name.split(".")[-2:])] if f"{prefix}{role}_a" in tensors)
            a, b = (tensors[f"{prefix}{role}_{x}"] for x in "ab")
            if stack := next((stack for stack in _STACKS.get(role, ()) if leaf in stack), None):
                widths = [model.get_submodule(f"{parent}.{x}").out_features for x in stack]
                a, b = a.chunk(len(stack))[stack.index(leaf)], b.split(widths)[stack.index(leaf)]
        arranged |= {f"{name}.lora_A.default.weight": a, f"{name}.lora_B.default.weight": b}
    assert sum(x.numel() for x in arranged.values()) == sum(x.numel() for x in tensors.values())
    return arranged


class PeftOracle(Oracle):
    """PEFT changes the model in place, so the oracle's methods see the adapters."""

    def adapt(self, tensors=None, rank=RANK, alpha=ALPHA):
        from peft import LoraConfig, get_peft_model

        experts = [name for name, x in self.model.named_parameters() if x.ndim == 3 and ".experts." in name]
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(_ROLES), target_parameters=experts)
        if self.model.config.model_type == "gemma4":  # Its tower has projections of the same names.
            config.exclude_modules = f".*{TOWER.pattern}.*"
        self.peft = get_peft_model(self.model, config)
        if tensors:
            assert not self.peft.load_state_dict(as_in_peft(tensors, self.peft), strict=False).unexpected_keys
        return self

    def load(self, folder):
        from peft import PeftModel, get_peft_model_state_dict
        from safetensors import safe_open

        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # PEFT only warns of missing keys.
            self.peft = PeftModel.from_pretrained(self.model, folder)
        expected = get_peft_model_state_dict(self.peft, save_embedding_layers=False)
        assert set(safe_open(folder / "adapter_model.safetensors", "pt").keys()) == set(expected)
        return self

    def adapter_gradients(self):
        return {name: x.grad for name, x in self.peft.named_parameters() if ".lora_" in name}
