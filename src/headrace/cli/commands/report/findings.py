"""The report's warnings: divergence, router collapse, dead experts, and RL that has nothing to learn from.

A router is judged only on enough steps and tokens that chance is no explanation.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from headrace.cli.commands.report.record import RunRecord, Window
from headrace.train.logs.metrics import describe_divergence

LEAST_STEPS = 20
LEAST_SHARE = 1000  # tokens that each expert would have got under an even load
DEAD = 0.001  # of an even share
# Of the way from top_k experts in use to all of them:
_COLLAPSED = 0.1
_COLLAPSING = 0.35  # where it has also halved since the start
_NAMED = 4
_RECENT_STEPS = 10  # by which RL is judged
_MOSTLY_CUT = 0.5


def _join(windows: Sequence[Window]) -> Window:
    first = min(x.first for x in windows)
    last = max(x.last for x in windows)
    return replace(windows[0], first=first, last=last, counts=np.sum([x.counts for x in windows], axis=0))


def is_enough(window: Window) -> bool:
    return window.last - window.first + 1 >= LEAST_STEPS and window.counts.mean(1).min() >= LEAST_SHARE


def _gather(windows: Sequence[Window], steps: float) -> Window:
    """The sum of the first windows: as many as cover `steps` and are enough to judge, or all."""
    joined = windows[0]
    for window in windows[1:]:
        if is_enough(joined) and joined.last - joined.first + 1 >= steps:
            break
        joined = _join([joined, window])
    return joined


def recent_load(windows: Sequence[Window]) -> Window:
    """The load of the last tenth of the steps, or of more where that is too little to judge."""
    return _gather(windows[::-1], windows[-1].last / 10)


def experts_in_use(window: Window) -> np.ndarray:
    """Each layer's effective number of experts, from top_k to all: so many under an even load have its entropy."""
    shares = window.counts / window.counts.sum(1, keepdims=True)
    return np.exp(-(shares * np.log(np.where(shares > 0, shares, 1))).sum(1))


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")


def _judge_routers(windows: Sequence[Window], remedy: str) -> list[str]:
    now = recent_load(windows)
    experts = now.counts.shape[1]
    top_k = now.top_k
    if not is_enough(now) or experts <= top_k:
        return []
    warnings = []
    period = f"steps {now.first:,} to {now.last:,}"
    used = experts_in_use(now)
    spread, at_first = ((x - top_k) / (experts - top_k) for x in (used, experts_in_use(_gather(windows, 0))))
    collapsing = np.flatnonzero((spread < _COLLAPSED) | ((spread < _COLLAPSING) & (spread < at_first / 2)))
    if len(collapsing):
        layers = _some(f"layer {now.layers[i]} uses {used[i]:.1f}" for i in sorted(collapsing, key=lambda i: used[i]))
        warnings.append(
            f"Collapsing router: in {period}, of {experts} experts in effect {layers}. "
            f"Each token takes {top_k}. {remedy}"
        )
    dead = np.argwhere(now.counts < DEAD * now.counts.mean(1, keepdims=True))
    if len(dead):
        names = _some(f"expert {expert} of layer {now.layers[row]}" for row, expert in dead)
        warnings.append(
            f"Dead experts: {len(dead):,} of {now.counts.size:,} got under {DEAD:.1%} of an even share in {period}: "
            f"{names}. {remedy} In a fine-tune, narrow data may be the whole cause."
        )
    return warnings


def _judge_rollouts(run: RunRecord) -> list[str]:
    signal, cut = (run.series(metric)[1][-_RECENT_STEPS:] for metric in ("signal_share", "cut_share"))
    warnings = []
    if len(signal) == _RECENT_STEPS and not signal.any():
        warnings.append(
            f"No signal: in the last {_RECENT_STEPS} steps, all answers to a prompt got the same reward. "
            "Check the reward, and whether the prompts are too easy or too hard."
        )
    if len(cut) == _RECENT_STEPS and cut.mean() > _MOSTLY_CUT:
        warnings.append(
            f"Cut answers: {cut.mean():.0%} of those in the last {_RECENT_STEPS} steps ended at a limit, and were "
            "scored as they stood. Raise --max-new-tokens if they need more room."
        )
    return warnings


def find_warnings(run: RunRecord) -> list[str]:
    cannot_balance = "lora_rank" in run.options or run.is_rl
    remedy = "Lower --learning-rate." if cannot_balance else "Raise --aux-loss-coef, or lower --learning-rate."
    warnings = _judge_routers(run.windows, remedy) if run.windows else []
    steps, norms = run.series("grad_norm")
    bad = steps[~np.isfinite(norms)]
    if len(bad):
        warnings.append(
            f"Gradients were not finite in {len(bad):,} of {len(steps):,} steps, first in step {bad[0]:,.0f}. "
            "Check the weights and the learning rate."
        )
    if run.is_rl:
        warnings += _judge_rollouts(run)
    elif divergence := describe_divergence(*(x.tolist() for x in run.series("loss"))):
        warnings.insert(0, divergence)
    return warnings + run.cuts + run.damage
