"""Token sampling: a program passes twice over a row's logits, for their maximum, and for their sum and the draw.

Nothing is sorted. Top-k and top-p are each a threshold on the logits, which takes a further pass for each of its bits.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.basic import sampling
from headrace.kernels.basic.loss_triton import scaled_logits
from headrace.kernels.basic.rounding_triton import GOLDEN, hash32
from headrace.kernels.common_triton import jit

_MAX_BLOCK = 8192
_LOG_2 = tl.constexpr(math.log(2))
_BELOW_ONE = tl.constexpr(sampling.BELOW_ONE)


@jit
def _gumbel_noise(key: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    inner = hash32(hash32(position.to(tl.int32)) ^ key.to(tl.int32))
    outer = hash32((inner + GOLDEN) ^ (key >> 32).to(tl.int32))
    bits = hash32(hash32(ids ^ inner) + outer) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (1 / 0x80000000), _BELOW_ONE)
    # -log(1 - uniform). Near 0 the difference would lose the low bits, so its series takes over.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@jit
def _load(LOGITS: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(LOGITS + ids, ids < V, float("-inf")).to(tl.float32)


@jit
def _measure(
    LOGITS: tl.tensor,
    least: tl.tensor,
    tempering: tl.tensor,
    SOFTCAP: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The number of the logits from `least` up; or their mass, given their scale, temperature and scaled maximum."""
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, V, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(LOGITS, ids, V)
        if tempering is None:
            weight = 1.0
        else:
            weight = tl.exp2(scaled_logits(logits, tempering[0], tempering[1], SOFTCAP) - tempering[2])
        total += tl.where((logits >= least) & (ids < V), weight, 0.0)
    return tl.sum(total)


@jit
def _from_rank(rank: tl.tensor) -> tl.tensor:
    """The fp32 value with that place in the order of all, from -2 ** 31 up. Both ends are NaN."""
    return tl.where(rank < 0, rank ^ 0x7FFFFFFF, rank).to(tl.int32).to(tl.float32, bitcast=True)


@jit
def _threshold(
    LOGITS: tl.tensor,
    wanted: tl.tensor,
    tempering: tl.tensor,
    SOFTCAP: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold whose `_measure` reaches `wanted`, by bisection. It is NaN if no finite one does."""
    rank = tl.full([], -0x80000000, tl.int64)
    stride = -rank
    for _ in range(16 if LOGITS.dtype.element_ty == tl.bfloat16 else 32):  # bf16 is the upper half of fp32.
        reaches = _measure(LOGITS, _from_rank(rank + stride), tempering, SOFTCAP, V, BLOCK) >= wanted
        rank = tl.where(reaches, rank + stride, rank)
        stride = stride >> 1
    return _from_rank(rank)


@jit
def _draw_tokens(
    LOGITS: tl.tensor,
    TEMPERATURES: tl.tensor,
    TOP_K: tl.tensor,
    TOP_P: tl.tensor,
    KEYS: tl.tensor,
    POSITIONS: tl.tensor,
    TOKENS: tl.tensor,
    LOGPROBS: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    STRIDE: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    LOGITS += row * STRIDE
    temperature = tl.load(TEMPERATURES + row)
    is_greedy = temperature == 0
    temperature = tl.where(is_greedy, 1.0, temperature)
    lane_max = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, V, BLOCK):
        lane_max = tl.maximum(lane_max, _load(LOGITS, start + tl.arange(0, BLOCK), V))
    largest = tl.max(lane_max)
    top = scaled_logits(largest, scale, temperature, SOFTCAP)
    tempering = (scale, temperature, top)

    least = tl.where(is_greedy, largest, float("-inf"))  # of the logits that may be drawn
    top_k = tl.load(TOP_K + row)
    if (top_k > 0) & (top_k < V) & ~is_greedy:
        kth = _threshold(LOGITS, top_k.to(tl.float32), None, SOFTCAP, V, BLOCK)
        least = tl.where(kth > least, kth, least)
    top_p = tl.load(TOP_P + row)
    if (top_p < 1) & ~is_greedy:
        mass = _measure(LOGITS, least, tempering, SOFTCAP, V, BLOCK)
        last = _threshold(LOGITS, tl.maximum(top_p * mass, 0.5), tempering, SOFTCAP, V, BLOCK)  # The top one has 1.
        least = tl.where(last > least, last, least)

    key = tl.load(KEYS + row)
    position = tl.load(POSITIONS + row)
    total = tl.zeros([BLOCK], tl.float32)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_ids = tl.zeros([BLOCK], tl.int32)
    for start in range(0, V, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits = _load(LOGITS, ids, V)
        shifted = scaled_logits(logits, scale, temperature, SOFTCAP) - top
        total += tl.where(ids < V, tl.exp2(shifted), 0.0)
        score = tl.where(is_greedy, 0.0, shifted * _LOG_2 + _gumbel_noise(key, position, ids))
        wins = (score > best) & (logits >= least) & (ids < V)
        best = tl.where(wins, score, best)
        best_ids = tl.where(wins, ids, best_ids)
    token = tl.min(tl.where(best == tl.max(best), best_ids, V))
    drawn = scaled_logits(tl.load(LOGITS + token), scale, temperature, SOFTCAP)
    tl.store(TOKENS + row, token)
    tl.store(LOGPROBS + row, (drawn - top - tl.log2(tl.sum(total))) * _LOG_2)


def draw_tokens(
    logits: Tensor,
    scale: float,
    softcap: float | None,
    temperatures: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    keys: Tensor,
    positions: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
) -> None:
    size, vocabulary = logits.shape
    block = min(max(triton.next_power_of_2(vocabulary), 256), _MAX_BLOCK)
    assert tokens.is_contiguous() and logprobs.is_contiguous()
    _draw_tokens[(size,)](
        *(logits, *(x.contiguous() for x in (temperatures, top_k, top_p, keys, positions)), tokens, logprobs),
        *(float(scale), softcap, logits.stride(0), vocabulary, block),
        num_warps=block // 256,
        enable_fp_fusion=False,  # Fused, the largest logit less `top` would not be 0, which shows at a low temperature.
    )
