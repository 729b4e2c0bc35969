"""`headrace data`: what a run would train on, from the config and the tokenizer alone."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress as Bar
from rich.progress import SpinnerColumn, TimeElapsedColumn

from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source
from headrace.cli.commands.data.examples import show_examples
from headrace.cli.commands.data.lengths import show_lengths
from headrace.cli.commands.output import write_lines
from headrace.config import Options
from headrace.data import OnProgress
from headrace.data.load import open_data
from headrace.data.shape import choose_shape, count_steps, describe_steps
from headrace.errors import UserError, printable
from headrace.model.families.registry import describe


def run_data(options: Options, as_json: bool) -> None:
    """Shows the data. With `as_json`, stdout gets the examples to train on, cut and split, in file order."""
    options.check(training=False)
    source = Source(options.model, options.tokenizer, options.revision)
    source = AdapterFolder(options.adapter).over(source) if options.adapter else source
    spec = describe(source.config)[1]
    with _progress() as progress:
        data, other = open_data(options, spec.vocab_size, lambda: source.tokenizer, progress)
        shaped = choose_shape(options, data, other, spec.config.max_position_embeddings, training=True).options
        fit = data.fit(shaped.sequence_length)
        packed = {} if as_json else {"Data": data.pack(shaped)}
        held_out = None if as_json else data.pack_eval(other, shaped)
        if held_out is not None:
            packed["Eval data"] = held_out
    data.cache.prune()

    if as_json:
        warnings = data.cache.take_warnings() + data.notes + fit.notes + fit.warnings
        skipped = data.skipped + (other.skipped if other and options.skip_invalid else [])
        write_lines(sys.stderr, (f"warning: {printable(warning)}" for warning in warnings))
        write_lines(sys.stderr, (printable(f"skipped: {record['place']}: {record['cause']}") for record in skipped))
        records = ({"input_ids": x.input_ids.tolist(), "labels": x.labels.tolist()} for x in fit.documents)
        write_lines(sys.stdout, map(json.dumps, records))
        return
    try:
        tokenizer = source.tokenizer
    except UserError:  # Then the data is token ids, and they are shown as numbers.
        tokenizer = None
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [*show_examples(data.corpus, fit, tokenizer, colour), *show_lengths(data.corpus, fit, packed["Data"])]
    for title, rows in packed.items():
        lines += ["", f"{title}: {printable(rows.summary)}"]
        lines += [f"  {printable(share)}" for share in rows.report.shares]
        lines += [f"  {printable(warning)}" for warning in rows.report.warnings or ["Nothing was cut or left out."]]
    count = len(packed["Data"])
    write_lines(sys.stdout, [*lines, "", f"Steps: {describe_steps(shaped, count, count_steps(shaped, count))}"])


@contextmanager
def _progress() -> Iterator[OnProgress]:
    columns = SpinnerColumn(), "Tokenising: {task.completed:,} examples", TimeElapsedColumn()
    shown = sys.stderr.isatty()
    with Bar(*columns, console=Console(stderr=True, quiet=not shown), transient=True, disable=not shown) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done: bar.update(task, completed=done, visible=True)
