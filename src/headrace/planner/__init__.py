"""Chooses how a run uses the machine: what stays resident, what is recomputed, and the micro-batch size."""
