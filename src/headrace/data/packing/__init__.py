"""From examples to rows, and from rows to batches."""
