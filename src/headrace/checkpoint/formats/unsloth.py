"""What Unsloth adds to an adapter_config.json: the order of the columns in the `lora_B` of fused experts.

With E experts of rank r, expert e has `B[:, e::E]` in PEFT's own layout, and `B[:, e * r : (e + 1) * r]` in the other.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.errors import UserError

RANK_MAJOR = "rank_major"
GROUPED = "grouped_by_expert"
_LAYOUT = "lora_B_layout"
_DETAILS = "unsloth_fused_expert_lora"
SETTINGS = {_LAYOUT, _DETAILS}


def _object(values: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = values.get(name)
    return value if isinstance(value, dict) else {}


def is_unsloths(config: Mapping[str, Any]) -> bool:
    return bool(config.keys() & SETTINGS or _object(config, "auto_mapping").get("unsloth_fixed"))


def lora_b_layout(config: Mapping[str, Any], parameter: str, file: Path) -> str:
    """The layout of the adapter on the experts' `parameter`, such as `down_proj`. It refuses to guess."""
    if not is_unsloths(config):
        return RANK_MAJOR
    for marks in (config, _object(config, "auto_mapping")):  # Unsloth looks in both, in this order.
        own = _object(_object(_object(marks, _DETAILS), "parameters"), parameter)
        layout = own.get(_LAYOUT) or marks.get(_LAYOUT)
        if layout in (RANK_MAJOR, GROUPED):
            return layout
        if layout:
            raise UserError(
                f"{file} has {json.dumps(layout)} as the `{_LAYOUT}` of {parameter}, and only {RANK_MAJOR} and "
                f"{GROUPED} are supported. Merge it with Unsloth, and give the result as the model."
            )
    raise UserError(
        f"{file} is from Unsloth and has no `{_LAYOUT}`, so it does not say which columns of `lora_B` are which "
        f'expert\'s. Add `"{_LAYOUT}": "{GROUPED}"` to it, as most models needed up to unsloth_zoo 2026.9.5, or '
        f'`"{_LAYOUT}": "{RANK_MAJOR}"`. The right one has the lower loss in `headrace eval` on its training data.'
    )
