"""The step: a plan on fixed buffers, eager or replayed."""
