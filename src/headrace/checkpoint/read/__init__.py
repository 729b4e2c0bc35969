"""From a model folder or a checkpoint to the shards."""
