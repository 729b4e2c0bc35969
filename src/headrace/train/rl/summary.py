"""The metrics of scored rollouts."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from headrace.train.logs.metrics import REWARD_OF
from headrace.train.rl.updates import Group, has_signal, sampled_tokens


def summarise(groups: Sequence[Group], logged: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """The means over the rollouts, and of what rewards have `logged`. A reward that applied to none is NaN."""
    rollouts = [rollout for group in groups for rollout in group]
    values: dict[str, list[float | None]] = defaultdict(list)
    for rollout in rollouts:
        own = {"reward": rollout.reward, **{REWARD_OF + name: x for name, x in rollout.rewards.items()}}
        own |= {"completion_length": sampled_tokens(rollout), "cut_share": rollout.is_cut, **rollout.metrics}
        for name, value in own.items():
            values[name].append(value)
    metrics = {name: _mean(each) for name, each in {**logged, **values}.items()}
    metrics["max_completion_length"] = max(x or 0 for x in values["completion_length"])
    rewards = [reward for reward in values["reward"] if reward is not None]
    metrics["reward_std"] = statistics.stdev(rewards) if rewards[1:] else 0.0
    metrics["signal_share"] = _mean([has_signal(group) for group in groups])
    return metrics


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else float("nan")
