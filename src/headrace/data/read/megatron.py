"""Megatron-LM's indexed datasets, read in place: a .bin file of token ids, and an .idx file that says where each is.

After its header, the index has four arrays: each sequence's length (int32) and byte offset (int64), each document's
first sequence and one past the last (int64), and in multimodal data each sequence's mode (int8). A document is one
sequence, or one for each sentence.

Nothing stays open or mapped, so neither the size nor the number of the files counts against the process.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import xxhash

from headrace.data.read.files import unreadable
from headrace.data.read.sources import index_of
from headrace.errors import UserError

_MAGIC = b"MMIDIDX\0\0"
_LEGACY_MAGIC = b"TNTIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype's code, and the lengths of the arrays
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # The codes 6 and 7 are floats.
_BLOCK = 256  # documents. Memory holds where each block starts, and the rest is looked up in the file.
_CHUNK = 1024 * _BLOCK  # entries of the index that are checked at once
_PROBE = 2**15  # tokens


class Shard:
    """One pair of files. Opening it checks the whole index, and `probes` evenly spaced stretches of the tokens.

    Its `digest` covers just those. Empty documents do not count.
    """

    def __init__(self, path: str, vocab_size: int, probes: int) -> None:
        self.path = path
        self._index = index_of(path)
        self._vocab_size = vocab_size
        self._probes = probes
        self._stamp = self._take_stamp()
        digest = xxhash.xxh3_128()
        self._read_header()
        self.tokens = self._check_sequences(digest)
        self._find_documents(digest)
        for start in self._probed():
            digest.update(self._ids(start, min(start + _PROBE, self.tokens)).tobytes())
        self.digest = digest.hexdigest()

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """The ids from `start` to `stop`, as int32, with an array for each document or piece of one."""
        self._check_unchanged()
        first, last = np.searchsorted(self._block_starts, [start, stop - 1], side="right").tolist()
        bounds = self._bounds_in_blocks(first - 1, last)
        return np.split(self._ids(start, stop), bounds[(bounds > start) & (bounds < stop)] - start)

    def start_of(self, document: int) -> int:
        """The position of a document's first token."""
        block = int(np.searchsorted(self._documents_before, document, side="right")) - 1
        return int(self._bounds_in_blocks(block, block + 1)[document - self._documents_before[block]])

    def _damaged(self, cause: str) -> UserError:
        return UserError(
            f"{self._index} is damaged, or is not the index of {self.path}: {cause}. "
            "Copy both files again, or make them anew with Megatron-LM's tools/preprocess_data.py."
        )

    def _take_stamp(self) -> list[tuple[int, int]]:
        stamp = []
        for path in (self.path, self._index):
            with _explained(path):
                status = os.stat(path)
            stamp.append((status.st_size, status.st_mtime_ns))
        return stamp

    def _check_unchanged(self) -> None:
        """Refuses files that were replaced under a run. A `touch`, as against a scratch disk's purge, is harmless."""
        stamp = self._take_stamp()
        if stamp != self._stamp and Shard(self.path, self._vocab_size, self._probes).digest != self.digest:
            raise UserError(f"{self.path} or its index changed during the run. Restore them, and give --resume.")
        self._stamp = stamp

    def _read_header(self) -> None:
        index_bytes = self._stamp[1][0]
        header = _read(self._index, 0, "u1", min(index_bytes, _HEADER.size)).tobytes()
        if header.startswith(_LEGACY_MAGIC):
            raise UserError(f"{self._index} has the old `lazy` format. Make it anew with --dataset-impl mmap.")
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._damaged("it does not start with Megatron's header")
        _, version, code, sequences, marks = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f"its version is {version}, and only 1 exists")
        if code not in _DTYPES:
            raise self._damaged(f"its dtype code {code} is none of Megatron's for whole numbers")
        self._dtype = np.dtype(_DTYPES[code])
        self.sequences: int = sequences
        self._offsets_at = _HEADER.size + 4 * sequences
        self._marks_at = self._offsets_at + 8 * sequences
        # A writer that never ended a document leaves one mark. Megatron's GPT then takes each sequence for one.
        self._is_grouped = marks > 1
        self._groups: int = marks - 1 if self._is_grouped else sequences

        modes_at = self._marks_at + 8 * marks
        if index_bytes not in (modes_at, modes_at + sequences):
            raise self._damaged(f"it has {index_bytes:,} bytes, and its header calls for {modes_at:,}")
        for offset in range(modes_at, index_bytes, _CHUNK):
            if _read(self._index, offset, "i1", min(_CHUNK, index_bytes - offset)).any():
                raise UserError(f"{self._index} is multimodal, and marks sequences that are not text. Give only text.")

    def _check_sequences(self, digest: xxhash.xxh3_128) -> int:
        """Checks that the sequences lie end to end and fill the .bin file. Returns the number of tokens."""
        width = self._dtype.itemsize
        end = 0
        for first in range(0, self.sequences, _CHUNK):
            count = min(_CHUNK, self.sequences - first)
            lengths = _read(self._index, _HEADER.size + 4 * first, "<i4", count)
            offsets = _read(self._index, self._offsets_at + 8 * first, "<i8", count)
            sizes = lengths.astype(np.int64) * width
            ends = end + np.cumsum(sizes)
            wrong = (lengths < 0) | (offsets != ends - sizes)
            if wrong.any():
                raise self._damaged(f"the length or offset of sequence {first + int(wrong.argmax()):,} is impossible")
            digest.update(lengths.tobytes())
            end = int(ends[-1])
        bin_bytes = self._stamp[0][0]
        if end != bin_bytes:
            raise self._damaged(f"it describes {end:,} bytes of tokens, and there are {bin_bytes:,}")
        return end // width

    def _find_documents(self, digest: xxhash.xxh3_128) -> None:
        """Checks that the documents take the sequences in order, counts them, and notes where each block starts."""
        block_starts = [np.empty(0, np.int64)]
        block_counts = [np.zeros(1, np.int64)]
        self.longest_document = 0
        for first in range(0, self._groups, _CHUNK):
            stop = min(first + _CHUNK, self._groups)
            marks = self._marks(first, stop)
            is_ordered = (marks[1:] >= marks[:-1]).all() and marks[-1] <= self.sequences
            if not is_ordered or (first == 0 and marks[0]) or (stop == self._groups and marks[-1] != self.sequences):
                raise self._damaged("its documents do not take all sequences in order")
            digest.update(marks.tobytes())
            bounds = self._positions(marks)
            lengths = np.diff(bounds)
            block_starts.append(bounds[:-1:_BLOCK].copy())
            block_counts.append(np.add.reduceat(lengths > 0, np.arange(0, len(lengths), _BLOCK), dtype=np.int64))
            self.longest_document = max(self.longest_document, int(lengths.max()))
        self._block_starts = np.concatenate(block_starts)
        self._documents_before = np.cumsum(np.concatenate(block_counts))
        self.documents = int(self._documents_before[-1])
        self.joins_sequences = self.sequences > self._groups

    def _marks(self, first: int, stop: int) -> np.ndarray:
        """The first sequence of each of the index's documents from `first` to `stop`, inclusive."""
        if not self._is_grouped:
            return np.arange(first, stop + 1, dtype=np.int64)
        return _read(self._index, self._marks_at + 8 * first, "<i8", stop + 1 - first)

    def _positions(self, sequences: np.ndarray) -> np.ndarray:
        """The position of the first token of each of these ascending sequences. One past the last is at the end."""
        first = int(sequences[0])
        count = min(int(sequences[-1]) + 1, self.sequences) - first
        offsets = _read(self._index, self._offsets_at + 8 * first, "<i8", count)
        return np.asarray(np.append(offsets // self._dtype.itemsize, self.tokens)[sequences - first])

    def _bounds_in_blocks(self, first: int, stop: int) -> np.ndarray:
        """The positions at which the documents of these blocks start, and at which the last one ends."""
        bounds = self._positions(self._marks(first * _BLOCK, min(stop * _BLOCK, self._groups)))
        return np.asarray(bounds[np.diff(bounds, prepend=-1) > 0])

    def _probed(self) -> list[int]:
        """The starts of the probes: of all of a small file, and else from its first token to its last."""
        if self.tokens <= self._probes * _PROBE:
            return list(range(0, self.tokens, _PROBE))
        return [number * (self.tokens - _PROBE) // (self._probes - 1) for number in range(self._probes)]

    def _ids(self, start: int, stop: int) -> np.ndarray:
        ids = _read(self.path, start * self._dtype.itemsize, self._dtype, stop - start)
        if int(ids.min()) < 0 or int(ids.max()) >= self._vocab_size:
            wide = ids.astype(np.int64)
            first = int(((wide < 0) | (wide >= self._vocab_size)).argmax())
            raise UserError(
                f"{self.path}: token {start + first:,} has the id {wide[first]}, and the model's ids are 0 to "
                f"{self._vocab_size - 1}. Give a corpus that was made with this model's tokenizer."
            )
        return ids.astype(np.int32)


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error


def _read(path: str, offset: int, dtype: npt.DTypeLike, count: int) -> np.ndarray:
    """A copy of `count` values. A memory map would answer a truncated file or a lost mount with SIGBUS."""
    size = count * np.dtype(dtype).itemsize
    with _explained(path), open(path, "rb") as file:
        file.seek(offset)
        content = file.read(size)
    if len(content) < size:
        raise UserError(f"{path} became shorter while it was read. Start again once it is complete.")
    return np.frombuffer(content, dtype)
