"""Cross-entropy: a program makes one pass over a token's logits for the loss, and one back for the gradient.

Blocks are so large that a multiprocessor works on one token at a time. Most of the way back is then still in L2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit

_LARGEST_BLOCK, _LARGEST_ODD_BLOCK = 32768, 8192  # An odd vocabulary's mask stops wide loads in its last block.
_LANE = tl.constexpr(8)  # logits that one thread loads together. Each lane has its own peak, so threads need not meet.
_LOG_2 = tl.constexpr(math.log(2))


@jit
def _scaled(logits: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """In units of log 2."""
    if CAP is None:
        scaled = logits.to(tl.float32) * (scale / _LOG_2)
    else:
        scaled = (2 * tl.sigmoid(logits.to(tl.float32) * (2 * scale / CAP)) - 1) * (CAP / _LOG_2)
    return scaled


@jit
def _gradient(scaled: tl.tensor, log_total: tl.tensor, is_target: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    gradient = tl.exp2(scaled - log_total) - is_target.to(tl.float32)
    if CAP is not None:
        bent = scaled * (_LOG_2 / CAP)
        gradient *= 1 - bent * bent
    return gradient


@jit
def _cross_entropy(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    WEIGHT: tl.tensor,
    LOSSES: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    WEIGHT_EACH: tl.constexpr,
    STRIDE: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    LOGITS += token * STRIDE
    LAST: tl.constexpr = (V - 1) // BLOCK * BLOCK
    column = tl.arange(0, BLOCK // _LANE)[:, None] * _LANE + tl.arange(0, _LANE)[None, :]
    target = tl.load(TARGETS + token)
    scored = target >= 0
    correct = _scaled(tl.load(LOGITS + tl.maximum(target, 0)), scale, CAP)

    peak, total = tl.full([BLOCK // _LANE], -3e38, tl.float32), tl.zeros([BLOCK // _LANE], tl.float32)
    for start in range(0, tl.where(scored, LAST, 0), BLOCK):
        logits = _scaled(tl.load(LOGITS + start + column), scale, CAP)
        earlier, peak = peak, tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(earlier - peak) + tl.sum(tl.exp2(logits - peak[:, None]), 1)
    inside = column < V - LAST
    tail = tl.where(inside, _scaled(tl.load(LOGITS + LAST + column, inside, 0.0), scale, CAP), float("-inf"))
    top = tl.max(tl.maximum(peak, tl.max(tail, 1)))
    log_total = top + tl.log2(tl.sum(total * tl.exp2(peak - top) + tl.sum(tl.exp2(tail - top), 1)))
    loss = (log_total - correct) * _LOG_2
    tl.store(LOSSES + token, tl.where((target < 0) | (loss < 0), 0.0, loss))  # Rounding can take it below zero.

    if WEIGHT is not None:
        tl.debug_barrier()  # The target's logit is read before any thread overwrites it.
        if WEIGHT_EACH:
            WEIGHT += token
        weight = tl.load(WEIGHT) * scale
        gradient = _gradient(tail, log_total, column == target - LAST, CAP) * weight
        tl.store(LOGITS + LAST + column, tl.where(scored, gradient, 0.0), inside, eviction_policy="evict_first")
        for back in range(0, LAST, BLOCK):
            start = LAST - BLOCK - back
            logits = _scaled(tl.load(LOGITS + start + column, scored, eviction_policy="evict_first"), scale, CAP)
            gradient = _gradient(logits, log_total, column == target - start, CAP) * weight
            tl.store(LOGITS + start + column, tl.where(scored, gradient, 0.0), eviction_policy="evict_first")


def cross_entropy(
    logits: Tensor, targets: Tensor, scale: float, weight: Tensor | None = None, cap: float | None = None
) -> Tensor:
    size, vocabulary = logits.shape
    block = min(max(triton.next_power_of_2(vocabulary), 1024), _LARGEST_ODD_BLOCK if vocabulary % 8 else _LARGEST_BLOCK)
    losses = logits.new_empty(size, dtype=torch.float32)
    shape = (weight is not None and len(weight) > 1, logits.stride(0), vocabulary, block)
    _cross_entropy[(size,)](logits, targets, weight, losses, float(scale), cap, *shape, num_warps=block // 1024)
    return losses
