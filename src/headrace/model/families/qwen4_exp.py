"""Qwen3.8-Flash-Next: the architecture of `qwen4_moe`, under the type that it was first published with."""

from headrace.model.families.qwen4_moe import family_and_wrapper

FAMILY, WRAPPER = family_and_wrapper("qwen4_exp", since=None)
