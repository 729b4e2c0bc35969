"""Qwen3.5 and 3.6: Gated DeltaNet between gated attention layers, norms that scale by 1 + w, and MTP."""

from dataclasses import replace
from typing import Any

from headrace.model.core.part import Block, Part
from headrace.model.families import common, qwen2_moe
from headrace.model.families.family import TEXT_MODULE, Family, Names, under, wrapper
from headrace.model.families.vision import qwen_vision
from headrace.model.parts.attention import Attention
from headrace.model.parts.gated_delta import GatedDeltaNet
from headrace.model.parts.mlp import SharedExpert
from headrace.model.parts.mtp import MtpInput
from headrace.model.parts.recurrent import MixerHeads
from headrace.model.spec import Mtp, Spec

HYBRID_NAMES: Names = {
    **qwen2_moe.FAMILY.names,
    "mixer_in": [tuple(f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))],
    "taps": [("linear_attn.conv1d.weight",)],
    "log_rates": [("linear_attn.A_log",)],
    "step_bias": [("linear_attn.dt_bias",)],
    "mixer_norm": [("linear_attn.norm.weight",)],
    "mixer_out": [("linear_attn.out_proj.weight",)],
    "mtp_layer": [("mtp.",)],
    "mtp_block": [("layers.{n}.",)],
    "mtp_embedding_norm": [("pre_fc_norm_embedding.weight",)],
    "mtp_hidden_norm": [("pre_fc_norm_hidden.weight",)],
    "mtp_projection": [("fc.weight",)],
    "mtp_norm": [("norm.weight",)],
}
# A text model that transformers took out of its wrapper is saved under the wrapper's names.
TEXT_NAMES = under(HYBRID_NAMES, ["model.", TEXT_MODULE, "model."])


def hybrid_mixers(config: Any, by_group: bool = False) -> tuple[GatedDeltaNet, Attention]:
    """The two kinds of token mixer in a Qwen hybrid."""
    if not getattr(config, "attn_output_gate", True):
        raise ValueError("`attn_output_gate` is false, and transformers always gates.")
    eps = config.rms_norm_eps
    biased = config.attention_bias
    attention = common.attention(
        config, eps, rope=common.partial_rope(config), qk_norm="each head", gated=True, qkv_bias=biased, out_bias=biased
    )
    heads = MixerHeads(
        total=config.linear_num_value_heads,
        groups=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
    )
    return GatedDeltaNet(heads=heads, kernel_size=config.linear_conv_kernel_dim, eps=eps, by_group=by_group), attention


def hybrid_spec(config: Any, feed_forward: list[Block], by_group: bool = False) -> Spec:
    """The spec of a Qwen hybrid. `feed_forward` has an entry for each layer, and then that of MTP."""
    if getattr(config, "mtp_use_dedicated_embeddings", False):
        raise ValueError("`mtp_use_dedicated_embeddings` is not supported.")
    eps = config.rms_norm_eps
    delta, attention = hybrid_mixers(config, by_group)
    known: dict[str, Part] = {"linear_attention": delta, "full_attention": attention}
    blocks = [(mixer, *rest) for mixer, rest in zip(common.by_layer_type(config, known), feed_forward, strict=False)]
    mtp_block = (MtpInput(eps=eps), attention, *feed_forward[-1])
    mtp = Mtp(mtp_block, common.head(config, eps, norm="mtp_norm"), counted_in="mtp_num_hidden_layers")
    return replace(common.spec(config, blocks, mtp=mtp), centred_norms=True)


def _describe(config: Any) -> Spec:
    shared = SharedExpert(width=config.shared_expert_intermediate_size, gated=True)
    experts = common.softmax_routed(config, config.num_experts, config.moe_intermediate_size, True, shared)
    return hybrid_spec(config, [experts] * (config.num_hidden_layers + 1))


FAMILY = Family("qwen3_5_moe_text", _describe, TEXT_NAMES)
_FUSED_FIRST = {role: [HYBRID_NAMES[role][-1], *HYBRID_NAMES[role]] for role in ("fc1", "fc2")}
WRAPPER = wrapper(
    "qwen3_5_moe", FAMILY, names=under({**HYBRID_NAMES, **_FUSED_FIRST}, [TEXT_MODULE]), vision=qwen_vision
)
