"""A run, from its options to its exports: build.py sets it up, run.py drives it, trainer.py is the training loop."""
