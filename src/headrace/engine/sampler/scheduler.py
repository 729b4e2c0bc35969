"""Continuous batching (Orca; Yu et al., 2022): which answer has which slot and pages in each decode step.

It is plain Python, and runs one step ahead of the results, so that the GPU never waits for it. An answer that stops
therefore takes one step too many, whose token is dropped.

All of a prompt but its last token is prefilled, once for all its answers. They share its pages, and copy the last one
before they write to it. If pages run out, the youngest answer is preempted, and later recomputed from its tokens.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace.engine.sampler.pages import PagePool
from headrace.engine.sampler.requests import Answer, Request

ON_DEVICE = -1  # It stands for the token that the slot drew in the step before, which the host has not seen yet.
PARKING_SLOTS = 1  # The cache has it after the others. A prompt is parked there while some of its answers wait.
# A prefill reads every weight, however few its tokens, so it waits until this share of the slots is free.
_REFILL_SHARE = 1 / 8


class Prefill(NamedTuple):
    """All of an answer's ids but the last, to be written to a slot and its pages."""

    answer: Answer
    ids: list[int]
    slot: int
    pages: list[int]


class Copy(NamedTuple):
    source: int
    target: int


class Decode(NamedTuple):
    """One slot's input to a decode step."""

    answer: Answer
    slot: int
    token: int
    position: int  # of that token
    pages: list[int]


@dataclass
class Work:
    """One step's work for the device, in the order in which it must be done."""

    early_forks: list[Copy] = field(default_factory=list)  # of slots, from a prompt that an earlier step parked
    prefills: list[Prefill] = field(default_factory=list)
    forks: list[Copy] = field(default_factory=list)  # of slots
    page_copies: list[Copy] = field(default_factory=list)
    decodes: list[Decode] = field(default_factory=list)


@dataclass(eq=False)
class _Running:
    slot: int
    pages: list[int]
    position: int  # of the token that it is fed next
    token: int


def fewest_pages(longest: int, page_size: int) -> int:
    """The pages with which every answer ends: those of the longest sequence, and one that it copies."""
    return -(-longest // page_size) + 1


def most_pages(requests: Sequence[Request], slots: int, page_size: int) -> int:
    """The pages with which no answer ever waits for any."""
    longest = max(request.longest for request in requests)
    every_answer = sum(
        -(-len(x.ids) // page_size) + len(x.numbers) * _own_pages(x, len(x.ids) - 1, page_size) for x in requests
    )
    every_slot = (slots + PARKING_SLOTS) * -(-longest // page_size)
    return max(fewest_pages(longest, page_size), min(every_answer, every_slot))


def _own_pages(request: Request, position: int, page_size: int) -> int:
    """The pages that an answer may write from `position` on. Its last token is never fed."""
    return (request.longest - 2) // page_size - position // page_size + 1


class Scheduler:
    """The queue of waiting answers, and the slots and pages of the running ones."""

    def __init__(self, slots: int, pool: PagePool) -> None:
        self.slots = slots
        self.pool = pool
        self.preemptions = 0
        self._free_slots = list(reversed(range(slots)))
        self._waiting: deque[list[Answer]] = deque()  # The answers in each list have the same ids.
        self._waiting_answers = 0
        self._running: dict[Answer, _Running] = {}  # oldest first
        self._parked: list[int] | None = None  # the pages of the first waiting answers' prompt

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> list[Answer]:
        """Queues a request, at any time, and returns its answers, which are empty so far."""
        if self.pool.pages < fewest_pages(request.longest, self.pool.page_size):
            raise AssertionError("The cache cannot hold this request.")
        answers = [Answer(request, number) for number in request.numbers]
        self._waiting.append(list(answers))
        self._waiting_answers += len(answers)
        return answers

    def schedule(self) -> Work:
        """The next step's work. The results of all steps but the last must have been received."""
        work = Work()
        preemptions = self.preemptions
        for answer in list(self._running):
            self._grow(answer, work)
        if self.preemptions == preemptions:  # A preempted answer's last token is still on its way.
            self._admit(work)
        for answer, running in list(self._running.items()):
            work.decodes.append(Decode(answer, running.slot, running.token, running.position, running.pages))
            running.token = ON_DEVICE
            running.position += 1
            if running.position == answer.request.longest - 1:
                self._release(answer)
        return work

    def receive(self, answer: Answer, token: int, logprob: float, routing: np.ndarray | None) -> None:
        """Takes the result of one of a step's `decodes`, for an answer that has not finished."""
        answer.append(token, logprob, routing)
        if answer.finish_reason and answer in self._running:
            self._release(answer)
        elif answer.finish_reason and self.preemptions and [answer] in self._waiting:
            self._waiting.remove([answer])
            self._waiting_answers -= 1

    def _release(self, answer: Answer) -> None:
        running = self._running.pop(answer)
        self.pool.release(running.pages)
        self._free_slots.append(running.slot)

    def _grow(self, answer: Answer, work: Work) -> None:
        """Gives a running answer a page of its own for its next token, unless it is preempted for lack of one."""
        while running := self._running.get(answer):
            index = running.position // self.pool.page_size
            if index < len(running.pages) and not self.pool.is_shared(running.pages[index]):
                return
            if not self.pool.free:
                self._preempt()
            elif index == len(running.pages):
                running.pages.append(self.pool.allocate())
            else:
                shared = running.pages[index]
                running.pages[index] = self.pool.allocate()
                self.pool.release([shared])
                work.page_copies.append(Copy(shared, running.pages[index]))

    def _preempt(self) -> None:
        """Takes the pages of the parked prompt, or else of the youngest answer, which goes to the head of the queue."""
        self.preemptions += 1
        if self._parked is not None:
            self.pool.release(self._parked)
            self._parked = None
            return
        youngest = next(reversed(self._running))
        self._release(youngest)
        self._waiting.appendleft([youngest])
        self._waiting_answers += 1

    def _admit(self, work: Work) -> None:
        """Starts waiting answers in their order, for as long as there are slots and pages."""
        prefills = len(self._free_slots) >= min(self.slots * _REFILL_SHARE, self._waiting_answers)
        while self._waiting and self._free_slots and (prefills or self._parked is not None):
            group = self._waiting[0]
            count = self._room_for(group)
            if not count:
                return
            starts_all = count == len(group)
            self._start(group, count, work)
            if not starts_all:
                return
            self._waiting.popleft()

    def _room_for(self, group: list[Answer]) -> int:
        """The number of a group's answers that can start. Each answer that will need another page is left one."""
        page_size = self.pool.page_size
        context = len(group[0].ids) - 1
        shared = self.pool.pages_for(context) if self._parked is None else 0
        spare = sum(_own_pages(x.request, own.position, page_size) > 1 for x, own in self._running.items())
        each = min(_own_pages(group[0].request, context, page_size), 2)
        room = max((self.pool.free - shared - spare) // each, 0 if self._running else 1)
        return min(room, len(group), len(self._free_slots))

    def _start(self, group: list[Answer], count: int, work: Work) -> None:
        """Takes the first `count` answers out of `group` and starts them. If some are left, their prompt is parked."""
        *context, last = group[0].ids
        slots = [self._free_slots.pop() for _ in range(count)]
        if self._parked is None:
            source = slots[0] if count == len(group) else self.slots
            pages = [self.pool.allocate() for _ in range(self.pool.pages_for(len(context)))]
            work.prefills.append(Prefill(group[0], context, source, pages))
            work.forks += [Copy(source, slot) for slot in slots if slot != source]
        else:
            pages = self._parked
            work.early_forks += [Copy(self.slots, slot) for slot in slots]
        started = [group.pop(0) for _ in slots]
        self._waiting_answers -= count
        for answer, slot in zip(started, slots, strict=True):
            self._running[answer] = _Running(slot, self.pool.share(pages), len(context), last)
        self._parked = pages if group else None
        if not group:
            self.pool.release(pages)
        for answer in started:
            self._grow(answer, work)
