"""The kernels of a training step, grouped by subject.

Each `x.py` holds references in plain PyTorch, which define what is computed and serve as the CPU path. A function
marked `@kernel` has a Triton kernel of the same name in `x_triton.py`, which runs on GPU tensors and is documented by
its reference. No Triton kernel syncs with the host, none lets two programs add to one element, and none is autotuned.

Shapes: T tokens, R packed sequences, H hidden size, V vocabulary, D head size, E experts, K experts per token,
I expert width, A = T * K permuted rows (a row for each token and expert of it, sorted by expert).
"""
