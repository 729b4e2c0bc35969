"""Lays options over others: flags over a run file, and those that were given over a checkpoint's."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.config.checks import OF_SCHEDULES
from headrace.config.options import Options
from headrace.config.parse import read_run_file

# Options that say one thing in different ways. Whatever sets one of a group displaces the others.
_RIVALS = (
    {"max_steps", "epochs", "token_budget"},
    {"data_weights", "data_shares"},
    {"warmup_steps", "warmup_ratio"},
    {"eval_data", "eval_split"},
    {"text_field", "prompt_field", "response_field"},
)


def lay_over(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `below`, overridden by those of `above`, which also displace their rivals."""
    displaced = {name for group in _RIVALS if group & above.keys() for name in group}
    if above.keys() & {"prompt_field", "response_field"}:  # The two halves of a pair are no rivals of each other.
        displaced -= {"prompt_field", "response_field"}
    if "eval_split" in above:
        displaced.add("eval_fields")
    if "lr_scheduler" in above:
        displaced |= {name for name, schedules in OF_SCHEDULES.items() if above["lr_scheduler"] not in schedules}
    return {name: value for name, value in below.items() if name not in displaced} | dict(above)


def load_options(yaml_file: Path | None, flags: Mapping[str, Any]) -> Options:
    """Options from a YAML file, with flags laid over them."""
    known = [field.name for field in dataclasses.fields(Options)]
    values = read_run_file(yaml_file, known) if yaml_file else {}
    if "model" in flags and values.get("model", flags["model"]) != flags["model"]:
        values.pop("revision", None)
    if "nproc" in flags and values.get("nproc", flags["nproc"]) != flags["nproc"]:
        for name in ("gtp", "ep", "egtp", "cp", "micro_batch_size", "recompute"):  # They were chosen for other ranks.
            values.pop(name, None)
    return Options(**lay_over(values, flags))
