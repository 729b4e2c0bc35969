"""The changes of options that would speed a run most. Each is planned and simulated as the run itself is."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import nlargest

from headrace.cli.commands.plan.forecast import Forecast, plan_request, step_tokens
from headrace.config.checks import check_batch
from headrace.errors import UserError
from headrace.planner.advice import Change, nvfp4_hint, spell
from headrace.planner.mesh_search import Choice, choose, choose_on, has_choice
from headrace.runtime.streams import gc_paused

_MOST_NAMED = 2
_LEAST_GAIN = 1.05  # The simulation is no more accurate.
_LEAST_STEPS = 100  # that a larger batch must leave, in the run and in an epoch
_MOST_STEP_TOKENS = 1 << 22  # Even pretraining seldom takes more.
_MUCH_WAITING = 0.1  # of a step, from which on another mesh may gain much
_TRAFFIC_OPTIONS = {"global_batch_size", "optimizer_state", "exchange"}
_AXES = ("gtp", "ep", "egtp")


@dataclass(frozen=True)
class Speedup:
    """A change, and the run that follows it."""

    change: Change  # None leaves an option out.
    flags: str
    effect: str | None  # on the result, beyond rounding
    tokens_per_s: float
    run_s: float | None


def _free_changes(forecast: Forecast) -> Iterator[Change]:
    """The changes that leave the result as it is: giving the planner its way, and sending only real tokens."""
    options = forecast.options
    for names in (("micro_batch_size",), ("recompute",), ("offload",), _AXES):
        given = [name for name in names if getattr(options, name) is not None]
        if given:
            yield dict.fromkeys(given)
    if forecast.strategy.mesh.ep > 1 and options.exchange == "collective":
        yield {"exchange": "peer"}


def _larger_batch(forecast: Forecast) -> int | None:
    """Four times the batch, or else twice, where that makes the run shorter and leaves it enough steps."""
    options = forecast.options
    if options.max_steps:
        return None
    for factor in (4, 2):
        larger = replace(options, global_batch_size=factor * options.batch_sequences)
        in_an_epoch = len(forecast.data.rows) // larger.batch_sequences if forecast.data else None
        counts = [forecast.steps(larger), in_an_epoch]
        if step_tokens(larger) <= _MOST_STEP_TOKENS and all(x is None or x >= _LEAST_STEPS for x in counts):
            return larger.batch_sequences
    return None


def _costly_changes(forecast: Forecast) -> Iterator[tuple[Change, str]]:
    """The changes that alter the result, each with the way in which it does."""
    options = forecast.options
    streams_state = bool(forecast.strategy.placement.state)
    if options.optimizer_state == "fp32" and not options.lora_rank:
        yield {"optimizer_state": "bf16"}, "the optimizer keeps no fp32 master weights, and rounds stochastically"
    elif options.optimizer_state == "bf16" and streams_state:
        yield {"optimizer_state": "8bit"}, "the optimizer's moments have 8 bits"
    if streams_state and not options.early_update:
        yield {"early_update": True, "max_grad_norm": 0}, "gradients are not clipped, and no step is skipped as a whole"
    if batch := _larger_batch(forecast):
        yield {"global_batch_size": batch}, "there are fewer and larger steps, which may need another learning rate"
    if options.matmul == "bf16" and options.dtype == "bfloat16":
        yield {"matmul": "fp8"}, "the layers multiply in 8 bits"
    if nvfp4_hint(forecast.request, forecast.strategy):
        yield {"weight_format": "nvfp4"}, "the frozen experts are rounded to 4.5 bits"


def _tokens_per_s(choice: Choice) -> float:
    return step_tokens(choice.request.options) / choice.seconds


def _needs_mesh_search(forecast: Forecast, change: Change) -> bool:
    """Whether the change's gain may show only on another mesh."""
    waits = forecast.simulation.exposed > _MUCH_WAITING * forecast.simulation.step
    return not change.keys().isdisjoint({*_AXES, *(_TRAFFIC_OPTIONS if waits else ())})


class _Trial:
    """A change that is being tried. A search of meshes is slow, so most get their first look on the run's own mesh."""

    def __init__(self, forecast: Forecast, change: Change, effect: str | None) -> None:
        options = replace(forecast.options, **change)
        check_batch(options)
        self.forecast = forecast
        self.change = change
        self.effect = effect
        self.request = plan_request(options, forecast.request.spec, forecast.bare_machine, forecast.request.forks)
        self.is_final = _needs_mesh_search(forecast, change) or not has_choice(self.request)
        if self.is_final:
            self.choice = choose(self.request)
        else:
            mesh = replace(forecast.strategy.mesh, exchange=self.request.mesh.exchange)
            self.choice = choose_on(self.request, mesh, to_beat=step_tokens(options) / forecast.tokens_per_s)

    def speedup(self) -> Speedup:
        """The change with the figures that `plan` gives once it is followed."""
        choice = self.choice if self.is_final else choose(self.request)
        steps = self.forecast.steps(self.request.options)
        flags = spell(self.change, self.forecast.options)
        return Speedup(self.change, flags, self.effect, _tokens_per_s(choice), steps and steps * choice.seconds)


@gc_paused()
def find_speedups(forecast: Forecast) -> list[Speedup]:
    """The one or two changes that gain most, each taken alone. A run that does not fit has its remedies instead."""
    if forecast.obstacle or forecast.rl:  # RL's time is mostly sampling, which the trials know nothing of.
        return []
    trials = []
    for change, effect in [*((change, None) for change in _free_changes(forecast)), *_costly_changes(forecast)]:
        with suppress(UserError):  # The change does not suit this model, GPU or run.
            trials.append(_Trial(forecast, change, effect))
    least = _LEAST_GAIN * forecast.tokens_per_s
    best = nlargest(_MOST_NAMED, trials, key=lambda trial: _tokens_per_s(trial.choice))
    speedups = [trial.speedup() for trial in best if _tokens_per_s(trial.choice) >= least]
    return sorted(speedups, key=lambda speedup: speedup.tokens_per_s, reverse=True)
