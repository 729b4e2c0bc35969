"""Pools the tokens of packed documents into entries, one for each whole span of `rate` tokens in a document.

Spans restart in each document, so their last tokens lie at least `rate` apart. The entry that ends at token t can thus
have the slot t // rate, wherever documents begin. Slots in which no span ends hold finite values that nobody sees.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

ALIGNMENT = 8  # Slots and keys come in multiples of it, since cuBLAS is several times slower on odd sizes.


class TokenBlocks(NamedTuple):
    ends: Tensor  # [C], each slot's last token, or -1
    members: Tensor  # [C, rate], its tokens
    opens: Tensor  # [C], whether it is the first of its document
    places: Tensor  # [T], where each token is in `members`,
    pooled: Tensor  # [T], if it is there at all


def find_blocks(positions: Tensor, rate: int) -> TokenBlocks:
    """positions [T] restart in each document."""
    token, offset = torch.arange(len(positions), device=positions.device), positions % rate
    closing = torch.where(offset == rate - 1, token, -1)
    ends = pad(closing, (0, -len(token) % (rate * ALIGNMENT)), value=-1).view(-1, rate).amax(1)
    members = (ends[:, None] + torch.arange(1 - rate, 1, device=token.device)).clamp(min=0)
    own_end = token - offset + (rate - 1)
    slot = (own_end // rate).clamp(max=len(ends) - 1)
    opens = positions.index_select(0, members[:, 0]) == 0
    return TokenBlocks(ends, members, opens, slot * rate + offset, ends.index_select(0, slot) == own_end)


class _Collect(torch.autograd.Function):
    """A token is in one span at most, so backward is a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spans: TokenBlocks) -> Tensor:
        ctx.spans = spans
        return x.index_select(0, spans.members.flatten())

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None]:
        return dy[0].index_select(0, ctx.spans.places).masked_fill_(~ctx.spans.pooled[:, None], 0), None


def compress_kv(x: Tensor, bias: Tensor, spans: TokenBlocks, overlap: bool) -> Tensor:
    """x [T, 2 * W] holds values, then logits, to which `bias` [rate, W] is added. Each channel has its own softmax.

    Entries are [C, W]. With `overlap` they are [C, W / 2], and pool the first half of the channels from the span before
    together with the second half from their own.
    """
    values, logits = _Collect.apply(x, spans).float().unflatten(0, spans.members.shape).chunk(2, 2)
    logits = logits + bias
    if overlap:
        (early_values, values), (early_logits, logits) = values.chunk(2, 2), logits.chunk(2, 2)
        values = torch.cat([early_values.roll(1, 0), values], 1)
        logits = torch.cat([early_logits.roll(1, 0).masked_fill(spans.opens[:, None, None], -torch.inf), logits], 1)
    return (values * logits.softmax(1)).sum(1).to(x.dtype)
