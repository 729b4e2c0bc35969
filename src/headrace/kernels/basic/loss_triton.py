"""Cross-entropy: a program makes one pass over a token's logits for the loss, and one back for the gradient.

Most of the way back should still be in L2. So a large vocabulary has blocks at which a multiprocessor works on one
token at a time. A smaller one has room for several, which hide each other's latency.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.common_triton import jit

# The logits that one thread loads together. Each lane has its own maximum, so threads need not sync.
_LANE = tl.constexpr(8)
_LOG_2 = tl.constexpr(math.log(2))


@jit
def scaled_logits(logits: tl.tensor, scale: tl.tensor, temperature: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """The scaled and soft-capped logits over the temperature, in units of log 2."""
    if SOFTCAP is None:
        scaled = logits.to(tl.float32) * (scale / _LOG_2 / temperature)
    else:
        scaled = (2 * tl.sigmoid(logits.to(tl.float32) * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP / _LOG_2 / temperature)
    return scaled


@jit
def _gradient(
    scaled: tl.tensor,
    lse: tl.tensor,
    is_target: tl.tensor,
    temperature: tl.tensor,
    SOFTCAP: tl.constexpr,
    Z_LOSS_COEF: tl.constexpr,
) -> tl.tensor:
    gradient = tl.exp2(scaled - lse)
    if Z_LOSS_COEF != 0:
        gradient *= 1 + lse * (2 * _LOG_2 * Z_LOSS_COEF)
    gradient -= is_target.to(tl.float32)
    if SOFTCAP is not None:
        tanh = scaled * (_LOG_2 / SOFTCAP * temperature)
        gradient *= 1 - tanh * tanh
    return gradient


@jit
def _cross_entropy(
    LOGITS: tl.tensor,
    TARGETS: tl.tensor,
    WEIGHT: tl.tensor,
    LOSSES: tl.tensor,
    Z_LOSSES: tl.tensor,
    TEMPERATURES: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    Z_LOSS_COEF: tl.constexpr,
    WEIGHT_PER_TOKEN: tl.constexpr,
    STRIDE: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    LOGITS += token * STRIDE
    LAST: tl.constexpr = (V - 1) // BLOCK * BLOCK
    column = tl.arange(0, BLOCK // _LANE)[:, None] * _LANE + tl.arange(0, _LANE)[None, :]
    target = tl.load(TARGETS + token)
    has_target = target >= 0
    temperature = 1.0 if TEMPERATURES is None else tl.load(TEMPERATURES + token)
    target_logit = scaled_logits(tl.load(LOGITS + tl.maximum(target, 0)), scale, temperature, SOFTCAP)

    lane_max = tl.full([BLOCK // _LANE], -3e38, tl.float32)
    total = tl.zeros([BLOCK // _LANE], tl.float32)
    for start in range(0, tl.where(has_target, LAST, 0), BLOCK):
        logits = scaled_logits(tl.load(LOGITS + start + column), scale, temperature, SOFTCAP)
        prev_max = lane_max
        lane_max = tl.maximum(lane_max, tl.max(logits, 1))
        total = total * tl.exp2(prev_max - lane_max) + tl.sum(tl.exp2(logits - lane_max[:, None]), 1)
    mask = column < V - LAST
    tail = tl.where(
        mask, scaled_logits(tl.load(LOGITS + LAST + column, mask, 0.0), scale, temperature, SOFTCAP), float("-inf")
    )
    row_max = tl.max(tl.maximum(lane_max, tl.max(tail, 1)))
    lse = row_max + tl.log2(tl.sum(total * tl.exp2(lane_max - row_max) + tl.sum(tl.exp2(tail - row_max), 1)))
    loss = (lse - target_logit) * _LOG_2
    tl.store(LOSSES + token, tl.where((target < 0) | (loss < 0), 0.0, loss))  # Rounding can take it below zero.
    if Z_LOSSES is not None:
        tl.store(Z_LOSSES + token, tl.where(has_target, lse * lse * (_LOG_2 * _LOG_2), 0.0))

    if WEIGHT is not None:
        tl.debug_barrier()  # The target's logit is read before any thread overwrites it.
        if WEIGHT_PER_TOKEN:
            WEIGHT += token
        weight = tl.load(WEIGHT) * scale / temperature
        gradient = _gradient(tail, lse, column == target - LAST, temperature, SOFTCAP, Z_LOSS_COEF) * weight
        tl.store(LOGITS + LAST + column, tl.where(has_target, gradient, 0.0), mask, eviction_policy="evict_first")
        for back in range(0, LAST, BLOCK):
            start = LAST - BLOCK - back
            logits = scaled_logits(
                tl.load(LOGITS + start + column, has_target, eviction_policy="evict_first"), scale, temperature, SOFTCAP
            )
            gradient = _gradient(logits, lse, column == target - start, temperature, SOFTCAP, Z_LOSS_COEF) * weight
            tl.store(LOGITS + start + column, tl.where(has_target, gradient, 0.0), eviction_policy="evict_first")


def _block(vocabulary: int) -> int:
    if vocabulary <= 16384:
        return min(max(triton.next_power_of_2(vocabulary), 1024), 4096)
    # An odd vocabulary's mask stops wide loads in its last block.
    return 8192 if vocabulary <= 65536 or vocabulary % 8 else 32768


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    scale: float,
    weight: Tensor | None = None,
    softcap: float | None = None,
    z_losses: Tensor | None = None,
    z_loss_coef: float = 0.0,
    temperatures: Tensor | None = None,
) -> Tensor:
    size, vocabulary = logits.shape
    block = _block(vocabulary)
    losses = logits.new_empty(size, dtype=torch.float32)
    shape = (weight is not None and len(weight) > 1, logits.stride(0), vocabulary, block)
    settings = (float(scale), softcap, 0.0 if z_losses is None else z_loss_coef)
    tensors = (logits, targets, weight, losses, z_losses, temperatures)
    _cross_entropy[(size,)](*tensors, *settings, *shape, num_warps=block // 1024)
    return losses
