"""Training data: files become examples, examples are packed into rows, and each epoch orders the rows."""

from headrace.data.cache.folder import OnProgress
from headrace.data.load import load_data, load_rows
from headrace.data.packing.best_fit import pack
from headrace.data.packing.order import Order, steps_per_epoch
from headrace.data.packing.rows import IGNORE, Example, RowBatch, Rows, padding

__all__ = [
    "IGNORE",
    "Example",
    "OnProgress",
    "Order",
    "RowBatch",
    "Rows",
    "load_data",
    "load_rows",
    "pack",
    "padding",
    "steps_per_epoch",
]
