"""Hopper's grouped GEMMs in bf16, in Gluon. The Tensor Memory Accelerator (TMA) moves whatever is not gathered."""
