"""Opens a file that may be compressed, and refuses one that unpacks to far more than data does."""

import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from headrace.errors import UserError, one_line

MAX_RATIO = 200
ALWAYS_UNPACKED = 2**28  # Bytes. A small file may pack at any ratio.
_BLOCK = 2**20
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame that holds no data.


@contextmanager
def open_unpacked(file: str) -> Iterator[io.BufferedReader]:
    """The content decides whether to unpack: a download may have been unpacked and kept its name."""
    with open(file, "rb") as raw:
        packing = _packing(raw)
        if packing is None:
            yield raw
            return
        try:
            if packing == "gzip":
                yield io.BufferedReader(gzip.GzipFile(fileobj=raw))
            else:
                import pyarrow as pa  # It is slow to import.

                with pa.input_stream(pa.OSFile(file), compression=packing) as stream:
                    yield io.BufferedReader(stream)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(
                f"{file}: the {packing} data is damaged or cannot be streamed ({one_line(error)}). "
                "Fetch it again, or unpack it."
            ) from error


def check_unpacked_size(file: str) -> None:
    """Refuses a decompression bomb. Unpacking is so much faster than tokenising that it is done once beforehand."""
    with open(file, "rb") as raw:
        if _packing(raw) is None:
            return
    with open_unpacked(file) as stream:
        check_growth(file, map(len, iter(lambda: stream.read(_BLOCK), b"")), "unpack it")


def check_growth(file: str, sizes: Iterable[int], remedy: str) -> None:
    """Refuses `file` if the `sizes` of its unpacked parts pass the limit. Only that many are taken."""
    packed = os.path.getsize(file)
    limit = max(ALWAYS_UNPACKED, MAX_RATIO * packed)
    total = 0
    for size in sizes:
        total += size
        if total > limit:
            raise UserError(
                f"{file}: its {packed:,} bytes unpack to more than {limit:,}, and its tokens could fill the disk. "
                f"The limit is {MAX_RATIO} times a file's size, or {ALWAYS_UNPACKED >> 20} MiB if that is more. "
                f"If the data is meant to repeat itself so much, {remedy}."
            )


def _packing(raw: io.BufferedReader) -> str | None:
    head = raw.peek(4)
    return "gzip" if head.startswith(_GZIP) else "zstd" if head.startswith(_ZSTD) else None
