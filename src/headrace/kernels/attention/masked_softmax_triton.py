"""The masked softmax in Triton, in two passes over the scores: to sum, and to write.

One program has some heads of one query, which share a mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.attention.masked_softmax import ChunkMask
from headrace.kernels.common_triton import LOG2_E, jit

_HEADS = 8
_KEYS = 128


@jit(do_not_specialize=["first_query", "first_token", "num_tokens", "window", "num_compressed"])
def _masked_softmax(
    SCORES: tl.tensor,
    DP: tl.tensor,
    SINKS: tl.tensor,
    P: tl.tensor,
    DSCORES: tl.tensor,
    DSINKS: tl.tensor,
    POSITIONS: tl.tensor,
    BLOCK_ENDS: tl.tensor,
    SELECTED: tl.tensor,
    first_query: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    window: tl.tensor,
    num_compressed: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """The forward, or with `DP` the backward."""
    query = tl.program_id(1)
    head = tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row = (query * HEADS + head).to(tl.int64)
    position = tl.load(POSITIONS + query)
    sink = tl.load(SINKS + head, head < HEADS, 0.0) * LOG2_E
    row_max = sink
    row_sum = tl.full([BLOCK_HEADS, 1], 1.0, tl.float32)
    mean = tl.zeros([BLOCK_HEADS, 1], tl.float32)
    for WRITES in tl.static_range(2):
        for start in range(0, keys, BLOCK_KEYS):
            key = start + tl.arange(0, BLOCK_KEYS)[None, :]
            is_entry = (key >= num_tokens) & (key - num_tokens < num_compressed)
            key_token = tl.where(
                key < num_tokens, first_token + key, tl.load(BLOCK_ENDS + key - num_tokens, is_entry, -1)
            )
            distance = first_query + query - key_token
            visible = (distance >= 0) & (distance <= position) & tl.where(key < num_tokens, distance < window, is_entry)
            if SELECTED is not None:
                visible &= tl.load(SELECTED + query * num_compressed + key - num_tokens, is_entry, 1) != 0
            offs = row * keys + key
            mask = (head < HEADS) & (key < keys)
            logits = tl.where(visible, tl.load(SCORES + offs, mask, 0.0) * (scale * LOG2_E), -float("inf"))
            if DP is not None:
                dp = tl.load(DP + offs, mask, 0.0)
            if WRITES:
                p = tl.exp2(logits - row_max) * (1 / row_sum)
                tl.store(P + offs, p, mask)
                if DP is not None:
                    tl.store(DSCORES + offs, p * (dp - mean / row_sum), mask)
            else:
                new_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
                exps = tl.exp2(logits - new_max)
                rescale = tl.exp2(row_max - new_max)
                row_max = new_max
                row_sum = row_sum * rescale + tl.sum(exps, 1, keep_dims=True)
                if DP is not None:
                    mean = mean * rescale + tl.sum(exps * dp, 1, keep_dims=True)
    if DP is not None:
        tl.store(DSINKS + row, -tl.exp2(sink - row_max) * mean / (row_sum * row_sum), head < HEADS)


def _launch(
    scores: Tensor, dp: Tensor | None, sinks: Tensor, mask: ChunkMask, scale: float, *out: Tensor | None
) -> None:
    block_ends = mask.block_ends if len(mask.block_ends) else mask.positions  # An empty tensor has no address.
    _masked_softmax[(triton.cdiv(len(sinks), _HEADS), len(mask.positions))](
        *(scores, dp, sinks, *out, *mask._replace(block_ends=block_ends), len(mask.block_ends)),
        *(scores.shape[1], float(scale), len(sinks), _HEADS, _KEYS),
    )


def masked_softmax(scores: Tensor, sinks: Tensor, mask: ChunkMask, scale: float, dtype: torch.dtype) -> Tensor:
    p = torch.empty_like(scores, dtype=dtype)
    _launch(scores, None, sinks, mask, scale, p, None, None)
    return p


def masked_softmax_backward(
    scores: Tensor, dp: Tensor, sinks: Tensor, mask: ChunkMask, scale: float, dtype: torch.dtype, dsinks: Tensor
) -> tuple[Tensor, Tensor]:
    p, dscores = (torch.empty_like(scores, dtype=dtype) for _ in range(2))
    _launch(scores, dp, sinks, mask, scale, p, dscores, dsinks)
    return p, dscores
