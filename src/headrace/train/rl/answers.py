"""The best and the worst answer of an RL step, as text for answers.jsonl and the report."""

import json
import math
from collections.abc import Sequence
from typing import Any

from headrace.train.rl.rollouts import Rollout, Text
from headrace.train.rl.updates import Group

_LINES = 100  # that a run of any length logs, beside its first and its last step
_EDGE = 2000  # characters that are kept at each end of a long text


def best_and_worst(groups: Sequence[Group], step: int, steps: int) -> dict[str, Any] | None:
    """The step's line for answers.jsonl, if it gets one."""
    if step % math.ceil(steps / _LINES) and step not in (1, steps):
        return None
    # Among equal rewards the first wins. So the two come from the widest group if they can, and share their prompt.
    scored = [x for group in sorted(groups, key=_spread, reverse=True) for x in group if x.reward is not None]
    if not scored:
        return None
    best = max(scored, key=_reward)
    worst = min((x for x in scored if x is not best), key=_reward, default=best)
    return {"step": step, "best": _describe(best), "worst": _describe(worst)}


def _reward(rollout: Rollout) -> float:
    assert rollout.reward is not None
    return rollout.reward


def _spread(group: Group) -> float:
    rewards = [x.reward for x in group if x.reward is not None]
    return max(rewards, default=0) - min(rewards, default=0)


def _describe(rollout: Rollout) -> dict[str, Any]:
    return {
        "reward": rollout.reward,
        "rewards": rollout.rewards,
        "cut": rollout.is_cut,
        "prompt": _shorten(_as_text(rollout.prompt)),
        "completion": _shorten(_as_text(rollout.completion)),
        "extras": {name: _shorten(value) for name, value in rollout.extras.items()},
    }


def _as_text(text: Text) -> str:
    if isinstance(text, str):
        return text
    separator = "\n" if any(isinstance(x, dict) for x in text) else " "
    return separator.join(_message_text(x) if isinstance(x, dict) else str(x) for x in text)


def _message_text(message: dict[str, Any]) -> str:
    """The role, and then all else that the message holds: its reasoning, content and tool calls."""
    parts = [value for name, value in message.items() if name != "role" and value]
    texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False, default=str) for x in parts]
    return f"{message.get('role')}: " + "\n".join(texts)


def _shorten(text: str) -> str:
    if len(text) <= 3 * _EDGE:
        return text
    return f"{text[:_EDGE]} [... {len(text) - 2 * _EDGE:,} characters ...] {text[-_EDGE:]}"
