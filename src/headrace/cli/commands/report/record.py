"""Reads a run's folder, which may be in the middle of being written."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import yaml

from headrace.base.public_types import TokenLoss
from headrace.errors import UserError
from headrace.train.logs.metrics import INITIAL, is_initial
from headrace.train.logs.run_files import ANSWERS, EVALUATIONS, find

T = TypeVar("T")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError, yaml.YAMLError)


@dataclass(frozen=True)
class Window:
    """The tokens that each expert got from step `first` to `last`."""

    first: int
    last: int
    top_k: int
    layers: tuple[int, ...]
    counts: np.ndarray  # [layers, E]


@dataclass(frozen=True)
class PlanSummary:
    steps: int
    summary: str
    hardware: str
    seconds: float
    streams: dict[str, list[tuple[str, int]]]  # activities, and the thousandths of the step that they last


@dataclass(frozen=True)
class WorstTokens:
    step: int
    tokens: tuple[TokenLoss, ...]


@dataclass(frozen=True)
class Answer:
    """An answer of an RL run. `notes` has each function's reward, and what the functions have noted."""

    prompt: str
    completion: str
    reward: float
    is_cut: bool
    notes: dict[str, str]


@dataclass(frozen=True)
class BestAndWorst:
    step: int
    best: Answer
    worst: Answer


@dataclass(frozen=True)
class RunRecord:
    """All that the report shows of a run."""

    name: str
    options: dict[str, str]
    records: list[dict[str, float]]  # NaN stands for null.
    windows: list[Window]
    plan: PlanSummary | None
    cuts: list[str]  # What --seq-len cut or left out.
    damage: list[str]
    worst: list[WorstTokens]  # of each evaluation
    answers: list[BestAndWorst]

    @property
    def is_rl(self) -> bool:
        return self.options.get("objective") == "grpo"

    @property
    def last_step(self) -> int:
        return int(max((record["step"] for record in self.records), default=0))

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps that have `metric`, and its values. Step 0 stands for the evaluation before training."""
        before = INITIAL + metric
        initial = [(0, x[before]) for x in self.records[:1] if before in x and is_initial(before)]
        pairs = np.array([*initial, *((x["step"], x[metric]) for x in self.records if metric in x)]).reshape(-1, 2)
        return pairs[:, 0], pairs[:, 1]

    @property
    def metrics(self) -> list[str]:
        """The names that have a series, in the order in which they appear."""
        names = dict.fromkeys(name for record in self.records for name in record)
        return list(dict.fromkeys(name.removeprefix(INITIAL) if is_initial(name) else name for name in names))


def _options(text: bytes) -> dict[str, str]:
    document: Any = yaml.compose(text, Loader=yaml.SafeLoader)
    options = {}
    for key, node in document.value:
        if key.value == "chat_template_kwargs" and isinstance(node, yaml.MappingNode):
            options["".join(key.value)] = ", ".join(yaml.serialize(node).splitlines())
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if items and not node.tag.endswith(":null"):
            options["".join(key.value)] = ", ".join(item.value for item in items)
    return options


def _record(line: bytes) -> dict[str, float]:
    fields = json.loads(line)
    figures = {key: math.nan if x is None else float(x) for key, x in fields.items() if not isinstance(x, str)}
    return figures | {"step": int(fields["step"])}


def _window(line: bytes) -> Window:
    fields = json.loads(line)
    counts = np.array(fields["counts"], dtype=np.int64)
    layers = tuple(map(int, fields["layers"]))
    if counts.ndim != 2 or len(counts) != len(layers) or counts.min() < 0:
        raise ValueError
    return Window(int(fields["first"]), int(fields["last"]), int(fields["top_k"]), layers, counts)


def _worst_tokens(line: bytes) -> WorstTokens:
    fields = json.loads(line)
    tokens = [TokenLoss(int(x["id"]), x["text"], int(x["count"]), float(x["loss"])) for x in fields["worst_tokens"]]
    return WorstTokens(int(fields["step"]), tuple(tokens))


def _answer(fields: dict[str, Any]) -> Answer:
    notes = {name: f"{x:.4g}" for name, x in fields["rewards"].items() if x is not None}
    notes |= {name: str(x) for name, x in fields["extras"].items()}
    return Answer(str(fields["prompt"]), str(fields["completion"]), float(fields["reward"]), bool(fields["cut"]), notes)


def _best_and_worst(line: bytes) -> BestAndWorst:
    fields = json.loads(line)
    return BestAndWorst(int(fields["step"]), _answer(fields["best"]), _answer(fields["worst"]))


def _plan_summary(text: bytes) -> PlanSummary:
    plan = json.loads(text)
    streams = {
        name: [(str(what), int(thousandths)) for what, thousandths in activities]
        for name, activities in plan["streams"].items()
    }
    return PlanSummary(int(plan["steps"]), str(plan["summary"]), str(plan["hardware"]), float(plan["seconds"]), streams)


def _cuts(text: bytes) -> list[str]:
    sides = json.loads(text)
    titles = {"data": "Data", "eval_data": "Eval data"}
    return [f"{titles[name]}: {warning}" for name in titles if sides[name] for warning in sides[name]["warnings"]]


def _parse(path: Path, parse: Callable[[Any], T], damage: list[str]) -> list[T]:
    """Each line of a .jsonl file, or the whole of another. A missing file gives nothing."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    by_line = path.suffix == ".jsonl"
    parsed = []
    bad = []
    for number, piece in enumerate(content.splitlines(keepends=True) if by_line else [content], 1):
        try:
            parsed.append(parse(piece))
        except _MALFORMED:
            if not by_line or piece.endswith(b"\n"):  # A last line without its end is still being written.
                bad.append(number)
    if bad:
        what = f"{len(bad):,} line(s) of {path.name}, first line {bad[0]}" if by_line else path.name
        damage.append(f"The report leaves out what it cannot read: {what}.")
    return parsed


def read_run(folder: Path) -> RunRecord:
    # Before its first step, a run has written nothing but its lock.
    if not any(os.path.exists(folder / name) for name in ("run.yaml", "metrics.jsonl", ".lock")):
        raise UserError(f"{folder} holds no run: it has no metrics.jsonl. Give the --output-dir of `headrace train`.")
    damage: list[str] = []
    options = next(iter(_parse(find(folder, "run.yaml"), _options, damage)), {})
    records = _parse(find(folder, "metrics.jsonl"), _record, damage)
    windows = _parse(find(folder, "experts.jsonl"), _window, damage)
    # A layer without any token has no shares to compare.
    windows = [x for x in windows if x.counts.shape == windows[-1].counts.shape and x.counts.any(1).all()]
    plan = next(iter(_parse(find(folder, "plan.json"), _plan_summary, damage)), None)
    cuts = next(iter(_parse(find(folder, "rows.json"), _cuts, damage)), [])
    worst = _parse(find(folder, EVALUATIONS), _worst_tokens, damage)
    answers = _parse(find(folder, ANSWERS), _best_and_worst, damage) if options.get("objective") == "grpo" else []
    return RunRecord(folder.resolve().name, options, records, windows, plan, cuts, damage, worst, answers)
