"""A program has some heads of one query, which share a mask. It goes over their scores twice: to sum, and to write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.attention.flash_triton import LOG2_E
from headrace.kernels.attention.masked_softmax import ChunkMask
from headrace.kernels.common_triton import jit

_HEADS, _KEYS = 8, 128


@jit(do_not_specialize=["first_query", "first_token", "near", "window", "entries"])
def _softmax_seen(
    SCORES: tl.tensor,
    DP: tl.tensor,
    SINKS: tl.tensor,
    P: tl.tensor,
    DSCORES: tl.tensor,
    DSINKS: tl.tensor,
    POSITIONS: tl.tensor,
    ENDS: tl.tensor,
    ALLOWED: tl.tensor,
    first_query: tl.tensor,
    first_token: tl.tensor,
    near: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Backward has `DP`."""
    query, head = tl.program_id(1), tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row, position = (query * HEADS + head).to(tl.int64), tl.load(POSITIONS + query)
    sink = tl.load(SINKS + head, head < HEADS, 0.0) * LOG2_E
    peak, mass, mean = sink, tl.full([BLOCK_HEADS, 1], 1.0, tl.float32), tl.zeros([BLOCK_HEADS, 1], tl.float32)
    for WRITES in tl.static_range(2):
        for start in range(0, keys, BLOCK_KEYS):
            key = start + tl.arange(0, BLOCK_KEYS)[None, :]
            is_entry = (key >= near) & (key - near < entries)
            place = tl.where(key < near, first_token + key, tl.load(ENDS + key - near, is_entry, -1))
            distance = first_query + query - place
            seen = (distance >= 0) & (distance <= position) & tl.where(key < near, distance < window, is_entry)
            if ALLOWED is not None:
                seen &= tl.load(ALLOWED + query * entries + key - near, is_entry, 1) != 0
            at, inside = row * keys + key, (head < HEADS) & (key < keys)
            logits = tl.where(seen, tl.load(SCORES + at, inside, 0.0) * (scale * LOG2_E), -float("inf"))
            if DP is not None:
                dp = tl.load(DP + at, inside, 0.0)
            if WRITES:
                p = tl.exp2(logits - peak) * (1 / mass)
                tl.store(P + at, p, inside)
                if DP is not None:
                    tl.store(DSCORES + at, p * (dp - mean / mass), inside)
            else:
                top = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
                odds, shrink = tl.exp2(logits - top), tl.exp2(peak - top)
                peak, mass = top, mass * shrink + tl.sum(odds, 1, keep_dims=True)
                if DP is not None:
                    mean = mean * shrink + tl.sum(odds * dp, 1, keep_dims=True)
    if DP is not None:
        tl.store(DSINKS + row, -tl.exp2(sink - peak) * mean / (mass * mass), head < HEADS)


def _launch(
    scores: Tensor, dp: Tensor | None, sinks: Tensor, sight: ChunkMask, scale: float, *out: Tensor | None
) -> None:
    ends = sight.ends if len(sight.ends) else sight.positions  # An empty tensor has no address.
    _softmax_seen[(triton.cdiv(len(sinks), _HEADS), len(sight.positions))](
        *(scores, dp, sinks, *out, *sight._replace(ends=ends), len(sight.ends)),
        *(scores.shape[1], float(scale), len(sinks), _HEADS, _KEYS),
    )


def masked_softmax(scores: Tensor, sinks: Tensor, sight: ChunkMask, scale: float, dtype: torch.dtype) -> Tensor:
    _launch(scores, None, sinks, sight, scale, p := torch.empty_like(scores, dtype=dtype), None, None)
    return p


def masked_softmax_backward(
    scores: Tensor, dp: Tensor, sinks: Tensor, sight: ChunkMask, scale: float, dtype: torch.dtype, dsinks: Tensor
) -> tuple[Tensor, Tensor]:
    p, dscores = (torch.empty_like(scores, dtype=dtype) for _ in range(2))
    _launch(scores, dp, sinks, sight, scale, p, dscores, dsinks)
    return p, dscores
