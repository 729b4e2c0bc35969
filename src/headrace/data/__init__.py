"""Training data: files become examples, examples are packed into sequences, and each epoch orders those."""

from headrace.data.cache.folder import OnProgress
from headrace.data.images.decoder import decode_ahead
from headrace.data.packing.best_fit import pack
from headrace.data.packing.order import Order, steps_per_epoch
from headrace.data.packing.sequences import PackedBatch, PackedSequences, Rows, padding
from headrace.data.schemas.kinds import IGNORE, Example

__all__ = [
    "IGNORE",
    "Example",
    "OnProgress",
    "Order",
    "PackedBatch",
    "PackedSequences",
    "Rows",
    "decode_ahead",
    "pack",
    "padding",
    "steps_per_epoch",
]
