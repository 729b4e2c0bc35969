"""Cross-entropy: a program makes one pass over a token's logits for the loss, and one more for the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.fused.rows import warps_for


@triton.jit
def _chunk(
    LOGITS: tl.tensor, start: tl.tensor, scale: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    # An odd vocabulary's mask would stop wide loads, so only the last chunk has one.
    column = start + tl.arange(0, BLOCK)
    inside = (column < V) | WHOLE
    return tl.where(inside, tl.load(LOGITS + column, inside, 0.0).to(tl.float32) * scale, float("-inf"))


@triton.jit
def _cross_entropy(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    WEIGHT: tl.tensor,
    LOSSES: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    LOGITS += token * STRIDE
    LAST: tl.constexpr = (V - 1) // BLOCK * BLOCK
    target = tl.load(TARGETS + token)
    tail = _chunk(LOGITS, LAST, scale, V, BLOCK, False)
    peak = tl.max(tail)
    total = tl.sum(tl.exp(tail - peak))
    for start in range(0, LAST, BLOCK):
        logits = _chunk(LOGITS, start, scale, V, BLOCK, True)
        higher = tl.maximum(peak, tl.max(logits))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher))
        peak = higher
    log_total = peak + tl.log(total)
    correct = tl.load(LOGITS + tl.maximum(target, 0)).to(tl.float32) * scale
    tl.store(LOSSES + token, tl.where(target >= 0, log_total - correct, 0.0))
    if WEIGHT is not None:
        tl.debug_barrier()  # The target's logit is read before any thread overwrites it.
        weight = tl.where(target >= 0, tl.load(WEIGHT) * scale, 0.0)
        for start in range(0, LAST, BLOCK):
            column = start + tl.arange(0, BLOCK)
            probs = tl.exp(_chunk(LOGITS, start, scale, V, BLOCK, True) - log_total)
            tl.store(LOGITS + column, (probs - (column == target).to(tl.float32)) * weight)
        column = LAST + tl.arange(0, BLOCK)
        tl.store(LOGITS + column, (tl.exp(tail - log_total) - (column == target).to(tl.float32)) * weight, column < V)


def cross_entropy(logits: Tensor, targets: Tensor, scale: float, weight: Tensor | None = None) -> Tensor:
    size, vocabulary = logits.shape
    block = min(triton.next_power_of_2(vocabulary), 4096)
    losses = logits.new_empty(size, dtype=torch.float32)
    _cross_entropy[(size,)](
        logits, targets, weight, losses, scale, logits.stride(0), vocabulary, block, num_warps=warps_for(block)
    )
    return losses
