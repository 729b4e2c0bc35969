"""Sequence packing and data order: from examples to packed sequences, and from those to batches."""
