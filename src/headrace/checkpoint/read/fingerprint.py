"""Hashes that identify a model's weights, however their tensors are spread over files."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import xxhash

from headrace.checkpoint.formats.tensor_files import THREADS, StoredTensor
from headrace.runtime.distributed.context import DistContext

_SAMPLE_BYTES = 256
_PIECE_BYTES = 4 << 20


def weights_fingerprint(stored: Mapping[str, StoredTensor]) -> str:
    """A hash of bytes from the middle of every tensor, cheap enough for each rank's own copy of the model."""
    digest = hashlib.sha256()
    for name, tensor in sorted(stored.items()):
        middle = tensor.entry.nbytes // 2
        digest.update(name.encode())
        for piece in tensor.pieces(range(middle, min(middle + _SAMPLE_BYTES, tensor.entry.nbytes))):
            digest.update(piece.numpy().data)
    return digest.hexdigest()


def _hash_tensor(tensor: StoredTensor) -> bytes:
    name, dtype, shape, size = tensor.entry
    digest = xxhash.xxh3_128(f"{name} {dtype} {list(shape)}".encode())
    for start in range(0, size, _PIECE_BYTES):
        for piece in tensor.pieces(range(start, min(start + _PIECE_BYTES, size))):
            digest.update(piece.numpy().data)
    return digest.digest()


@contextmanager
def hashing_weights(
    stored: Mapping[str, StoredTensor] | None, world: DistContext
) -> Iterator[Callable[[], str | None]]:
    """Hashes every byte in the background, each rank a share. All ranks call what it yields, to get the hash."""
    pool = ThreadPoolExecutor(THREADS)
    own = sorted((stored or {}).items())[world.rank :: world.size]
    pending = {name: pool.submit(_hash_tensor, tensor) for name, tensor in own}

    @functools.cache
    def whole() -> str | None:
        shares = world.all_gather_object({name: future.result() for name, future in pending.items()})
        hashes = sorted(item for share in shares for item in share.items())
        return None if stored is None else xxhash.xxh3_128_hexdigest(b"".join(digest for _, digest in hashes))

    try:
        yield whole
    finally:
        pool.shutdown(cancel_futures=True)
