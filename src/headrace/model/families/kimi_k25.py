"""Kimi K2, which is DeepSeek-V3 under another name, and K2.5, which wraps it."""

from headrace.model.families import deepseek_v3
from headrace.model.families.family import TEXT_MODULE, Family, under, wrapper

FAMILY = Family("kimi_k2", deepseek_v3.FAMILY.describe, deepseek_v3.FAMILY.names, read_as="deepseek_v3")
_NAMES = under(FAMILY.names, ["language_model.model.", TEXT_MODULE], ["language_model.", ""])
_PUBLISHED, _IN_MEMORY = _NAMES["layer"]
_SAVED = ("language_model.model.blocks.{n}.",)  # `save_pretrained` renames these layers along with the tower's.
WRAPPER = wrapper("kimi_k25", FAMILY, names={**_NAMES, "layer": [_PUBLISHED, _SAVED, _IN_MEMORY]})
