"""A model's per-target scores in the data cache, keyed by each document's content.

They lie in segments: immutable archives, of which each run adds one for the documents that the others lack. The
earliest segment that has a document serves it, so a later run never changes what an earlier one reads on a resume.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from headrace.checkpoint.write.publish import check_disk
from headrace.data import IGNORE, Example
from headrace.data.cache.archive import Archive, ArchiveWriter
from headrace.data.cache.folder import Cache, CachedArchive, OnProgress
from headrace.data.tokenize.documents import Documents

_HASH = np.dtype("S16")


def hash_documents(documents: Documents) -> np.ndarray:
    """A hash of each document's ids, labels and images."""
    return np.fromiter(map(_hash_document, documents), _HASH, len(documents))


def _hash_document(document: Example) -> bytes:
    images = "".join(image.digest for image, _ in document.images).encode()
    return xxhash.xxh3_128_digest(document.input_ids.tobytes() + document.labels[1:].tobytes() + images)


@dataclass(frozen=True)
class Located:
    """The places of some documents' scores in the segments."""

    kind: np.dtype
    archives: list[Archive]
    segments: np.ndarray  # for each document, an index of `archives`, or -1
    starts: np.ndarray  # of each document's scores in its archive

    @property
    def missing(self) -> np.ndarray:
        return self.segments < 0

    def read(self, document: int, targets: int) -> np.ndarray:
        return self.archives[self.segments[document]].read("scores", self.kind, int(self.starts[document]), targets)


class ScoreStore:
    """The segments of one model in `folder`. `kind` has a field for each score of a target."""

    def __init__(self, folder: Path, model_key: str, kind: np.dtype) -> None:
        self.cache = Cache(folder, holds="a model's scores", size=kind.itemsize)
        self._model_key = model_key
        self._kind = kind
        self._open: dict[str, CachedArchive] = {}  # the segments in use, since opening reads a whole file.

    def lock(self) -> AbstractContextManager[OnProgress]:
        """Keeps other runs from scoring under this model meanwhile. They may still tokenise and pack."""
        return self.cache.lock(f".{self._model_key}.lock")

    def _names(self) -> list[str]:
        return sorted(path.name for path in self.cache.folder.glob(f"{self._model_key}-*.scores"))

    def locate(self, hashes: np.ndarray) -> Located:
        """Finds the documents with these hashes. Only the segments that serve one count as used."""
        located = Located(self._kind, [], np.full(len(hashes), -1, np.int32), np.zeros(len(hashes), np.int64))
        for name in self._names():
            wanted = np.flatnonzero(located.missing)
            if not len(wanted):
                break
            archive = self._open.get(name) or self.cache.find(name)
            if archive is None:
                with suppress(OSError):  # It is damaged, and its replacement gets another name.
                    (self.cache.folder / name).unlink()
                continue
            stored = archive.array("hashes", _HASH)
            places = stored.searchsorted(hashes[wanted]).clip(max=len(stored) - 1)
            hits = stored[places] == hashes[wanted]
            if hits.any():
                located.segments[wanted[hits]] = len(located.archives)
                located.starts[wanted[hits]] = archive.array("starts", np.int64)[places[hits]]
                located.archives.append(archive)
                self._open[name] = self.cache.keep(name, archive)
        return located

    def add(self, documents: Documents, scores: Iterable[np.ndarray], model: str) -> None:
        """Writes a segment. `scores` are those of the documents' targets in order, in pieces of any size."""
        targets = np.fromiter((np.count_nonzero(x.labels[1:] != IGNORE) for x in documents), np.int64, len(documents))
        size = int(targets.sum()) * self._kind.itemsize
        check_disk(self.cache.folder, size, f"The scores of {model} take", "Make room, or choose another --data-cache.")
        hashes = hash_documents(documents)
        number = max((int(name.split("-")[1]) for name in self._names()), default=0) + 1
        name = f"{self._model_key}-{number:06}-{xxhash.xxh3_128_hexdigest(hashes.tobytes())}.scores"

        def write(writer: ArchiveWriter, _: OnProgress) -> str:
            for piece in scores:
                writer.append("scores", piece)
            order = hashes.argsort()
            writer.append("hashes", hashes[order])
            writer.append("starts", (targets.cumsum() - targets)[order])
            writer.finish({})
            return name

        self._open[name] = self.cache.put(write)
