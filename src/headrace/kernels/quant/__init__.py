"""Quantisation and dequantisation: the operands of FP8 GEMMs, and weights in 8 or 4 bits."""
