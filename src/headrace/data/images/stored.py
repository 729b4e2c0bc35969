"""Images in the data cache. A file stays where it is, and an image that the data holds itself is copied."""

import os
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from headrace.base.images import Image, PlacedImage
from headrace.data.cache.archive import Archive, ArchiveWriter
from headrace.data.cache.folder import Cache, OnProgress
from headrace.data.cache.keys import key
from headrace.data.images.decoder import CheckedImage, Decoder
from headrace.data.read.images import ImageFile, stamp

# `first` and `stop` enclose an image's features among the corpus's values. Its path, or else its content, is the
# `length` bytes at `offset`.
_ENTRY = np.dtype(
    [(name, "<i8") for name in ("first", "stop", "offset", "length")]
    + [("size", "<i4", 2), ("grid", "<i4", 2), ("content_hash", "S32"), ("is_file", "<i8")]
)
_BYTE = np.dtype(np.uint8)
_BLOCK = 1 << 20
_FILE_LIST = f"{key('image files')}.rows"


def store_images(images: Iterable[tuple[int, PlacedImage]]) -> tuple[np.ndarray, bytes]:
    """The entries and the bytes of a batch's images. Each comes with the offset of its example's ids."""
    entries = []
    stored = bytearray()
    spans: dict[str, tuple[int, int]] = {}
    for start, (image, places) in images:
        assert isinstance(image, CheckedImage)
        name = image.path or image.content_hash
        if name not in spans:
            content = os.fsencode(image.path) or image.read()
            spans[name] = len(stored), len(content)
            stored += content
        features = start + places[0], start + places[-1] + 1
        entries.append((*features, *spans[name], image.size, image.grid, image.content_hash, bool(image.path)))
    return np.array(entries, _ENTRY), bytes(stored)


class ImageWriter:
    """Collects the images of a corpus in temporary files in `folder`, while the archive takes the tokens."""

    def __init__(self, folder: Path) -> None:
        self._entries = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._bytes = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def add(self, entries: np.ndarray, stored: bytes, start: int) -> None:
        """Takes what `store_images` gave for a batch whose values begin at `start`."""
        entries = entries.copy()
        entries["first"] += start
        entries["stop"] += start
        entries["offset"] += self._bytes.tell()
        self._entries.write(entries.tobytes())
        self._bytes.write(stored)

    def write(self, writer: ArchiveWriter) -> None:
        for name, file in {"images": self._entries, "image_bytes": self._bytes}.items():
            file.seek(0)
            writer.append(name, np.empty(0, _BYTE))
            while block := file.read(_BLOCK):
                writer.append(name, np.frombuffer(block, _BYTE))

    def close(self) -> None:
        self._entries.close()
        self._bytes.close()


class StoredImages:
    """The images of a corpus, in the order of its values."""

    def __init__(self, archive: Archive, decoder: Decoder) -> None:
        self._archive = archive
        self._decoder = decoder
        self._entries = archive.array("images", _ENTRY)
        self._firsts = np.ascontiguousarray(self._entries["first"])

    @staticmethod
    def are_in(archive: Archive) -> bool:
        return bool(len(archive.array("images", _ENTRY)))

    def of_document(self, start: int, input_ids: np.ndarray) -> tuple[PlacedImage, ...]:
        """The images of the document with these ids, which begin at `start` among the values."""
        placed = []
        for entry in self._entries[slice(*self._firsts.searchsorted([start, start + len(input_ids)]))]:
            first = int(entry["first"]) - start
            own = input_ids[first : entry["stop"] - start]
            placed.append(PlacedImage(self._image(entry), first + np.flatnonzero(own == own[0])))
        return tuple(placed)

    def before_cut_images(self, ends: np.ndarray) -> np.ndarray:
        """Offsets among the values, each moved back to the start of any image that it lies within."""
        latest = self._entries[np.maximum(self._firsts.searchsorted(ends) - 1, 0)]
        return np.where((latest["first"] < ends) & (ends < latest["stop"]), latest["first"], ends)

    def _image(self, entry: np.void) -> CheckedImage:
        stored = partial(self._read, int(entry["offset"]), int(entry["length"]))
        path = os.fsdecode(stored()) if entry["is_file"] else ""
        size, grid = (tuple(entry[name].tolist()) for name in ("size", "grid"))
        read = ImageFile(path).read if path else stored
        return CheckedImage(path, entry["content_hash"].decode(), size, grid, read, self._decoder)

    def _read(self, offset: int, length: int) -> bytes:
        return self._archive.read("image_bytes", _BYTE, offset, length).tobytes()


class FileList:
    """The image files that some data names, sound or not. Their `state` is a part of the name of its tokens."""

    def __init__(self) -> None:
        self.has_images = False  # in files or in the data itself
        self._paths = bytearray()
        self._stamps = xxhash.xxh3_128()

    @classmethod
    def load(cls, cache: Cache) -> "FileList | None":
        """The list that an earlier build saved, with the state that its files have now."""
        archive = cache.find(_FILE_LIST)
        if archive is None:
            return None
        files = cls()
        for path in cache.keep(_FILE_LIST, archive).array("paths", _BYTE).tobytes().split(b"\0")[:-1]:
            files._add(os.fsdecode(path))
        return files

    @property
    def state(self) -> str:
        return self._stamps.hexdigest()

    def note(self, images: Iterable[ImageFile | Image]) -> None:
        """Takes the state of these images' files. Call it before they are read."""
        for image in images:
            self.has_images = True
            if isinstance(image, ImageFile) and image.path:
                self._add(image.path)

    def _add(self, path: str) -> None:
        self._paths += os.fsencode(path) + b"\0"
        self._stamps.update(f"{stamp(path)};".encode())

    def save(self, cache: Cache) -> None:
        def write(writer: ArchiveWriter, _: OnProgress) -> str:
            writer.append("paths", np.frombuffer(self._paths, _BYTE))
            writer.finish({})
            return _FILE_LIST

        cache.put(write)
