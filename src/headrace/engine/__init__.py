"""The training, accumulation and forward steps: a plan run on fixed buffers, eagerly or from CUDA graphs.

The engine knows nothing of options, files or a display.
"""
