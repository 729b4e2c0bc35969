"""A model as a list of stages that use weights. Shapes are named as in `headrace.kernels`."""
