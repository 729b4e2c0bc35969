"""Mixture of Experts: top-k routing, grouped GEMMs in bf16 and FP8, and the token dispatcher's peer writes."""
