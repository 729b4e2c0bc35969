"""A model as a list of stages that use weights.

A family in `families/` reads a config into a `Spec`, which lists parts from `parts/`. `from_options` applies the run's
options to the spec, and `build` turns it into stages. `objectives/` has the losses, and `core/` what all of them are
built on. Shapes are named as in `headrace.kernels`.
"""
