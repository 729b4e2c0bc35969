"""What makes two runs the same run: ranks compare it at the start, and `--resume` compares it with the checkpoint's."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from headrace.checkpoint.manifest import Progress
from headrace.config import Options, flag
from headrace.data import Rows
from headrace.errors import UserError
from headrace.train.setup import Setup

_PATHS = ("model", "tokenizer", "data", "eval_data", "output_dir", "chat_template", "data_cache")
# These decide the result. Options of the data count through its digest. An option that is added here later is missing
# in older checkpoints, and stands for its default there.
_FIXED = (
    *("dtype", "seed", "seq_len", "global_batch_size", "aux_loss_coef", "optimizer_state"),
    *("learning_rate", "lr_scheduler", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "early_update", "lora_rank", "lora_alpha"),
    *("weight_format", "router_bias_rate", "mtp_loss_weight"),
)
_INCIDENTAL_CONFIG = ("transformers_version", "_name_or_path")


def describe_run(setup: Setup, rows: Rows) -> dict[str, Any]:
    run = {
        "options": {name: getattr(setup.options, name) for name in _FIXED},
        "template_date": str(setup.options.template_date),
        "config": {key: value for key, value in setup.source.config.items() if key not in _INCIDENTAL_CONFIG},
        "weights": setup.fingerprint,
        "data": {"sha256": rows.digest, "summary": rows.summary},
    }
    return dict(json.loads(json.dumps(run)))


def check_ranks_agree(setup: Setup, *data: Rows | None) -> None:
    """Only paths may differ between nodes."""
    if setup.world.size > 1:
        facts = {flag(name): value for name, value in dataclasses.asdict(setup.options).items() if name not in _PATHS}
        facts |= {"the model's config": setup.source.config, "the model's weights": setup.fingerprint}
        setup.world.agree(facts | {"the data": [rows and rows.digest for rows in data]})


def _changes(before: dict[str, Any], now: dict[str, Any], label: str = "{}") -> list[str]:
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    return [f"{label.format(key)} was {before.get(key)} and is now {now.get(key)}" for key in keys]


def check_continues(folder: Path, progress: Progress, now: dict[str, Any], steps: int) -> None:
    """What `--resume` builds on or replaces must be this very run, and no further along than it will get."""
    before = progress.run
    was = {flag(name): before["options"].get(name, getattr(Options, name)) for name in _FIXED}
    changes = _changes(was, {flag(name): value for name, value in now["options"].items()})
    changes += _changes(before["config"], now["config"], "`{}` in the model's config")
    if before["weights"] != now["weights"]:
        changes.append("--model has other weights than it started from")
    if before["data"]["sha256"] != now["data"]["sha256"] and not changes:  # The seed and --seq-len change the rows too.
        changes.append(f"the data differs (it was {before['data']['summary']}, and is now {now['data']['summary']})")
    if changes:
        raise UserError(
            f"{folder} belongs to another run: {'; '.join(changes)}. "
            "Resume with the same model, data and options, or choose another --output-dir."
        )
    if steps < progress.step:
        raise UserError(f"{folder} is past the run's {steps} steps. Give --max-steps {progress.step} or more.")
