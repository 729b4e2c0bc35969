"""Converts other trainers' tensors to a model folder, and adapters to the layout that servers load."""
