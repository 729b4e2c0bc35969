"""The kernels that the peer may use in place of transformers' own attention, experts and loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from headrace.model.core.batch import Batch

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # from the hidden states, the head and the targets to a sum
_WIDEST_FLASH_HEAD = 256
_LIGER_CHUNK = 16  # By default Liger takes 256 tokens of a large vocabulary at a time, which starves its GEMMs.


def _masked_documents(q: Tensor, k: Tensor, v: Tensor, scaling: float, boundaries: Tensor) -> Tensor:
    """SDPA's memory-efficient kernel, which takes heads of any size."""
    rows, heads, length, _ = q.shape
    tokens = torch.arange(rows * length, device=q.device, dtype=boundaries.dtype)
    documents = torch.bucketize(tokens, boundaries, right=True).view(rows, 1, length)
    visible = (documents[..., None] == documents[:, :, None]).tril()
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scaling).transpose(1, 2)


def flash_documents(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, boundaries: Tensor, **more: Any
) -> tuple[Tensor, None]:
    """FlashAttention over documents, as in transformers' padding-free mode. SDPA would need a dense mask."""
    rows, _heads, length, size = q.shape
    if size > _WIDEST_FLASH_HEAD:
        return _masked_documents(q, k, v, scaling, boundaries), None
    window = ((more.get("sliding_window") or 0) - 1, 0)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in (varlen_attn.__kwdefaults__ or {}) else {}
    out: Any = varlen_attn(
        q, k, v, boundaries, boundaries, length, length, scale=scaling, window_size=window, **grouped
    )
    return out.unflatten(0, (rows, length)), None


def flash_boundaries(steps: list[list[Batch]]) -> list[list[Any]]:
    """FlashAttention's `cu_seqlens` for each micro-batch, padded to one length so that the layers compile once."""
    starts = [[(batch.positions.flatten() == 0).nonzero()[:, 0].int() for batch in batches] for batches in steps]
    size, end = 1 + max(len(x) for step in starts for x in step), len(steps[0][0].tokens)
    return [[torch.nn.functional.pad(x, (0, size - len(x)), value=end) for x in step] for step in starts]


def flex_documents(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, boundaries: Any, **_: Any
) -> tuple[Tensor, None]:
    out: Any = flex_attention(q, k, v, block_mask=boundaries, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def flex_boundaries(steps: list[list[Batch]]) -> list[list[Any]]:
    def mask_of(positions: Tensor) -> Any:
        rows, length = positions.shape
        return create_block_mask(
            lambda b, h, q, k: (q >= k) & (q - k <= positions[b, q]), rows, None, length, length, positions.device
        )

    return [[mask_of(batch.positions.clone()) for batch in batches] for batches in steps]


def window_masks(length: int, window: int, device: torch.device) -> dict[str, Any]:
    """The block masks of FlexAttention, which sinks need. transformers would rebuild them in every forward."""

    def within(reach: int) -> Any:
        return create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < reach), None, None, length, length, device)

    return {"full_attention": within(length), "sliding_attention": within(window)}


def compiled_loss(logit_scale: float, cap: float | None, mode: str) -> Loss:
    @torch.compile(mode=mode)
    def loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden, head).flatten(0, 1).float() * logit_scale
        logits = logits if cap is None else cap * (logits / cap).tanh()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    return loss


def liger_loss(logit_scale: float, cap: float | None) -> Loss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return lambda hidden, head, targets: liger_fused_linear_cross_entropy(
        hidden.flatten(0, 1) * logit_scale, head, targets, reduction="sum", softcap=cap, chunk_mem_const=_LIGER_CHUNK
    )


@torch.compiler.disable
def liger_experts(experts: Any, x: Tensor, choice: Tensor, gates: Tensor) -> Tensor:
    """Liger's fused MoE, which autotunes for some minutes at its first call."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, experts.gate_up_proj, experts.down_proj, choice.int(), gates)


def fla_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True)
