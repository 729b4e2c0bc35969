"""Nemotron-H and Nemotron 3: one mixer in each layer, which is Mamba2, attention without RoPE, experts or an MLP."""

from typing import Any

from headrace.kernels.basic.swiglu import Activation
from headrace.model.core.part import Block
from headrace.model.families import common
from headrace.model.families.deepseek_v3 import sigmoid_router
from headrace.model.families.family import Family, Names
from headrace.model.parts.embedding import Embedding
from headrace.model.parts.experts import Experts
from headrace.model.parts.latent_moe import LatentDown, LatentUp
from headrace.model.parts.mamba import Mamba2
from headrace.model.parts.mlp import Mlp, SharedExpert
from headrace.model.parts.norm import Norm
from headrace.model.parts.recurrent import MixerHeads
from headrace.model.spec import Spec

_SQUARED_RELU = Activation(kind="relu2")
_FIXED = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "mlp_bias": False, "hidden_dropout": 0}


def mamba_names(module: str) -> Names:
    tensors = {
        "mixer_in": "in_proj.weight",
        "mixer_in_bias": "in_proj.bias",
        "taps": "conv1d.weight",
        "taps_bias": "conv1d.bias",
        "log_rates": "A_log",
        "step_bias": "dt_bias",
        "skip": "D",
        "mixer_norm": "norm.weight",
        "mixer_out": "out_proj.weight",
        "mixer_out_bias": "out_proj.bias",
    }
    return {role: [(f"{module}.{name}",)] for role, name in tensors.items()}


def _experts(config: Any, eps: float) -> Block:
    router = sigmoid_router(config)
    latent = config.moe_latent_size
    shared = SharedExpert(width=config.moe_shared_expert_intermediate_size, activation=_SQUARED_RELU)
    width = config.moe_intermediate_size
    experts = Experts(
        count=router.experts, top_k=router.config.top_k, width=width, activation=_SQUARED_RELU, size=latent
    )
    routed = (experts,) if latent is None else (LatentDown(latent), experts, LatentUp(latent))
    return (Norm("mlp_norm", eps), router, shared, *routed)


def _describe(config: Any) -> Spec:
    common.refuse_other_values(config, _FIXED)
    eps = config.layer_norm_epsilon
    mamba = Mamba2(
        heads=MixerHeads(config.mamba_num_heads, config.n_groups, config.ssm_state_size, config.mamba_head_dim),
        kernel_size=config.conv_kernel,
        eps=eps,
        dt_limits=tuple(config.time_step_limit),
        conv_bias=config.use_conv_bias,
        biases=config.use_bias,
    )
    mixers: dict[str, Block] = {
        "linear_attention": (mamba,),
        "full_attention": (common.attention(config, eps, uses_rope=False),),
        "mlp": (Mlp(width=config.intermediate_size, eps=eps, activation=_SQUARED_RELU),),
        "moe": _experts(config, eps) if "moe" in config.layer_types else (),
    }
    embedding = Embedding(vocab_size=config.vocab_size, pad_token=None)  # Its padding token is trained as any other.
    return common.spec(config, common.by_layer_type(config, mixers), embedding, common.head(config, eps))


FAMILY = Family(
    "nemotron_h",
    _describe,
    {
        **mamba_names("mixer"),
        "layer": [("backbone.layers.{n}.",), ("model.layers.{n}.",)],
        "embedding": [("backbone.embeddings.weight",), ("model.embeddings.weight",)],
        "final_norm": [("backbone.norm_f.weight",), ("model.norm_f.weight",)],
        "head": [("lm_head.weight",)],
        "attention_norm": [("norm.weight",)],
        "qkv": [tuple(f"mixer.{part}_proj.weight" for part in "qkv")],
        "out": [("mixer.o_proj.weight",)],
        "mlp_norm": [("norm.weight",)],
        "dense_fc1": [("mixer.up_proj.weight",)],
        "dense_fc2": [("mixer.down_proj.weight",)],
        "router": [("mixer.gate.weight",)],
        "selection_bias": [("mixer.gate.e_score_correction_bias",)],
        "shared_fc1": [("mixer.shared_experts.up_proj.weight",)],
        "shared_fc2": [("mixer.shared_experts.down_proj.weight",)],
        "latent_in": [("mixer.fc1_latent_proj.weight",)],
        "latent_out": [("mixer.fc2_latent_proj.weight",)],
        "fc1": [("mixer.experts.{e}.up_proj.weight",), ("mixer.experts.up_proj",)],
        "fc2": [("mixer.experts.{e}.down_proj.weight",), ("mixer.experts.down_proj",)],
    },
)
