"""Triton twins of the references one level up, which document them. Tile sizes are fixed: nothing is autotuned."""
