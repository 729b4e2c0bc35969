"""The arithmetic of a step.

Each module holds plain PyTorch functions that define what a kernel computes and serve as the CPU path. A function
marked `@kernel` has a Triton twin of the same name in `fused/`, which runs on GPU tensors. No twin reads the device
from the host, and none lets two programs add to one element.

Shapes: T tokens, H hidden size, E experts, K experts per token, A = T * K slots, I expert width, D head size,
V vocabulary, R rows.
"""
