"""The training half of an RL step: from scored groups of rollouts to the optimizer's updates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from headrace.config import Options
from headrace.data import IGNORE
from headrace.engine.examples import Packed
from headrace.engine.passes import Added, Passes
from headrace.model.parts.router import REPLAY
from headrace.train.rl.losses import RlLoss, group_advantages
from headrace.train.rl.reference import ReferencePolicy
from headrace.train.rl.rollouts import Rollout

Group = Sequence[Rollout]  # of one prompt


@dataclass(kw_only=True)
class Updated:
    """The result of a step's updates. The defaults are those of a step that had nothing to compute."""

    metrics: dict[str, float] = field(default_factory=lambda: {"loss": 0.0, "grad_norm": 0.0})  # means over them
    committed: int = 0  # the updates whose gradients were finite
    input_tokens: int = 0
    computed_tokens: int = 0
    context_length: float = 1.0
    tokens_per_expert: np.ndarray | None = None


def has_signal(group: Group) -> bool:
    """True if the rewards of a group differ. Otherwise all its advantages are 0."""
    return len({rollout.reward for rollout in group} - {None}) > 1


def sampled_tokens(rollout: Rollout) -> int:
    return sum(int(np.count_nonzero(np.asarray(x["labels"]) != IGNORE)) for x in rollout.examples)


class _Targets:
    """Maps between the tokens of packed examples, and one vector with an entry for each target."""

    def __init__(self, packed: Packed) -> None:
        self._lengths = [len(x) for x in packed.documents]
        self._is_target = torch.from_numpy(np.concatenate([x.labels != IGNORE for x in packed.documents]))

    def gather(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values))[self._is_target].double()

    def repeat(self, values: Tensor) -> Tensor:
        """One value for each example, for each of its targets."""
        return values.repeat_interleave(torch.tensor(self._lengths))[self._is_target]

    def column(self, values: Tensor) -> list[np.ndarray | None]:
        """The values by example, and by the position that predicts. No example's first token is a target."""
        spread = torch.zeros(len(self._is_target)).masked_scatter(self._is_target, values.float()).roll(-1)
        return [part.numpy() for part in spread.split(self._lengths)]


class Updater:
    """Trains on groups of rollouts. Collective: all ranks give the same."""

    def __init__(self, options: Options, passes: Passes, reference: ReferencePolicy | None) -> None:
        self._options = options
        self._passes = passes
        self._reference = reference

    def update(self, groups: Sequence[Group], learning_rate: float, check: Callable[[float], None]) -> Updated:
        """Takes --updates-per-rollout optimizer steps. `check` gets `sampler_kl` before the first."""
        options = self._options
        computed = [group for group in groups if options.kl_coef or has_signal(group)]
        if not computed:
            return Updated()
        step = self._passes.accum_step
        packed = self._passes.pack([x for group in computed for rollout in group for x in rollout.examples])
        targets = _Targets(packed)
        loss = self._loss(groups, computed, packed, targets)
        lengths = np.array([len(x) for x in packed.documents], np.float64)
        result = Updated(metrics={}, context_length=float(lengths @ lengths / lengths.sum()))
        each: list[dict[str, float]] = []
        old = None
        for _ in range(options.updates_per_rollout):
            added = self._add_gradient(packed, targets, loss, old)
            logprobs = targets.gather(added.logprobs)
            metrics = loss.metrics(logprobs, old)
            if old is None:
                old = logprobs
                result.metrics["sampler_kl"] = loss.sampler_kl(logprobs)
                result.tokens_per_expert = step.tokens_per_expert.numpy().copy()
                check(result.metrics["sampler_kl"])
            each.append(metrics | {"grad_norm": step.update(learning_rate)})
            result.committed += math.isfinite(each[-1]["grad_norm"])
            result.input_tokens += added.input_tokens
            result.computed_tokens += added.computed_tokens
        result.metrics |= {name: sum(metrics[name] for metrics in each) / len(each) for name in each[0]}
        return result

    def _loss(self, groups: Sequence[Group], computed: Sequence[Group], packed: Packed, targets: _Targets) -> RlLoss:
        options = self._options
        scales = options.rl_loss != "dr_grpo"
        advantages = [x for group in computed for x in group_advantages([own.reward for own in group], scales)]
        rollouts = [rollout for group in computed for rollout in group]
        numbers = targets.repeat(torch.tensor([number for number, x in enumerate(rollouts) for _ in x.examples]))
        return RlLoss(
            kind=options.rl_loss,
            advantages=torch.tensor(advantages, dtype=torch.float64)[numbers],
            rollouts=numbers,
            sampled=targets.gather([x["old_logprobs"] for x in packed.examples]),
            all_rollouts=sum(map(len, groups)),
            all_tokens=sum(sampled_tokens(rollout) for group in groups for rollout in group),
            max_new_tokens=options.max_new_tokens,
            kl_coef=options.kl_coef,
            reference=self._reference_logprobs(packed, targets),
        )

    def _reference_logprobs(self, packed: Packed, targets: _Targets) -> Tensor | None:
        if self._reference is None:
            return None
        if REPLAY in packed.columns:  # The reference chooses its own experts.
            packed = self._passes.pack([{**example, REPLAY: None} for example in packed.examples])
        with self._reference.in_place():
            return targets.gather(self._passes.score(packed)[0])

    def _add_gradient(self, packed: Packed, targets: _Targets, loss: RlLoss, old: Tensor | None) -> Added:
        if loss.needs_logprobs:
            columns = loss.weight_columns(targets.gather(self._passes.score(packed)[0]), old)
        else:
            columns = loss.ratio_columns(old)
        own = packed.columns
        packed.columns = own | {name: targets.column(values) for name, values in columns.items()}
        added = self._passes.add(packed)
        packed.columns = own
        return added
