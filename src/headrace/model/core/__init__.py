"""What every part is built on: batches, stages, weights, linear layers and their costs."""
