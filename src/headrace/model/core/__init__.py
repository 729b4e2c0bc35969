"""The base of every part: batches, stages, weights, linear layers and their costs."""
