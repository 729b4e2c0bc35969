"""Speed beside a peer. Run `python -m benchmarks --help` in the repository's root."""
