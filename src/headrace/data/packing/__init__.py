"""From examples to packed sequences, and from those to batches."""
