"""A run's fingerprint says what makes two runs the same. Ranks compare it, and so does `--resume`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from headrace.config import FIXED, KEPT, flag, options_that_are
from headrace.data import Rows
from headrace.train.run_config import RunConfig, RunData

_PATHS = {"model", "adapter", "teacher", "tokenizer", "chat_template", "init_from"}
_PATHS |= {"data", "eval_data", "data_cache", "output_dir", "reward", "environment"}
_INCIDENTAL_CONFIG = ("transformers_version", "_name_or_path")
DATA_VERSION = 3  # It rises whenever a release turns some data into other sequences than the release before.
TEACHER = "teacher_xxh3_128"
HAS_ENVIRONMENT = "has_environment"


def fingerprint_of(config: RunConfig, weights_hash: str | None, data: RunData | None = None) -> dict[str, Any]:
    """The fingerprint is published with the model, so it holds no path. A `Session` has no `data`."""
    options = config.options
    run: dict[str, Any] = {
        "options": {name: getattr(options, name) for name in options_that_are(FIXED)},
        "kept": {name: getattr(options, name) for name in options_that_are(KEPT)},
        "template_date": options.template_date,
        "config": {key: value for key, value in config.source.config.items() if key not in _INCIDENTAL_CONFIG},
        "weights": config.weights.fingerprint,
        "weights_xxh3_128": weights_hash,
        **({"adapter_xxh3_64": config.adapter.folder.checksum} if config.adapter else {}),
        "data": {
            "sha256": data.rows.digest if data else None,
            "summary": data.rows.summary if data else "the examples of a Session",
            "reading": DATA_VERSION,
            "sources": [source._asdict() for source in data.rows.turn_takers] if data else [],
        },
    }
    if options.environment:
        run[HAS_ENVIRONMENT] = True
    if options.keep_best and data and data.eval_rows is not None:
        run["held_out"] = data.eval_rows.digest
    return dict(json.loads(json.dumps(run, default=str)))


def check_ranks_agree(config: RunConfig, *data: Rows | None) -> None:
    """Refuses ranks whose options, model or data differ. Only paths may. Collective: all ranks must call it."""
    if config.world.size > 1:
        facts = {flag(name): value for name, value in dataclasses.asdict(config.options).items() if name not in _PATHS}
        facts |= {"the model's config": config.source.config, "the model's weights": config.weights.fingerprint}
        facts |= {"the adapter": config.adapter and config.adapter.folder.checksum}
        config.world.check_same(facts | {"the data": [rows and rows.digest for rows in data]})


def _changes(before: dict[str, Any], now: dict[str, Any], label: str = "{}") -> list[str]:
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return [f"{label.format(key)} was {before.get(key)} and is now {now.get(key)}" for key in keys]


def _other_adapter(before: dict[str, Any], now: dict[str, Any]) -> str:
    if "adapter_xxh3_64" not in before:
        return "it started without an --adapter"
    return f"it started from an --adapter, {'which was another' if 'adapter_xxh3_64' in now else 'and needs it again'}"


def differences(before: dict[str, Any], now: dict[str, Any], options: Sequence[str]) -> list[str]:
    """The differences between two fingerprints in these fixed options, and in the weights that they start from."""
    options_before = {flag(name): before["options"][name] for name in options}
    options_now = {flag(name): now["options"][name] for name in options}
    changes = _changes(options_before, options_now)
    changes += _changes(before["config"], now["config"], "`{}` in the model's config")
    if any(before[key] != now[key] for key in before.keys() & {"weights", "weights_xxh3_128"}):
        changes.append("--model has other weights than it started from")
    if before.get("adapter_xxh3_64") != now.get("adapter_xxh3_64"):
        changes.append(_other_adapter(before, now))
    return changes
