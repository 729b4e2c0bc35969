"""A server as the source of turns. Each answer is a request of its own, so none waits for another."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import xxhash

from headrace.base.threads import DaemonThreads
from headrace.engine.sampler.requests import Answer, Request
from headrace.model.spec import Spec
from headrace.train.rl.servers.apis import Api, Reply
from headrace.train.rl.servers.handoff import Handoff
from headrace.train.rl.user_code import RolloutError

# `sampler_kl` may pass the first limit in a few steps in a row, since one rare token can take it there.
USUAL_KL = 0.02
MOST_KL = 0.2
_STEPS_OVER_USUAL = 3
_MOST_REQUESTS = 256  # of one rank at a time
_POLL_SECONDS = 0.02


class ServerTurns:
    """The requests that a server is answering."""

    def __init__(self, api: Api, spec: Spec, threads: DaemonThreads) -> None:
        self._api = api
        self._spec = spec
        self._threads = threads
        self._pending: dict[Future[Reply], Answer] = {}

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def add(self, request: Request) -> list[Answer]:
        # The server routes the prompt anew for each answer, so each has its own copy of the request.
        answers = [Answer(replace(request), number) for number in request.numbers]
        for answer in answers:
            key = f"{request.params.seed} {request.index} {answer.number} {len(request.ids)}"
            params = replace(request.params, seed=xxhash.xxh3_64_intdigest(key.encode()) >> 33)
            self._pending[self._threads.submit(self._api.answer, request.ids, params)] = answer
        return answers

    def step(self) -> list[Answer]:
        """Waits a moment, and returns the answers that have come."""
        done = wait(self._pending, _POLL_SECONDS, FIRST_COMPLETED).done
        return [self._filled(self._pending.pop(future), future.result()) for future in done]

    def _filled(self, answer: Answer, reply: Reply) -> Answer:
        fault = self._fault(reply, answer.request.params.max_new_tokens)
        if fault:
            raise RolloutError(
                f"The server at {self._api.client.url} gave an answer with {fault}. Check its log, and that it serves "
                "this run's model."
            )
        answer.tokens = reply.tokens
        answer.logprobs = reply.logprobs
        answer.finish_reason = "stop" if reply.finish_reason == "stop" else "length"
        if reply.routing is not None and self._spec.routers:
            routing = self._routing(reply.routing, len(answer.ids) - 1)
            prefilled = len(answer.request.ids) - 1
            answer.request.routing = routing[:prefilled]
            answer.routing = list(routing[prefilled:])
        return answer

    def _fault(self, reply: Reply, most_tokens: int) -> str | None:
        if reply.finish_reason not in ("stop", "length"):
            return f"the finish reason {self._api.client.quote(str(reply.finish_reason))}"
        if not 0 < len(reply.tokens) == len(reply.logprobs) <= most_tokens:
            return f"{len(reply.tokens)} of at most {most_tokens} tokens, and {len(reply.logprobs)} log-probabilities"
        if not all(0 <= token < self._spec.vocab_size for token in reply.tokens):
            return "an id outside the model's vocabulary"
        return None if np.isfinite(reply.logprobs).all() else "a log-probability that is not finite"

    def _routing(self, flat: np.ndarray, tokens: int) -> np.ndarray:
        """The experts in the layers that have any. A server lists the dense layers too."""
        spec = self._spec
        if flat.size == tokens * spec.layers * spec.top_k:
            routing = flat.reshape(tokens, spec.layers, spec.top_k)[:, list(spec.routers)].astype(np.int16)
            if routing.min() >= 0 and routing.max() < spec.experts and np.diff(np.sort(routing)).all():
                return routing
        raise RolloutError(
            f"The server at {self._api.client.url} gave routed experts that do not fit this model. "
            "Start it without --enable-return-routed-experts."
        )


class ServerSource:
    """The source of turns with --sampler-url. The server gets new weights before the first turn that needs them."""

    def __init__(self, api: Api, handoff: Handoff, spec: Spec) -> None:
        self._api = api
        self._handoff = handoff
        self._spec = spec
        self._is_stale = True
        self._steps_over_usual = 0

    @contextmanager
    def open(self, shares: Sequence[Sequence[Request]]) -> Iterator[ServerTurns]:
        if self._is_stale:
            self._handoff.send()
            self._is_stale = False
        with DaemonThreads(_MOST_REQUESTS, "headrace request") as threads:
            yield ServerTurns(self._api, self._spec, threads)

    def weights_changed(self) -> None:
        self._is_stale = True

    def check(self, sampler_kl: float) -> None:
        self._steps_over_usual = self._steps_over_usual + 1 if sampler_kl > USUAL_KL else 0
        if sampler_kl > MOST_KL or self._steps_over_usual >= _STEPS_OVER_USUAL:
            raise RolloutError(
                f"sampler_kl is {sampler_kl:.3g}, and rounding explains less than {USUAL_KL}. The server at "
                f"{self._api.client.url} has stale or other weights. Give it this run's model in the same format, "
                "with the flags that `headrace convert` prints for an adapter, and let it serve this run alone."
            )
