"""Hopper's grouped GEMMs in bf16 and FP8, in Gluon. The Tensor Memory Accelerator (TMA) moves what is not gathered."""
