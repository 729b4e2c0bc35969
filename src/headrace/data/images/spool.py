"""A temporary file for the images that prompts hold. Prompts stay in memory for a whole run, and those must not."""

import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from headrace.base.images import Image
from headrace.data.images.decoder import CheckedImage
from headrace.data.read.images import data_url
from headrace.errors import UserError

_LONG_TEXT = 1024  # Longer strings may be images in base64.


class Spool:
    """A file in `folder` that is made when it is first needed, and goes with this object."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def image(self, image: Image) -> Image:
        """The same image, without its content in memory."""
        assert isinstance(image, CheckedImage)
        return image if image.path else replace(image, read=self._keep(image.read()))

    def fields(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        """The same fields, with the large ones in the file. Bytes become a data URL, so that JSON can hold them."""
        return _Fields({name: self._value(value) for name, value in fields.items()})

    def _value(self, value: Any) -> Callable[[], Any]:
        if not _is_large(value):
            return lambda: value
        read = self._keep(json.dumps(value, default=lambda x: data_url(x) if isinstance(x, bytes) else str(x)).encode())
        return lambda: json.loads(read())

    def _keep(self, content: bytes) -> Callable[[], bytes]:
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.tell()
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot keep the prompts' images in {self._folder}: {error.strerror}. "
                "Give --data-cache a folder that can be written, and has room for them."
            ) from error
        return partial(self._read, offset, len(content))

    def _read(self, offset: int, length: int) -> bytes:
        assert self._file is not None
        return os.pread(self._file.fileno(), length, offset)


class _Fields(Mapping[str, Any]):
    def __init__(self, readers: dict[str, Callable[[], Any]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Any:
        return self._readers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _is_large(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_large, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes) or (isinstance(value, str) and len(value) > _LONG_TEXT)
