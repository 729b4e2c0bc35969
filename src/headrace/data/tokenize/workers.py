"""Tokenises records in batches, in their order, on several cores once the data proves large."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from headrace.data.chat.control_tokens import strings
from headrace.data.images.reader import ImageReader
from headrace.data.read.files import Refusal
from headrace.data.read.notes import Notes
from headrace.data.schemas.dialogues import EMPTY_RECORDS
from headrace.data.schemas.kinds import Chat, Pair, Preference, Record, Side, Text, TokenIds, images_of, sides_of
from headrace.data.tokenize.corpus import StoredBatch
from headrace.data.tokenize.encoder import BATCH_CHARACTERS, Encoded, Encoder, with_images
from headrace.data.tokenize.preferences import encode_preferences, is_empty
from headrace.errors import UserError

# A batch ends at either.
_BATCH_RECORDS = 256
_BATCH_CHARACTERS = BATCH_CHARACTERS
_IMAGE_CHARACTERS = BATCH_CHARACTERS // 8  # An image counts as these. Checking it is slow, and it may be in memory.
_MAX_PAIR = 2**21  # Bytes. A preference cannot be split, and the tokenizer needs up to 300 for each.
_BATCHES_ALONE = 8  # Less data than this is done before workers would have started.
_MOST_WORKERS = 8  # One process reads and parses for all of them, and cannot feed more.

_inherited: tuple[Encoder, ImageReader | None]  # Set only in a worker.


def tokenize_records(
    records: Iterable[Record], encoder: Callable[[], Encoder], images: ImageReader | None, skip_invalid: bool
) -> Generator[tuple[StoredBatch, Notes], None, None]:
    """Yields each batch of examples, with notes of what it leaves out. `encoder` is called only where it is needed."""
    batches = _batches(records)
    workers = _count_workers()
    alone = 0
    for batch in batches:
        yield _encode(batch, encoder, images, skip_invalid)
        alone += not isinstance(sides_of(batch[0])[0], TokenIds)
        if alone == _BATCHES_ALONE and workers > 1:
            yield from _in_parallel(batches, encoder(), images, workers, skip_invalid)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    for _, alike in itertools.groupby(records, key=type):
        batch = []
        size = 0
        for record in alike:
            batch.append(record)
            size += _size(record)
            if len(batch) == _BATCH_RECORDS or size >= _BATCH_CHARACTERS:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch


def _size(record: Record) -> int:
    sides = sides_of(record)
    texts = sum(len(side.example) if isinstance(side, TokenIds) else sum(map(len, _texts(side))) for side in sides)
    return texts + _IMAGE_CHARACTERS * len(images_of(sides[0]))


def _texts(side: Side) -> Iterable[str]:
    if isinstance(side, Chat):
        return strings([side.messages, side.tools])
    if isinstance(side, Pair):
        return side.prompt, side.response
    return [side.text] if isinstance(side, Text) else []


def _check_pair_size(record: Preference) -> None:
    if sum(len(text.encode()) for side in record.sides for text in _texts(side)) > _MAX_PAIR:
        raise record.place.error(
            f"the two sides are longer together than the limit of {_MAX_PAIR:,} bytes. Shorten them."
        )


def _encode(
    batch: list[Record], encoder: Callable[[], Encoder], images: ImageReader | None, skip_invalid: bool
) -> tuple[StoredBatch, Notes]:
    notes = Notes(skip_invalid)
    try:
        examples = [with_images(x, images) for x in _examples(batch, encoder, notes)]
    except Refusal:  # One at a time, to tell which records are refused.
        notes = Notes(skip_invalid)
        kept = []
        examples = []
        for record in batch:
            try:
                examples += [with_images(x, images) for x in _examples([record], encoder, notes)]
                kept.append(record)
            except Refusal as refusal:
                if isinstance(record, Text) and not (record.opens and record.closes):
                    raise  # The other pieces of this text may be stored already.
                notes.refuse(record.place, refusal)
        batch = kept
    unfinished = [index for index, record in enumerate(batch) if isinstance(record, Text) and not record.closes]
    return StoredBatch.of(examples, unfinished), notes


def _examples(batch: list[Any], encoder: Callable[[], Encoder], notes: Notes) -> list[Encoded]:
    if isinstance(batch[0], Preference):
        for record in batch:
            _check_pair_size(record)
        return list(encode_preferences(batch, lambda sides: _encode_sides(sides, encoder), encoder, notes))
    examples = _encode_sides(batch, encoder)
    if not isinstance(batch[0], Pair):
        return examples
    kept = []
    for example in examples:  # A response may spell nothing but the stop token.
        if is_empty([example], encoder()):
            notes.add(EMPTY_RECORDS, example.place)
        else:
            kept.append(example)
    return kept


def _encode_sides(batch: list[Any], encoder: Callable[[], Encoder]) -> list[Encoded]:
    if isinstance(batch[0], Text):
        return encoder().texts(batch)
    if isinstance(batch[0], Pair):
        return encoder().pairs(batch)
    if isinstance(batch[0], Chat):
        return encoder().chats(batch)
    return [Encoded(x.place, "token ids", x.example, splittable=True, images=x.images) for x in batch]


def _count_workers() -> int:
    """The number of worker processes. Without workers, the tokenizer's own threads still share a batch."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def _fork(encoder: Encoder, images: ImageReader | None, workers: int) -> ProcessPoolExecutor:
    """Starts processes, since templates run in Python. Forked ones share the tokenizer and import nothing."""
    try:
        arguments = encoder, images, os.getpid()
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, arguments)
        with warnings.catch_warnings():  # Python warns of other threads' locks, which workers never take.
            warnings.simplefilter("ignore", DeprecationWarning)
            pool.submit(int)  # The first task forks them all.
    except OSError as error:
        raise UserError(
            f"Cannot start {workers} processes to tokenise the data: {error.strerror}. "
            "Check the limits on memory and processes, and that /dev/shm can be written."
        ) from error
    return pool


def _in_parallel(
    batches: Iterator[list[Record]], encoder: Encoder, images: ImageReader | None, workers: int, skip_invalid: bool
) -> Iterator[tuple[StoredBatch, Notes]]:
    pool = _fork(encoder, images, workers)
    pending: deque[Future[tuple[StoredBatch, Notes]]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_work, batch, skip_invalid))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UserError(
            "A process that was tokenising the data was killed, most likely for lack of memory. "
            "Free some, or split the longest records."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(encoder: Encoder, images: ImageReader | None, parent: int) -> None:
    global _inherited
    _inherited = encoder, images
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads stayed behind in the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()


def _follow(parent: int) -> None:
    """A worker that outlived a killed parent would hold the cache's lock for ever."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _work(batch: list[Record], skip_invalid: bool) -> tuple[StoredBatch, Notes]:
    encoder, images = _inherited
    return _encode(batch, lambda: encoder, images, skip_invalid)
