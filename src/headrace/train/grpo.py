"""The steps of `--objective grpo`: roll out, score, and update. See docs/rl.md.

Each rank rolls out and scores its share of a step's prompts. All ranks then train on all the groups, as a `Session`
does. A step's samples follow from the seed, the step and the weights, so a checkpoint needs nothing more.
"""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.checkpoint.formats.hf_files import GENERATION_CONFIG, VOCABULARIES
from headrace.checkpoint.write.saver import Saver
from headrace.config import Options
from headrace.data import steps_per_epoch
from headrace.data.environment_prompts import EnvironmentPromptReader
from headrace.data.prompt_rows import PromptRows
from headrace.data.prompts import Prompt
from headrace.engine.fused_step import StepMetrics
from headrace.engine.passes import Passes
from headrace.engine.residence import Residence
from headrace.engine.runner import Timestamp
from headrace.engine.sampler.requests import SamplingParams
from headrace.engine.sampler.sampler import Sampler
from headrace.engine.sampler.sizing import Workload
from headrace.engine.state import TrainState
from headrace.errors import StepDataError, UserError
from headrace.model.decoding import check_last_token, check_rope
from headrace.planner.turn_advice import check_turn_fits
from headrace.planner.turns import workspace_room
from headrace.train.logs.display import Display
from headrace.train.rl.answers import best_and_worst
from headrace.train.rl.environments.actor import Environment, EnvironmentActor
from headrace.train.rl.reference import ReferencePolicy
from headrace.train.rl.rewards import Rewards, TrainerState
from headrace.train.rl.rollouts import Actor, BuiltInSource, Rollout, SingleTurn, TurnSource, share_out
from headrace.train.rl.servers.apis import Api, connect
from headrace.train.rl.servers.handoff import Handoff
from headrace.train.rl.servers.source import ServerSource
from headrace.train.rl.summary import summarise
from headrace.train.rl.updates import Group, Updater, sampled_tokens
from headrace.train.rl.user_code import RolloutError, UserCode, spelled
from headrace.train.run_config import RunConfig, RunData
from headrace.train.sampling import default_stop_ids, derived_seed
from headrace.train.signals import Interrupted, StopRequest
from headrace.train.steps import Advance

_STEPS_WITHOUT_SIGNAL = 10  # in a row, after which the run warns


def _prompts_of(rows: object) -> Sequence[Prompt]:
    return rows.prompts if isinstance(rows, PromptRows) else []


class Task:
    """What an RL run asks of the model, and how it scores the answers. Making it imports the user's code."""

    actor: Actor
    params: SamplingParams

    def __init__(self, options: Options, code: UserCode) -> None:
        self.code = code
        self.rewards = Rewards(options, code)
        self._environment = Environment(options, code) if options.environment else None
        self.tools = self._environment.tools if self._environment else None
        self.server: Api | None = None
        environment = spelled(options.environment) if options.environment else None
        # Files can hold these.
        self.options = replace(options, reward=tuple(map(spelled, options.reward)), environment=environment)

    def bind(self, config: RunConfig, data: RunData, hf_assets: Mapping[str, bytes]) -> None:
        """Joins the task to the model and the data, and refuses what cannot run. No weight is loaded yet."""
        options = config.options
        source = config.source
        prompts = [*_prompts_of(data.rows), *_prompts_of(data.eval_rows)]
        self.rewards.take_columns(prompts, has_environments=self._environment is not None)
        self.actor = plain = SingleTurn(source.tokenizer if source.tokenizer_files.keys() & VOCABULARIES else None)
        stop_ids = default_stop_ids(json.loads(hf_assets[GENERATION_CONFIG]), source)
        if self._environment:
            assert isinstance(data.rows, PromptRows) and isinstance(data.rows.reader, EnvironmentPromptReader)
            self.actor = EnvironmentActor(self._environment, options, data.rows.reader, prompts, plain, config.world)
            stop_ids |= self.actor.stop_ids
        self.params = SamplingParams(
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            top_k=options.top_k,
            stop_ids=stop_ids,
        )
        for length in {len(prompt.ids) for prompt in prompts}:
            check_rope(config.model.spec, length, options.max_new_tokens)
        for prompt in (prompt for prompt in prompts if prompt.images):
            check_last_token(f"The prompt of {prompt.place}", len(prompt.ids), prompt.images)
            if options.sampler_url:
                raise UserError(
                    f"The prompt of {prompt.place} has images, and --sampler-url would send only its ids. "
                    "Leave it out, for the built-in sampler."
                )
        longest = max(prompts, key=lambda prompt: len(prompt.ids))
        if options.sampler_url:
            self.server = connect(options.sampler_url, config.family.model_type)
            self.server.check(self.params, len(longest.ids))
        else:
            self._check_sampler_fits(config, longest)

    def _check_sampler_fits(self, config: RunConfig, longest: Prompt) -> None:
        options = config.options
        shares = share_out(
            [longest] * options.prompts_per_step, options.num_generations, self.params, config.world.size
        )
        room = workspace_room(config.request, config.strategy)
        workload = Workload(shares, config.model, config.dtype, config.device.type, room)
        check_turn_fits(config.request, config.strategy, workload.demand)


@dataclass(frozen=True)
class _RlStepMetrics(StepMetrics):
    committed: int = 0  # of the step's updates

    @property
    def skipped(self) -> bool:
        return not self.committed


class _Scored(NamedTuple):
    """Rollouts with their rewards."""

    groups: list[Group]
    logged: dict[str, list[float]]  # by the rewards
    sampling_seconds: float
    reward_seconds: float


class GrpoSteps:
    """The steps of an RL run. `submit` does all the work, since a step's samples need the last step's weights."""

    runs_ahead = False
    answers: dict[str, Any] | None = None

    def __init__(
        self,
        config: RunConfig,
        data: RunData,
        state: TrainState,
        task: Task,
        reference: ReferencePolicy | None,
        saver: Saver,
        stop_request: StopRequest,
        display: Display,
    ) -> None:
        options = config.options
        passes = Passes(state, config.step_config, config.sharing)
        self.runner = passes.accum_step
        self._config = config
        self._data = data
        self._task = task
        self._stop_request = stop_request
        self._display = display
        self._updater = Updater(options, passes, reference)
        self._source = self._open_source(state, saver)
        self._steps_without_signal = 0

    def _open_source(self, state: TrainState, saver: Saver) -> TurnSource:
        config = self._config
        server = self._task.server
        sampler = config.options.sampler_url or "the built-in sampler"
        self._display.say(f"Answers come from {sampler}")
        if server is None:
            residence = Residence(state, config.request, self.runner)
            return BuiltInSource(Sampler(state, residence, config.options.cuda_graph != "off", keeps_routing=True))
        base = config.source if config.model.lora else None
        handoff = Handoff(server, saver, Path(config.options.output_dir), base, config.world)
        self._task.code.on_exit(handoff.close)
        return ServerSource(server, handoff, config.model.spec)

    def prepare(self, indices: np.ndarray) -> None:
        """Nothing: the first turn and the first pass capture their graphs, in memory that they share."""

    def submit(self, step: int, indices: np.ndarray, learning_rate: float) -> None:
        prompts = _prompts_of(self._data.rows)
        seed = derived_seed(self._config.options.seed, step, 0)
        scored = self._roll_out([prompts[index] for index in indices if index >= 0], seed, step - 1)
        began = time.perf_counter()
        updated = self._updater.update(scored.groups, learning_rate, self._source.check)
        if updated.committed:
            self._source.weights_changed()
        seconds = {"sampling_seconds": scored.sampling_seconds, "reward_seconds": scored.reward_seconds}
        seconds["training_seconds"] = time.perf_counter() - began
        new_tokens = sum(sampled_tokens(rollout) for group in scored.groups for rollout in group)
        metrics = summarise(scored.groups, scored.logged) | updated.metrics | seconds
        metrics["new_tokens_per_s"] = new_tokens / sum(seconds.values())
        self.answers = best_and_worst(scored.groups, step, self._data.steps)
        self._watch_signal(step, metrics["signal_share"])
        self._metrics = _RlStepMetrics(
            loss=metrics.pop("loss"),
            grad_norm=metrics.pop("grad_norm"),
            objective_metrics=metrics,
            aux_loss=0.0,
            mtp_loss=0.0,
            learning_rate=learning_rate,
            tokens=updated.input_tokens,
            computed_tokens=updated.computed_tokens,
            targets=new_tokens,
            context_length=updated.context_length,
            tokens_per_expert=np.zeros(0) if updated.tokens_per_expert is None else updated.tokens_per_expert,
            early=False,
            end=Timestamp(self._config.device),
            committed=updated.committed,
        )

    def finish(self) -> StepMetrics:
        return self._metrics

    def evaluate(self, step: int, advance: Advance) -> tuple[dict[str, float], dict[str, Any] | None]:
        """Rolls the held-out prompts out as a step would. Each evaluation has the same noise, so that they compare."""
        options = self._config.options
        prompts = _prompts_of(self._data.eval_rows)
        groups: list[Group] = []
        logged: dict[str, list[float]] = defaultdict(list)
        for first in range(0, len(prompts), options.prompts_per_step):
            advance(first, len(prompts))
            seed = derived_seed(options.seed, 0, first)
            scored = self._roll_out(prompts[first : first + options.prompts_per_step], seed, step)
            groups += [[_without_tensors(rollout) for rollout in group] for group in scored.groups]
            for name, values in scored.logged.items():
                logged[name] += values
        return {f"eval_{name}": value for name, value in summarise(groups, logged).items()}, None

    def _roll_out(self, prompts: Sequence[Prompt], seed: int, finished: int) -> _Scored:
        """The scored groups of all ranks, after so many `finished` steps. If one rank's fail, all ranks raise."""
        task = self._task
        world = self._config.world
        size = self._config.options.num_generations
        shares = share_out(prompts, size, replace(task.params, seed=seed), world.size)
        began = time.perf_counter()
        own: _Scored | str
        cause = None
        try:
            rollouts = task.actor.roll_out(self._source, shares, world.rank, prompts)
            sampled = time.perf_counter()
            logged = task.rewards.score(rollouts, self._trainer_state(finished))
            rollouts = [rollout.for_other_ranks() for rollout in rollouts]
            groups: list[Group] = [rollouts[first : first + size] for first in range(0, len(rollouts), size)]
            own = _Scored(groups, logged, sampled - began, time.perf_counter() - sampled)
        except StepDataError as error:  # Besides a rollout's own, that of an image which has changed.
            own = str(error)
            cause = error.__cause__
        everyone = world.all_gather_object(own)
        stop_signal = world.all_reduce_max(self._stop_request.signal)
        if stop_signal:  # A reward whose subprocess got it too would score a right answer as wrong.
            raise Interrupted(stop_signal)
        for theirs in everyone:
            if isinstance(theirs, str):
                raise RolloutError(theirs) from cause
        all_logged: dict[str, list[float]] = defaultdict(list)
        for name, values in (item for theirs in everyone for item in theirs.logged.items()):
            all_logged[name] += values
        groups = [
            [rollout.with_record(prompt) for rollout in everyone[index % world.size].groups[index // world.size]]
            for index, prompt in enumerate(prompts)
        ]
        reward_seconds = max(theirs.reward_seconds for theirs in everyone)
        return _Scored(groups, all_logged, max(time.perf_counter() - began - reward_seconds, 0), reward_seconds)

    def _trainer_state(self, finished: int) -> TrainerState:
        world = self._config.world
        per_epoch = steps_per_epoch(len(self._data.rows), self._config.options.prompts_per_step)
        return TrainerState(
            epoch=finished / per_epoch,
            global_step=finished,
            max_steps=self._data.steps,
            num_train_epochs=-(-self._data.steps // per_epoch),
            is_local_process_zero=world.local_rank == 0,
            is_world_process_zero=world.rank == 0,
        )

    def _watch_signal(self, step: int, signal_share: float) -> None:
        """Warns once in each long stretch without a signal, and at the end of a run that has been one stretch."""
        self._steps_without_signal = 0 if signal_share else self._steps_without_signal + 1
        if self._steps_without_signal == min(_STEPS_WITHOUT_SIGNAL, self._data.steps):
            self._display.warn(
                f"No group has had a signal since step {step - self._steps_without_signal}: all answers to a prompt "
                "got the same reward, so they teach nothing. Check the reward. If it is right, give easier or harder "
                "prompts, or a larger --num-generations, --max-new-tokens or --temperature."
            )


def _without_tensors(rollout: Rollout) -> Rollout:
    """The rollout without its routing and log-probabilities, which a large evaluation could not hold."""
    return replace(rollout, examples=[{"labels": example["labels"]} for example in rollout.examples])
