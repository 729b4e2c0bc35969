"""Writes safetensors files straight from views, on any device, through a few small buffers and on several threads.

When it returns, the bytes are in the page cache. `publish` makes them durable.
"""

import functools
import json
import math
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.checkpoint.formats.hf_files import INDEX_FILE, SINGLE_FILE
from headrace.checkpoint.formats.tensor_files import THREADS, Entry
from headrace.kernels.basic.rounding import dither, is_downcast
from headrace.runtime.streams import gc_paused

BUFFER_BYTES = 16 << 20
_SMALLEST_FILE = 256 << 20
_LARGEST_FILE = 5 * 10**9


class TensorGroup(NamedTuple):
    """Tensors that follow each other in a file, such as all the experts of a stack.

    `pieces()` gives their elements in order. It is called on a writer's thread, and each piece is written before the
    next is asked for. A piece may have any device, strides and size.
    """

    entries: Sequence[Entry]
    pieces: Callable[[], Iterable[Tensor]]
    dtype: torch.dtype | None = None  # What the pieces are converted to. None writes them as they are.
    skip: int | None = None  # If the pieces are only a part, the bytes before it. Someone else writes the rest.
    dither: int | None = None  # For contiguous pieces: what `cast` takes for the group's first element.

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


@dataclass(frozen=True)
class File:
    name: str  # within the folder
    header: bytes
    groups: Sequence[TensorGroup]
    offsets: Sequence[int]  # of each group, and of the end


def split_by_size(sizes: Sequence[int]) -> list[range]:
    """Cuts groups of these sizes into files: enough to keep the threads busy, unless they would be small."""
    total = sum(sizes)
    files = max(min(total // _SMALLEST_FILE, THREADS), math.ceil(total / _LARGEST_FILE), 1)
    places = [(end - size / 2) * files // (total + 1) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    cuts = [index for index in range(len(sizes)) if index == 0 or places[index] != places[index - 1]]
    return [range(start, stop) for start, stop in zip(cuts, [*cuts[1:], len(sizes)], strict=False)]


def file_names(count: int) -> list[str]:
    return [SINGLE_FILE] if count == 1 else [f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]


def index_of(files: dict[str, list[Entry]]) -> dict[str, bytes]:
    """The index of these files, if they need one."""
    if len(files) == 1:
        return {}
    total = sum(entry.nbytes for entries in files.values() for entry in entries)
    weight_map = {entry.name: name for name, entries in files.items() for entry in entries}
    return {INDEX_FILE: json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()}


def _element_size(entry: Entry) -> int:
    return entry.nbytes // max(math.prod(entry.shape), 1)


@functools.lru_cache(maxsize=256)
def _describe(dtype: str, shape: tuple[int, ...]) -> str:
    return f'{{"dtype":"{dtype}","shape":[{",".join(map(str, shape))}],"data_offsets":['


def plan_file(name: str, groups: Iterable[TensorGroup]) -> File:
    # Widest types first, so that every tensor starts at a multiple of its element's size.
    groups = sorted(groups, key=lambda group: -_element_size(group.entries[0]))
    # Formatted by hand, since building a dict for each of thousands of experts would take most of the time.
    fields = ['"__metadata__":{"format":"pt"}']
    starts = []
    offset = 0
    for group in groups:
        starts.append(offset)
        for key, dtype, shape, nbytes in group.entries:
            fields.append(f"{encode_basestring_ascii(key)}:{_describe(dtype, shape)}{offset},{offset + nbytes}]}}")
            offset += nbytes
    text = ("{" + ",".join(fields) + "}").encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return File(name, header, groups, [len(header) + start for start in (*starts, offset)])


def _bounded(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements, in row-major order."""
    if tensor.numel() <= limit:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(limit)
    elif tensor[0].numel() <= limit:
        yield from tensor.split(limit // tensor[0].numel())
    else:
        for row in tensor:
            yield from _bounded(row, limit)


def _like(buffer: Tensor, piece: Tensor, dtype: torch.dtype) -> Tensor:
    return buffer[: piece.numel() * dtype.itemsize].view(dtype).view(piece.shape)


def _convert(piece: Tensor, out: Tensor, dither_offset: int | None) -> Tensor:
    if dither_offset is None or not is_downcast(piece.dtype, out.dtype):
        return out.copy_(piece)
    dither(piece.view(-1), out.view(-1), dither_offset)
    return out


class Staging:
    """One host buffer for each thread, and one scratch buffer on the device for pieces that need converting."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._scratch: dict[torch.device, Tensor] = {}
        self._scratch_lock = threading.Lock()

    def host_bytes(
        self, tensor: Tensor, dtype: torch.dtype | None, dither_offset: int | None = None
    ) -> Iterator[Tensor]:
        """Flat uint8 tensors on the host. Each is valid until the next is asked for."""
        dtype = dtype or tensor.dtype
        for piece in _bounded(tensor.detach(), BUFFER_BYTES // dtype.itemsize) if tensor.numel() else ():
            ready = piece.is_contiguous() and piece.dtype == dtype
            if piece.is_cpu and ready:
                yield piece.as_strided((piece.numel(),), (1,)).view(torch.uint8)
                continue
            if not hasattr(self._local, "buffer"):
                pinned = torch.cuda.is_initialized()  # Later pieces may be on the GPU even if this one is not.
                self._local.buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=pinned)
            host = _like(self._local.buffer, piece, dtype)
            if piece.is_cpu or ready:
                _convert(piece, host, dither_offset)
            else:
                with self._scratch_lock:
                    if piece.device not in self._scratch:
                        self._scratch[piece.device] = piece.new_empty(BUFFER_BYTES, dtype=torch.uint8)
                    host.copy_(_convert(piece, _like(self._scratch[piece.device], piece, dtype), dither_offset))
            dither_offset = None if dither_offset is None else dither_offset + piece.numel()
            yield self._local.buffer[: host.nbytes]


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> int:
    """Writes all of `data`, and returns the offset behind it."""
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view = view[written:]
        offset = offset + written
    return offset


def _write(folder: Path, file: File, staging: Staging) -> None:
    with (folder / file.name).open("r+b", buffering=0) as target:
        write_at(target.fileno(), file.header, 0)
        for group, start, end in zip(file.groups, file.offsets, file.offsets[1:], strict=False):
            offset = start + (group.skip or 0)
            for piece in group.pieces():
                written = (offset - start) // (group.dtype or piece).itemsize
                dither_offset = None if group.dither is None else group.dither + written
                for data in staging.host_bytes(piece, group.dtype, dither_offset):
                    offset = write_at(target.fileno(), data.numpy().data, offset)
            if offset > end or (offset < end and group.skip is None):
                raise AssertionError(
                    f"The group of {group.entries[0].name} has {offset - start} bytes, not {end - start}."
                )


def write_files(folder: Path, files: Sequence[File], meanwhile: Callable[[Staging], None] = lambda _: None) -> None:
    """Writes the files on several threads. `meanwhile` runs on the caller's thread, once the files exist."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # The threads copy on the default stream, which may not be the caller's.
    for file in files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        (folder / file.name).touch()
    staging = Staging()
    pool = ThreadPoolExecutor(THREADS, "headrace writer")
    try:
        writes = [pool.submit(_write, folder, file, staging) for file in files]
        meanwhile(staging)
        for write in writes:
            write.result()
    finally:
        pool.shutdown(cancel_futures=True)


def plan_files(groups: Sequence[TensorGroup]) -> list[File]:
    with gc_paused():
        cuts = split_by_size([group.nbytes for group in groups])
        names = file_names(len(cuts))
        return [plan_file(name, groups[cut.start : cut.stop]) for name, cut in zip(names, cuts, strict=True)]
