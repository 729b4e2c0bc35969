"""The options of a run, from flags, YAML or Python. This package imports no torch."""

from headrace.config.options import (
    FIXED,
    KEPT,
    LAYER_RANGE,
    LORA_TARGETS,
    USUAL_SEQ_LEN,
    Options,
    State,
    options_that_are,
)
from headrace.config.overrides import lay_over, load_options
from headrace.config.parse import flag

__all__ = [
    "FIXED",
    "KEPT",
    "LAYER_RANGE",
    "LORA_TARGETS",
    "USUAL_SEQ_LEN",
    "Options",
    "State",
    "flag",
    "lay_over",
    "load_options",
    "options_that_are",
]
