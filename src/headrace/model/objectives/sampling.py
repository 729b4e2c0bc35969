"""Sampling, as an objective without a loss: the head draws each token's successor into the batch's columns."""

import hashlib
from collections.abc import Iterator, Mapping

import torch

from headrace.kernels.basic.sampling import draw_tokens
from headrace.model.core.batch import Batch, Column, Logits, LossSums, Objective, Sweep
from headrace.model.objectives.policy import TEMPERATURE

# It reads these and TEMPERATURE, at which 0 is greedy.
TOP_K = "top_k"  # 0 keeps all
TOP_P = "top_p"
NOISE_KEY = "noise_key"  # see `noise_key`
# It writes these.
DRAWN = "drawn"
DRAWN_LOGPROB = "drawn_logprob"  # under softmax(logits / temperature), before top-k and top-p. NaN if a logit is.


def noise_key(seed: int, prompt: int, answer: int) -> int:
    """The signed 64-bit key of one answer to one prompt. With a token's position, it decides that token's noise."""
    digest = hashlib.sha256(f"{seed:d} {prompt:d} {answer:d}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


class Sampling(Objective):
    """The draw of the next token, with settings of its own for each token of the batch. See `draw_tokens`."""

    @property
    def columns(self) -> Mapping[str, Column]:
        return {
            TEMPERATURE: Column(torch.float32),
            TOP_K: Column(torch.int32),
            TOP_P: Column(torch.float32, absent=1),
            NOISE_KEY: Column(torch.int64),
            DRAWN: Column(torch.int32),
            DRAWN_LOGPROB: Column(torch.float32),
        }

    def score(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> None:
        settings = [batch.columns[name] for name in (TEMPERATURE, TOP_K, TOP_P, NOISE_KEY)]
        columns = [*settings, batch.positions.flatten(), batch.columns[DRAWN], batch.columns[DRAWN_LOGPROB]]
        for logits in sweep():
            draw_tokens(logits.values, logits.scale, logits.cap, *(column[logits.tokens] for column in columns))

    def differentiate(self, sweep: Sweep, batch: Batch, loss_sums: LossSums) -> Iterator[Logits]:
        raise AssertionError("A draw has no gradient.")


SAMPLING = Sampling()
