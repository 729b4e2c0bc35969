"""Benchmarks of speed, memory and accuracy. Run `python -m benchmarks --help` in the repository's root."""
