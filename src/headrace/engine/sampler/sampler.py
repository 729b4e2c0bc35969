"""The sampler: it takes its turn in the trainer's memory, and there joins the scheduler to the model runner."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from headrace.engine.residence import Residence, Resident
from headrace.engine.sampler.pages import PagePool
from headrace.engine.sampler.requests import Answer, Request
from headrace.engine.sampler.runner import ModelRunner, StepResults
from headrace.engine.sampler.scheduler import Scheduler
from headrace.engine.sampler.sizing import SamplerShape, Workload
from headrace.engine.state import TrainState
from headrace.errors import UserError
from headrace.runtime.distributed.watchdog import Heartbeat

# Destroying a graph frees its stream's cuBLAS workspace (pytorch/pytorch#193402), so a stream has one graph at a time.
# torch hands out the same 32 streams of each priority in turn, and training takes those of 0 and -1.
_STREAM_PRIORITY = -2


class Decoding:
    """The decode loop of one turn. Requests may be added between any two steps."""

    def __init__(self, runner: ModelRunner, prefill_tokens: int, heartbeat: Heartbeat) -> None:
        shape = runner.shape
        self.runner = runner
        self.scheduler = Scheduler(shape.slots, PagePool(shape.pages, shape.layout.page_size))
        self._prefill_tokens = prefill_tokens
        self._heartbeat = heartbeat
        self._in_flight: StepResults | None = None

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or self._in_flight is not None

    def add(self, request: Request) -> list[Answer]:
        """Queues a request that is no longer than those which the turn was sized for. Steps fill in its answers."""
        if request.longest > self.runner.shape.layout.max_length:
            raise AssertionError("The turn was sized for shorter requests.")
        return self.scheduler.add(request)

    def step(self) -> list[Answer]:
        """Queues a step, then waits for the one before it, and returns the answers to which that one added a token."""
        with self._heartbeat.step(self.runner.device):
            earlier = self._in_flight
            work = self.scheduler.schedule()
            self._in_flight = self.runner.submit(work, self._prefill_tokens) if work.decodes else None
            return self._receive(earlier) if earlier else []

    def _receive(self, results: StepResults) -> list[Answer]:
        results.done.wait()
        # These are copies, so that an answer holds no pinned memory.
        for request, prompt_routing in results.prompts:
            request.routing = prompt_routing.numpy().copy()
        routing = None if results.routing is None else results.routing.numpy().copy()
        tokens = results.tokens.tolist()
        logprobs = results.logprobs.tolist()
        grown = [(x.answer, x.slot) for x in results.decodes if not x.answer.finish_reason]
        for answer, slot in grown:
            if not math.isfinite(logprobs[slot]):
                raise UserError("The model's logits are not finite. Check its weights for NaN and infinity.")
            self.scheduler.receive(answer, tokens[slot], logprobs[slot], None if routing is None else routing[slot])
        return [answer for answer, _ in grown]


class Sampler:
    """The sampler of a loaded state. It keeps its CUDA graph for as long as the turns have the same shape."""

    def __init__(self, state: TrainState, residence: Residence, graphed: bool, keeps_routing: bool) -> None:
        self._state = state
        self._residence = residence
        self._keeps_routing = keeps_routing
        self._stream = torch.cuda.Stream(state.storage.device, _STREAM_PRIORITY) if graphed else None
        self._runner: ModelRunner | None = None

    @contextmanager
    def turn(self, shares: Sequence[Sequence[Request]]) -> Iterator[Decoding]:
        """Yields an empty decode loop with room for any one of `shares`. Collective: all ranks give the same."""
        state = self._state
        room = self._residence.workspace_room
        workload = Workload(shares, state.model, state.storage.dtypes["value"], state.storage.device.type, room)
        with self._residence.turn(workload.demand) as resident:
            runner = self._runner_for(resident, workload.shape_within([len(piece) for piece in resident.memory]))
            yield Decoding(runner, workload.prefill_tokens, state.world.heartbeat)

    def _runner_for(self, resident: Resident, shape: SamplerShape) -> ModelRunner:
        tower = self._state.tower if self._state.tower and self._state.tower.is_loaded else None
        runner = self._runner
        if runner is None or runner.resident is not resident or runner.shape != shape or runner.tower is not tower:
            if runner:
                runner.close()  # The new graph needs the old one's memory, and its stream.
            self._runner = runner = None
            runner = ModelRunner(self._state.model, resident, shape, self._keeps_routing, tower)
            if self._stream:
                with self._state.world.heartbeat.step(runner.device):
                    runner.capture(self._stream)
            self._runner = runner
        return runner

    def sample(self, requests: Sequence[Request]) -> dict[int, list[Answer]]:
        """The answers to this rank's share of the requests, by their index. Collective: all ranks give the same."""
        world = self._state.world
        shares = [requests[rank :: world.size] for rank in range(world.size)]
        with self.turn(shares) as decoding:
            answers = {request.index: decoding.add(request) for request in shares[world.rank]}
            while decoding.busy:
                decoding.step()
        return answers
