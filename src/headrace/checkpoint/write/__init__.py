"""Saves the ranks' shards as a checkpoint or an export, atomically."""
