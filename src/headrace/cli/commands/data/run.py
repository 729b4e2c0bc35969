"""`headrace data`: what a run would train on, from the config and the tokenizer alone."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bar
from rich.progress import SpinnerColumn, TimeElapsedColumn

from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source
from headrace.cli.commands.data.examples import show_documents, show_examples, show_legend
from headrace.cli.commands.data.lengths import show_lengths
from headrace.cli.commands.output import write_lines
from headrace.config import Options
from headrace.data import Example, OnProgress, Rows, steps_per_epoch
from headrace.data.blend import open_data
from headrace.data.read.notes import Skipped
from headrace.data.shape import choose_shape, count_steps, describe_steps, few_steps_warning
from headrace.errors import UserError, printable
from headrace.model.families.registry import describe
from headrace.model.from_options import sharing_of

_CORPORA_SHOWN = 8


def run_data(options: Options, as_json: bool) -> None:
    """Shows the data. With `as_json`, stdout gets the examples to train on, cut and split."""
    options.check(training=False)
    source = Source(options.model, options.tokenizer, options.revision)
    source = AdapterFolder(options.adapter).over(source) if options.adapter else source
    spec = describe(source.config)[1]
    with _progress() as progress:
        sharing = sharing_of(options, spec)
        data, other = open_data(options, spec.vocab_size, lambda: source.tokenizer, progress, sharing=sharing)
        shaped = choose_shape(options, data, other, spec.config.max_position_embeddings, training=True).options
        fits = [part.fit(shaped.sequence_length) for part in data.records]
        in_file_order = as_json and not (data.corpora or options.data_shares)
        packed = {} if in_file_order else {"Data": data.pack(shaped)}
        held_out = None if as_json else data.pack_eval(other, shaped)
        if held_out is not None:
            packed["Eval data"] = held_out
    data.cache.prune()

    if as_json:
        skipped = data.skipped + (other.skipped if other and options.skip_invalid else [])
        if in_file_order:
            fit = fits[0]
            warnings = data.cache.take_warnings() + data.records[0].notes + fit.notes + fit.warnings
            _print_json(fit.documents, warnings, skipped)
        else:
            _print_json(_row_by_row(packed["Data"], shaped), packed["Data"].report.warnings, skipped)
        return
    try:
        tokenizer = source.tokenizer
    except UserError:  # Then the data is token ids, and they are shown as numbers.
        tokenizer = None
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [show_legend(colour)]
    for corpus in data.corpora[:_CORPORA_SHOWN]:
        lines += show_documents(corpus, tokenizer, colour)
    for part, fit, own_rows in zip(data.records, fits, packed["Data"].packed, strict=True):
        lines += [*show_examples(part.corpus, fit, tokenizer, colour), *show_lengths(part.corpus, fit, own_rows)]
    for title, rows in packed.items():
        lines += ["", f"{title}: {printable(rows.summary)}"]
        lines += [f"  {printable(share)}" for share in rows.report.shares]
        lines += [f"  {printable(warning)}" for warning in rows.report.warnings or ["Nothing was cut or left out."]]
    steps = describe_steps(shaped, len(packed["Data"]), count_steps(shaped, packed["Data"]))
    lines += ["", f"Steps: {steps}"]
    few_steps = few_steps_warning(shaped, packed["Data"])
    write_lines(sys.stdout, [*lines, f"  {few_steps}"] if few_steps else lines)


def _row_by_row(rows: Rows, shaped: Options) -> Iterator[Example]:
    """Yields the documents of all rows or, with --data-shares, of the rows that the first epoch draws."""
    indices: Iterable[int] = range(len(rows))
    if shaped.data_shares:
        order = rows.order(shaped.batch_sequences, shaped.seed)
        steps = range(steps_per_epoch(len(rows), shaped.batch_sequences))
        indices = (row for step in steps for row in order.batch(step).tolist())
    for row in indices:
        yield from rows.documents_in(row)


def _print_json(documents: Iterable[Example], warnings: list[str], skipped: list[Skipped]) -> None:
    write_lines(sys.stderr, (f"warning: {printable(warning)}" for warning in warnings))
    write_lines(sys.stderr, (printable(f"skipped: {record['place']}: {record['cause']}") for record in skipped))
    records = ({"input_ids": x.input_ids.tolist(), "labels": x.labels.tolist()} for x in documents)
    write_lines(sys.stdout, map(json.dumps, records))


@contextmanager
def _progress() -> Iterator[OnProgress]:
    columns = SpinnerColumn(), "Tokenising: {task.completed:,} examples", TimeElapsedColumn()
    shown = sys.stderr.isatty()
    with Bar(*columns, console=Console(stderr=True, quiet=not shown), transient=True, disable=not shown) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done: bar.update(task, completed=done, visible=True)
