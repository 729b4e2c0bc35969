"""From other trainers' tensors to a model folder."""
