"""Loads a model folder, a checkpoint or an adapter into this rank's shards."""
