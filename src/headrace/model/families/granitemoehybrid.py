"""Granite 4: Mamba2 between a few attention layers, and a shared MLP, beside experts or alone."""

from typing import Any

from headrace.model.core.part import Block, Part
from headrace.model.families import common, granitemoe
from headrace.model.families.family import Family
from headrace.model.families.nemotron_h import mamba_names
from headrace.model.parts.mamba import Mamba2
from headrace.model.parts.mlp import Mlp, SharedExpert
from headrace.model.parts.recurrent import MixerHeads
from headrace.model.spec import Spec


def _feed_forward(config: Any) -> Block:
    width = config.shared_intermediate_size
    residual_scale = float(config.residual_multiplier)
    if not config.num_local_experts:
        return (Mlp(width=width, eps=config.rms_norm_eps, scale=residual_scale, one_module=True),)
    return granitemoe.experts(config, SharedExpert(width=width, scale=residual_scale, one_module=True))


def _describe(config: Any) -> Spec:
    mamba = Mamba2(
        heads=MixerHeads(config.mamba_n_heads, config.mamba_n_groups, config.mamba_d_state, config.mamba_d_head),
        kernel_size=config.mamba_d_conv,
        eps=config.rms_norm_eps,
        dt_limits=tuple(config.time_step_limit),
        conv_bias=config.mamba_conv_bias,
        biases=config.mamba_proj_bias,
        residual_scale=float(config.residual_multiplier),
    )
    attention = granitemoe.attention(config, uses_rope=config.position_embedding_type == "rope")
    mixers: dict[str, Part] = {"linear_attention": mamba, "full_attention": attention}
    rest = _feed_forward(config)
    return granitemoe.spec(config, [(mixer, *rest) for mixer in common.by_layer_type(config, mixers)])


FAMILY = Family(
    "granitemoehybrid",
    _describe,
    {
        **granitemoe.FAMILY.names,
        **mamba_names("mamba"),
        **dict.fromkeys(("dense_fc1", "shared_fc1"), (("shared_mlp.input_linear.weight",),)),
        **dict.fromkeys(("dense_fc2", "shared_fc2"), (("shared_mlp.output_linear.weight",),)),
    },
)
