"""The Python API, which `headrace` re-exports: `fit`, `evaluate`, `save_model` and `Session`."""
