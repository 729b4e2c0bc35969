"""From data files to packed rows: read, tokenise, fit, pack."""

import datetime
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from headrace.config import Options
from headrace.data.encoding import Encoded, Encoder
from headrace.data.files import check_file
from headrace.data.fitting import Fitter
from headrace.data.packing import pack
from headrace.data.records import Chat, Pair, Record, Text, read_records
from headrace.data.rows import Rows, counted
from headrace.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Enough to keep the tokenizer's threads busy, while its Python lists stay small beside the arrays that they become.
_BATCH = 256


def load_rows(
    files: Sequence[str], options: Options, vocab_size: int, tokenizer: "Callable[[], PreTrainedTokenizerBase]"
) -> Rows:
    """The packed rows of `files`. `tokenizer` is called only if a record holds text."""
    if not files:
        raise UserError("There is no data. Give --data one or more .txt or .jsonl files.")
    for file in files:
        check_file(file)
    date = options.template_date or datetime.date.today()
    encoder = functools.cache(lambda: Encoder(tokenizer(), vocab_size, date))

    fitter, stop_tokens = Fitter(options.seq_len), set()
    for file in files:
        for encoded in _encode(read_records(file, options, vocab_size), encoder):
            fitter.add(encoded)
            stop_tokens.add(encoded.stop_token)
    if not fitter.documents:
        raise UserError(f"There is no target in {', '.join(files)}. {' '.join(fitter.warnings)}")

    rows = pack(fitter.documents, options.seq_len, options.seed)
    forms = ", ".join(f"{counted(count, 'example')} ({form})" for form, count in fitter.kept.items())
    rows.summary = f"{forms}: {rows.summary}"
    rows.warnings = fitter.warnings
    rows.stop_tokens = sorted(token for token in stop_tokens if token is not None)
    return rows


def _encode(records: Iterable[Record], encoder: Callable[[], Encoder]) -> Iterator[Encoded]:
    """Keeps the order of the records, so a batch ends where the form changes."""
    for form, run in itertools.groupby(records, key=type):
        alike: Iterator[Any] = run
        while batch := list(itertools.islice(alike, _BATCH)):
            if form is Text:
                yield from encoder().texts(batch)
            elif form is Pair:
                yield from encoder().pairs(batch)
            elif form is Chat:
                yield from encoder().chats(batch)
            else:
                yield from (Encoded(record.place, "token ids", record.example, splittable=True) for record in batch)
