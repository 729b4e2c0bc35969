"""DeepSeek-V4's multi-query attention (MQA), over a sliding window of tokens and compressed KV entries.

All heads share one vector as both key and value. No fused kernel of torch takes its heads of 512. But shared keys make
all heads of a chunk of queries one tall matrix, so plain GEMMs serve. Only one chunk's scores exist at a time, and
backward computes them again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.attention.kv_compressor import ALIGNMENT
from headrace.kernels.attention.masked_softmax import ChunkMask, masked_softmax, masked_softmax_backward
from headrace.kernels.basic.gemm import matmul_fp32, matmul_into

QUERY_CHUNK = 256
_KEY_ALIGNMENT = 16  # Rows of scores then load as whole vectors.


class Chunk(NamedTuple):
    """Queries of one sequence, and ranges that hold all the tokens and compressed entries that they see."""

    queries: slice
    tokens: slice
    compressed: slice


@dataclass(frozen=True)
class Mask:
    """The attention mask. A query sees its window, itself included, and its document's entries that have ended."""

    positions: Tensor  # [R, S]
    window: int
    rate: int = 0  # 0 where there are no entries
    ends: Tensor | None = None  # see `TokenBlocks`

    def chunks(self) -> Iterator[Chunk]:
        seq_len = self.positions.shape[1]
        lookback = -(-self.window // ALIGNMENT) * ALIGNMENT
        for sequence_start in range(0, self.positions.numel(), seq_len):
            for start in range(sequence_start, sequence_start + seq_len, QUERY_CHUNK):
                stop = min(start + QUERY_CHUNK, sequence_start + seq_len)
                compressed = slice(0, 0)
                if self.rate:
                    step = self.rate * ALIGNMENT
                    compressed = slice(sequence_start // step * ALIGNMENT, -(-stop // step) * ALIGNMENT)
                yield Chunk(slice(start, stop), slice(max(start - lookback, sequence_start), stop), compressed)

    def of_chunk(self, chunk: Chunk, chosen: Tensor | None) -> ChunkMask:
        positions = self.positions.flatten()[chunk.queries]
        block_ends = positions[:0] if self.ends is None else self.ends[chunk.compressed]
        selected = None
        if chosen is not None and len(block_ends) > chosen.shape[1]:
            # Empty slots mark a spare first column.
            columns = (chosen[chunk.queries].long() + (1 - chunk.compressed.start)).clamp_(min=0)
            marked = positions.new_zeros(len(positions), 1 + len(block_ends), dtype=torch.bool)
            selected = marked.scatter_(1, columns, True)[:, 1:].contiguous()
        num_tokens = chunk.tokens.stop - chunk.tokens.start
        return ChunkMask(
            positions, block_ends, selected, chunk.queries.start, chunk.tokens.start, num_tokens, self.window
        )


def _scores(
    q: Tensor, tokens: Tensor, compressed_kv: Tensor, mask: Mask, chosen: Tensor | None
) -> Iterator[tuple[Chunk, ChunkMask, Tensor, Tensor]]:
    """Each chunk, its mask, its keys [K, D], and their products with its heads [queries * heads, K] in fp32."""
    zeros = tokens.new_zeros(_KEY_ALIGNMENT, tokens.shape[1])
    for chunk in mask.chunks():
        parts = [tokens[chunk.tokens], compressed_kv[chunk.compressed]]
        keys = torch.cat([*parts, zeros[: -sum(map(len, parts)) % _KEY_ALIGNMENT]])
        chunk_mask = mask.of_chunk(chunk, chosen)
        yield chunk, chunk_mask, keys, matmul_fp32(q[chunk.queries].flatten(0, 1), keys.T)


class MultiQueryAttention(torch.autograd.Function):
    """Attention of q [T, heads, D] over tokens [T, D] and `compressed_kv` [C, D], with the logits `sinks` [heads]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        tokens: Tensor,
        compressed_kv: Tensor,
        sinks: Tensor,
        mask: Mask,
        chosen: Tensor | None,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(q, tokens, compressed_kv, sinks)
        ctx.settings = (mask, chosen, scale)
        out = q.new_empty(q.shape)
        for chunk, chunk_mask, keys, scores in _scores(q, tokens, compressed_kv, mask, chosen):
            p = masked_softmax(scores, sinks, chunk_mask, scale, q.dtype)
            matmul_into(p, keys, out[chunk.queries].flatten(0, 1), accumulate=False)
            del scores, p
        return out

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor | None, ...]:
        q, tokens, compressed_kv, sinks = ctx.saved_tensors
        mask, chosen, scale = ctx.settings
        dq = q.new_empty(q.shape)
        dsinks = sinks.new_empty(q.shape[:2])
        dtokens, dcompressed_kv = (torch.zeros_like(x, dtype=torch.float32) for x in (tokens, compressed_kv))
        for chunk, chunk_mask, keys, scores in _scores(q, tokens, compressed_kv, mask, chosen):
            dout = dy[0][chunk.queries].flatten(0, 1)
            p, dscores = masked_softmax_backward(
                scores, matmul_fp32(dout, keys.T), sinks, chunk_mask, scale, q.dtype, dsinks[chunk.queries]
            )
            matmul_into(dscores, keys, dq[chunk.queries].flatten(0, 1), accumulate=False, scale=scale)
            dkeys = matmul_fp32(p.T, dout)
            matmul_into(dscores.T, q[chunk.queries].flatten(0, 1), dkeys, accumulate=True, scale=scale)
            dtokens[chunk.tokens].add_(dkeys[: chunk_mask.num_tokens])
            dcompressed_kv[chunk.compressed].add_(dkeys[chunk_mask.num_tokens :][: len(chunk_mask.block_ends)])
            del scores, p, dscores
        return dq, dtokens.to(q.dtype), dcompressed_kv.to(q.dtype), dsinks.sum(0), None, None, None
