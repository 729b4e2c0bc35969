"""Defaults for the sequence length and the batch size: no answer is cut, and small data gets enough updates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from headrace.config import USUAL_SEQ_LEN, Options
from headrace.data.blend import Blend
from headrace.data.load import Data
from headrace.data.packing.order import steps_per_epoch
from headrace.data.packing.sequences import Rows
from headrace.data.read.files import Place
from headrace.data.read.notes import counted
from headrace.data.tokenize.corpus import Corpus
from headrace.errors import UserError

LEAST_UPDATES = 25  # in an epoch
_FAR_FEWER = 1.5  # times fewer steps
_SHORTEST_ROW = 64
_ROW_MULTIPLE = 128


@dataclass(frozen=True)
class Shape:
    """The `options` with the sequence length and the batch size filled in."""

    options: Options
    stretched_for: Place | None = None  # The example that made the sequences longer than usual.

    def explain(self, obstacle: str) -> str:
        """Adds to the reason why a run does not fit."""
        if self.stretched_for is None:
            return obstacle
        return (
            f"{obstacle} The rows have {self.options.seq_len:,} tokens to hold the longest example "
            f"({self.stretched_for}). Remove the longest ones, or give a --seq-len that cuts them."
        )


def choose_shape(options: Options, data: Blend, eval_data: Blend | None, context: int, training: bool) -> Shape:
    """Chooses the sequence length and the batch size. `context` is the most tokens that the model was made for."""
    sides = [data] if eval_data is None else [data, eval_data]
    records = [part for side in sides for part in side.records]
    for part in records:
        part.context = context
    if options.seq_len and options.global_batch_size:
        return Shape(options)
    seq_len, stretched_for = (options.seq_len, None) if options.seq_len else _hold_every_answer(records, context)
    if training:
        return Shape(_spread(options, seq_len, sides), stretched_for)
    return Shape(replace(options, seq_len=seq_len, global_batch_size=options.batch_sequences), stretched_for)


def count_steps(options: Options, rows: Rows) -> int:
    if options.max_steps:
        return options.max_steps
    if options.token_budget:
        return max(rows.steps_for(options.token_budget, options.batch_sequences), 1)
    in_epochs = (options.epochs or 1) * steps_per_epoch(len(rows), options.step_rows)
    return max(math.ceil(round(in_epochs, 6)), 1)  # Rounding first keeps 1.1 epochs of 10 steps at 11.


def describe_steps(options: Options, rows: int, steps: int) -> str:
    batch = options.step_rows
    unit = "prompt" if options.objective == "grpo" else "row"
    return f"{steps:,} of {counted(batch, unit)} each; an epoch has {steps_per_epoch(rows, batch):,}"


def few_steps_warning(options: Options, rows: Rows) -> str | None:
    """A warning if a run has few updates because of shared prefixes. The defaults avoid that, but given sizes stay."""
    if options.max_steps or count_steps(options, rows) >= LEAST_UPDATES or rows.distinct_tokens == rows.tokens:
        return None
    steps = steps_per_epoch(len(rows), options.batch_sequences)
    flat_steps = steps_per_epoch(math.ceil(rows.tokens / rows.seq_len), options.batch_sequences)
    if flat_steps < _FAR_FEWER * steps:
        return None
    return (
        f"Shared prefixes leave an epoch only {counted(steps, 'step')}, where flat rows give at least {flat_steps:,}. "
        "For more updates, lower or leave out --global-batch-size and --seq-len, or give --no-share-prefixes."
    )


def _longest(sides: list[Data], measure: Callable[[Corpus], np.ndarray]) -> tuple[int, Place | None]:
    longest = 0
    place = None
    for data in sides:
        lengths = np.where(data.sampled & data.corpus.answered, measure(data.corpus), 0)
        if lengths.max(initial=0) > longest:
            longest = int(lengths.max())
            place = data.corpus.place(int(lengths.argmax()))
    return longest, place


def _hold_every_answer(sides: list[Data], context: int) -> tuple[int, Place | None]:
    longest, too_long = _longest(sides, lambda corpus: corpus.entries["length"])
    room, place = _longest(sides, lambda corpus: corpus.needed_lengths)
    if longest > context:
        cutting = "" if sides[0].corpus.prefers else f"{context} cuts them, "
        raise UserError(
            f"The longest example has {longest:,} tokens ({too_long}), and the model's context holds {context:,}. "
            "Shorten such examples, leave them out with --skip-invalid, "
            f"or give --seq-len: {cutting}{room} passes the context."
        )
    if room <= min(USUAL_SEQ_LEN, context):
        return min(USUAL_SEQ_LEN, context), None
    rounded = room + -room % _ROW_MULTIPLE  # The two sides of a preference may pass the context together.
    return rounded if room > context else min(rounded, context), place


def _spread(asked: Options, seq_len: int, sides: list[Blend]) -> Options:
    """Takes a smaller batch, then shorter sequences, and then fewer examples in each, until the updates are enough."""
    batch = asked.batch_sequences
    unit = asked.batch_unit
    tokens = sum(corpus.tokens for corpus in sides[0].corpora)
    examples = sum(corpus.documents for corpus in sides[0].corpora)
    for part in sides[0].records:
        fit = part.fit(seq_len)
        tokens += int(fit.documents.spans["length"].sum(dtype=np.int64))
        tokens -= part.shared_tokens(seq_len, asked.examples_per_row)
        examples += len(fit.documents if fit.groups is None else fit.groups)

    def too_few(per_row: int | None = asked.examples_per_row) -> bool:
        least_rows = max(math.ceil(tokens / seq_len), math.ceil(examples / (per_row or examples)))
        return steps_per_epoch(least_rows, batch) < LEAST_UPDATES

    while too_few() and not asked.global_batch_size and batch > unit:
        batch = max(batch // 2 // unit, 1) * unit
    lengths = [int(x.corpus.needed_lengths[x.sampled].max(initial=0)) for side in sides for x in side.records]
    longest = max(lengths + [corpus.longest_document for side in sides for corpus in side.corpora])
    while too_few() and not asked.seq_len and seq_len // 2 >= max(longest, _SHORTEST_ROW):
        seq_len //= 2
    per_row = asked.examples_per_row
    if too_few() and not per_row and not sides[0].corpora:
        per_row = max(examples // (LEAST_UPDATES * batch), 1)
    return replace(asked, seq_len=seq_len, global_batch_size=batch, examples_per_row=per_row)
