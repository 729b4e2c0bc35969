"""What `train` and `eval` do alike before weights are loaded: they read the data, shape it, and plan for that shape."""

import os
from dataclasses import dataclass, replace

from headrace.config import Options
from headrace.data import Rows
from headrace.data.cache.handed_over import store_records
from headrace.data.load import Data, open_data
from headrace.data.packing.shape import choose_shape, count_steps
from headrace.runtime.dist.context import DistContext
from headrace.train.fingerprint import check_ranks_agree
from headrace.train.logs.display import Display
from headrace.train.lr_schedule import peak_rate, warmup_steps
from headrace.train.overview import show_overview
from headrace.train.setup import Setup, check_may_fit
from headrace.train.start import begin
from headrace.train.tokens import with_token_rows


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    data: Data
    rows: Rows
    eval_rows: Rows | None
    steps: int

    @property
    def all_rows(self) -> list[Rows]:
        return [self.rows] if self.eval_rows is None else [self.rows, self.eval_rows]


def prepare(options: Options, world: DistContext, display: Display, training: bool) -> Prepared:
    """Without `training`, `rows` are those to score: what `eval_split` holds out, or else all."""
    with display.phase("Copying the records", announce=False):
        options = store_records(options)
    with display.phase("Planning", announce=False):
        start = begin(options, world, training)
        check_may_fit(start, training)
    for warning in start.source.warnings:
        display.warn(warning)

    with display.phase("Tokenising", announce=False) as advance:
        data, other = open_data(start.options, start.spec.vocab_size, lambda: start.source.tokenizer, advance, training)
        shape = choose_shape(start.options, data, other, start.spec.config.max_position_embeddings, training)
        if training:
            rows, eval_rows = data.rows(shape.options), data.eval_rows(other, shape.options)
        else:
            rows, eval_rows = data.rows(shape.options, held=bool(options.eval_split), dense=True), None
    display.rows("Data", rows)
    if eval_rows is not None:
        display.rows("Eval data", eval_rows)

    steps = count_steps(shape.options, len(rows))
    scheduled = replace(shape.options, learning_rate=peak_rate(options), warmup_steps=warmup_steps(options, steps))
    with display.phase("Planning", announce=False):
        scheduled, spec = with_token_rows(scheduled, start.spec, start.source, rows)
        start = replace(start, spec=spec)
        setup = Setup(options, world, training, begun=(start, replace(shape, options=scheduled)))
    return Prepared(setup, data, rows, eval_rows, steps)


def fetch_and_settle(prepared: Prepared, display: Display, training: bool) -> None:
    setup = prepared.setup
    if not os.path.exists(setup.options.model):
        # On a terminal the hub's client draws bars of its own.
        with display.phase(f"Fetching {setup.options.model} from the hub or its cache", bar=False):
            setup.source.weight_folder()
    with display.phase("Planning"):
        if setup.adapter:
            setup.adapter.check_base(setup.options.model, setup.weights.stored, setup.options.seed)
        check_ranks_agree(setup, prepared.rows, prepared.eval_rows)
        setup.settle()
    show_overview(setup, prepared.rows, display, training)
