"""Token sampling with temperature, top-k and top-p, by the Gumbel-max trick (Maddison et al., 2014)."""

import torch
from torch import Tensor

from headrace.kernels.basic.rng import GOLDEN, hash32
from headrace.kernels.selection import kernel

BELOW_ONE = 1 - 2.0**-24  # in fp32


def gumbel_noise(keys: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """Noise [T, V], each value a hash of its row's int64 key, its row's position and its token id.

    The large values, which let a rare token win, come from uniform ones near 0. Those have all of 31 bits.
    """
    inner = hash32(hash32(positions.int()) ^ keys.int())
    outer = hash32((inner + GOLDEN) ^ (keys >> 32).int())
    ids = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = hash32(hash32(ids ^ inner[:, None]) + outer[:, None]) & 0x7FFFFFFF
    uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=BELOW_ONE)
    return -(-(-uniform).log1p()).log()


def _least_kept(logits: Tensor, log_probs: Tensor, top_k: int, top_p: float) -> Tensor:
    """The lowest of a row's logits that top-k and then top-p leave."""
    if 0 < top_k < len(logits):
        kept = logits >= logits.topk(top_k).values[-1]
        logits = logits[kept]
        log_probs = log_probs[kept]
    if top_p >= 1:
        return logits.min()
    ranked, order = logits.sort(descending=True)
    masses = log_probs[order].double().softmax(0).cumsum(0)
    return ranked[(masses[:-1] < top_p).sum()]


@kernel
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
    """Draws a token for each row of `logits` [T, V], and writes `tokens` and `logprobs`. All but the logits are [T].

    The logits are scaled and soft-capped as in `cross_entropy`, and divided by the temperature. The log-probability is
    that of their softmax. Top-k, and then top-p on what it leaves, only narrow the draw; both keep all of a tie. They
    are off at 0 and at 1. A temperature of 0 takes the first likeliest token, with its log-probability at 1.
    A row that has a NaN gets a token of the vocabulary, and a log-probability of NaN.
    """
    is_greedy = temperatures[:, None] == 0
    scaled = logits.float() * scale
    if softcap is not None:
        scaled = softcap * (scaled / softcap).tanh()
    scaled /= temperatures[:, None].where(~is_greedy, 1)
    shifted = scaled - scaled.amax(1, keepdim=True)
    # A CPU's `log_softmax` sums in order, and is off by 1e-5 on a real vocabulary.
    log_probs = shifted - shifted.exp().sum(1, keepdim=True).log()
    scores = logits.float()
    if not is_greedy.all():
        scores = scores.where(is_greedy, log_probs + gumbel_noise(keys, positions, logits.shape[1]))
    for row, (k, p) in enumerate(zip(top_k.tolist(), top_p.tolist(), strict=True)):
        if (k > 0 or p < 1) and not is_greedy[row] and not log_probs[row, 0].isnan():
            scores[row].masked_fill_(logits[row] < _least_kept(logits[row], log_probs[row], k, p), -torch.inf)
    drawn = scores.argmax(1, keepdim=True)
    tokens.copy_(drawn[:, 0])
    logprobs.copy_(log_probs.gather(1, drawn)[:, 0])
