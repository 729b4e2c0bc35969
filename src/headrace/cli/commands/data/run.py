"""`headrace data`: what a run would train on, from the config and the tokenizer alone."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress as Bar
from rich.progress import SpinnerColumn, TimeElapsedColumn

from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source
from headrace.cli.commands.data.examples import checked_images, show_documents, show_examples, show_legend, show_prompts
from headrace.cli.commands.data.lengths import show_lengths, show_quantiles
from headrace.cli.commands.output import write_lines
from headrace.config import Options
from headrace.config.checks import check_complete
from headrace.data import Example, OnProgress, Rows, steps_per_epoch
from headrace.data.blend import open_data
from headrace.data.read.notes import Skipped
from headrace.data.shape import choose_shape, count_steps, describe_steps, few_steps_warning
from headrace.errors import UserError, printable
from headrace.model.families.registry import describe
from headrace.model.from_options import sharing_of
from headrace.model.spec import Spec
from headrace.train.build import open_prompts
from headrace.train.model_source import image_reader

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CORPORA_SHOWN = 8


def run_data(options: Options, as_json: bool) -> None:
    """Shows the data. With `as_json`, stdout gets the examples to train on, cut and split."""
    check_complete(options, training=False)
    source = Source(options.model, options.tokenizer, options.revision)
    if options.adapter:
        adapter = AdapterFolder(options.adapter)
        source = adapter.over(source)
        options = replace(options, max_image_tokens=options.max_image_tokens or adapter.max_image_tokens)
    spec = describe(source.config)[1]
    if options.objective == "grpo":
        _run_on_prompts(options, source, spec, as_json)
        return
    with _progress() as progress:
        sharing = sharing_of(options, spec)
        images = image_reader(source, spec, options)
        data, other = open_data(
            options, spec.vocab_size, lambda: source.tokenizer, progress, sharing=sharing, images=images
        )
        shaped = choose_shape(options, data, other, spec.config.max_position_embeddings, training=True).options
        fits = [part.fit(shaped.sequence_length) for part in data.records]
        in_file_order = as_json and not (data.corpora or options.data_shares)
        packed = {} if in_file_order else {"Data": data.pack(shaped)}
        held_out = None if as_json else data.pack_eval(other, shaped)
    data.cache.prune()

    if as_json:
        skipped = data.skipped + (other.skipped if other and options.skip_invalid else [])
        if in_file_order:
            fit = fits[0]
            warnings = data.cache.take_warnings() + data.records[0].notes + fit.notes + fit.warnings
            _print_json(map(_as_record, fit.documents), warnings, skipped)
        else:
            _print_json(map(_as_record, _row_by_row(packed["Data"], shaped)), packed["Data"].report.warnings, skipped)
        return
    tokenizer = _tokenizer_of(source)
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [show_legend(colour)]
    for corpus in data.corpora[:_CORPORA_SHOWN]:
        lines += show_documents(corpus, tokenizer, colour)
    for part, fit, own_rows in zip(data.records, fits, packed["Data"].packed, strict=True):
        lines += [*show_examples(part.corpus, fit, tokenizer, colour), *show_lengths(part.corpus, fit, own_rows)]
    lines += _summarize(shaped, packed["Data"], held_out)
    few_steps = few_steps_warning(shaped, packed["Data"])
    write_lines(sys.stdout, [*lines, f"  {few_steps}"] if few_steps else lines)


def _run_on_prompts(options: Options, source: Source, spec: Spec, as_json: bool) -> None:
    """Shows the data of an RL run. It imports no reward."""
    rows, held_out = open_prompts(source, spec, options)
    if as_json:
        records = ({**prompt.fields, "prompt_ids": prompt.ids} for prompt in rows.prompts)
        _print_json(records, rows.report.warnings, rows.report.skipped)
        return
    columns = dict.fromkeys(name for prompt in rows.prompts for name in prompt.columns if name != "prompt")
    lines = [
        printable(f"Rewards get these columns: {', '.join(columns) or 'none'}."),
        *show_prompts(rows, _tokenizer_of(source)),
        *show_quantiles({"Tokens in a prompt": [len(prompt.ids) for prompt in rows.prompts]}),
        *_summarize(options, rows, held_out),
    ]
    if options.environment:
        lines.append("The environment was not imported. A run adds its tools, and any text of its `reset`.")
    write_lines(sys.stdout, lines)


def _tokenizer_of(source: Source) -> "PreTrainedTokenizerBase | None":
    try:
        return source.tokenizer
    except UserError:  # Then the data is token ids, and they are shown as numbers.
        return None


def _summarize(shaped: Options, rows: Rows, held_out: Rows | None) -> Iterator[str]:
    for title, own in {"Data": rows, "Eval data": held_out}.items():
        if own is not None:
            yield from ("", f"{title}: {printable(own.summary)}")
            notes = [*own.report.shares, *(own.report.warnings or ["Nothing was cut or left out."])]
            yield from (f"  {printable(note)}" for note in notes)
    yield from ("", f"Steps: {describe_steps(shaped, len(rows), count_steps(shaped, rows))}")


def _row_by_row(rows: Rows, shaped: Options) -> Iterator[Example]:
    """Yields the documents of all rows or, with --data-shares, of the rows that the first epoch draws."""
    indices: Iterable[int] = range(len(rows))
    if shaped.data_shares:
        order = rows.order(shaped.batch_sequences, shaped.seed)
        steps = range(steps_per_epoch(len(rows), shaped.batch_sequences))
        indices = (row for step in steps for row in order.batch(step).tolist())
    for row in indices:
        yield from rows.documents_in(row)


def _as_record(document: Example) -> dict[str, Any]:
    record = {"input_ids": document.input_ids.tolist(), "labels": document.labels.tolist()}
    return record | {"images": [image.spelled() for image in checked_images(document)]} if document.images else record


def _print_json(records: Iterable[dict[str, Any]], warnings: list[str], skipped: list[Skipped]) -> None:
    write_lines(sys.stderr, (f"warning: {printable(warning)}" for warning in warnings))
    write_lines(sys.stderr, (printable(f"skipped: {record['place']}: {record['cause']}") for record in skipped))
    write_lines(sys.stdout, (json.dumps(record, default=str) for record in records))


@contextmanager
def _progress() -> Iterator[OnProgress]:
    columns = SpinnerColumn(), "Tokenising: {task.completed:,} examples", TimeElapsedColumn()
    shown = sys.stderr.isatty()
    with Bar(*columns, console=Console(stderr=True, quiet=not shown), transient=True, disable=not shown) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done: bar.update(task, completed=done, visible=True)
