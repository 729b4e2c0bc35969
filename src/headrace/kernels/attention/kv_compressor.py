"""DeepSeek-V4's KV compressor, which pools each whole block of `rate` tokens in a document into one entry.

Blocks restart in each document, so their last tokens lie at least `rate` apart. The entry that ends at token t can thus
have the index t // rate, wherever documents begin. Entries at which no block ends hold finite values that nobody sees.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

ALIGNMENT = 8  # Entries and keys come in multiples of it, since cuBLAS is several times slower on odd sizes.


class TokenBlocks(NamedTuple):
    """The blocks of tokens that become compressed entries."""

    ends: Tensor  # [C], each block's last token, or -1
    members: Tensor  # [C, rate], its tokens
    is_first: Tensor  # [C], whether it is the first of its document
    member_index: Tensor  # [T], where each token is in `members`,
    is_member: Tensor  # [T], if it is there at all


def find_blocks(positions: Tensor, rate: int) -> TokenBlocks:
    """The blocks of the documents in which positions [T] restart."""
    token = torch.arange(len(positions), device=positions.device)
    offset = positions % rate
    closing = torch.where(offset == rate - 1, token, -1)
    ends = pad(closing, (0, -len(token) % (rate * ALIGNMENT)), value=-1).view(-1, rate).amax(1)
    members = (ends[:, None] + torch.arange(1 - rate, 1, device=token.device)).clamp(min=0)
    block_end = token - offset + (rate - 1)
    entry = (block_end // rate).clamp(max=len(ends) - 1)
    is_first = positions.index_select(0, members[:, 0]) == 0
    return TokenBlocks(ends, members, is_first, entry * rate + offset, ends.index_select(0, entry) == block_end)


class _GatherBlocks(torch.autograd.Function):
    """Gathers each block's tokens. A token is in one block at most, so backward is a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: TokenBlocks) -> Tensor:
        ctx.blocks = blocks
        return x.index_select(0, blocks.members.flatten())

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        return dy[0].index_select(0, ctx.blocks.member_index).masked_fill_(~ctx.blocks.is_member[:, None], 0), None


def compress_kv(x: Tensor, bias: Tensor, blocks: TokenBlocks, overlap: bool) -> Tensor:
    """Pools each block by a softmax over its tokens, of which each channel has its own.

    x [T, 2 * W] holds values, then logits, to which `bias` [rate, W] is added. Entries are [C, W]. With `overlap` they
    are [C, W / 2], and pool the first half of the channels from the block before with the second half from their own.
    """
    return pool_blocks(
        _GatherBlocks.apply(x, blocks).unflatten(0, blocks.members.shape), bias, blocks.is_first, overlap
    )


def pool_blocks(x: Tensor, bias: Tensor, is_first: Tensor, overlap: bool) -> Tensor:
    """`compress_kv` of blocks that are already gathered, as x [C, rate, 2 * W]."""
    values, logits = x.float().chunk(2, 2)
    logits = logits + bias
    if overlap:
        previous_values, values = values.chunk(2, 2)
        previous_logits, logits = logits.chunk(2, 2)
        values = torch.cat([previous_values.roll(1, 0), values], 1)
        logits = torch.cat([previous_logits.roll(1, 0).masked_fill(is_first[:, None, None], -torch.inf), logits], 1)
    return (values * logits.softmax(1)).sum(1).to(x.dtype)
