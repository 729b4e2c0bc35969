"""Tensor names: the mapping between tensors on disk and the model's weights."""
