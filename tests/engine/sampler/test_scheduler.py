"""The scheduler alone, against a toy device whose pages and slots hold the tokens themselves."""

import random
import zlib

import pytest

from headrace.engine.sampler.pages import PagePool
from headrace.engine.sampler.requests import Request, SamplingParams
from headrace.engine.sampler.scheduler import ON_DEVICE, Scheduler, fewest_pages, most_pages

STOP = 0


def next_token(ids, request, number):
    return zlib.crc32(repr((ids, request.index, number)).encode()) % 12


def alone(request, number):
    ids = list(request.ids)
    while len(ids) < request.longest:
        ids.append(next_token(ids, request, number))
        if ids[-1] in request.params.stop_ids:
            break
    return ids


class ToyDevice:
    def __init__(self, slots, pool):
        self.page_size = pool.page_size
        self.pages = [[None] * pool.page_size for _ in range(pool.pages)]
        self.states = [None] * (slots + 1)
        self.drawn = [None] * slots
        self.prefilled = []
        self.prefill_calls = 0
        self.steps = 0

    def write(self, pages, position, token):
        self.pages[pages[position // self.page_size]][position % self.page_size] = token

    def fork(self, copies):
        for source, target in copies:
            self.states[target] = list(self.states[source])

    def run(self, work):
        self.steps += 1
        self.fork(work.early_forks)
        self.prefill_calls += bool(work.prefills)
        for answer, ids, slot, pages in work.prefills:
            self.prefilled.append(answer.request.index)
            self.states[slot] = list(ids)
            for position, token in enumerate(ids):
                self.write(pages, position, token)
        self.fork(work.forks)
        for source, target in work.page_copies:
            self.pages[target] = list(self.pages[source])
        assert len({x.slot for x in work.decodes}) == len(work.decodes)
        for _, slot, token, position, pages in work.decodes:
            self.states[slot].append(self.drawn[slot] if token == ON_DEVICE else token)
            self.write(pages, position, self.states[slot][-1])
        for answer, slot, _, position, pages in work.decodes:
            assert [token for page in pages for token in self.pages[page]][: position + 1] == self.states[slot]
            self.drawn[slot] = next_token(self.states[slot], answer.request, answer.number)
        return [(x.answer, self.drawn[x.slot]) for x in work.decodes]


def run(requests, slots, pages, page_size, late=()):
    """Results arrive a step late, as on a GPU. One of the `late` requests is added after each step."""
    scheduler = Scheduler(slots, PagePool(pages, page_size))
    device = ToyDevice(slots, scheduler.pool)
    answers = [answer for request in requests for answer in scheduler.add(request)]
    late, results = list(late), []
    while scheduler.busy or results:
        earlier, results = results, device.run(scheduler.schedule())
        for answer, token in earlier:
            if not answer.finish_reason:
                scheduler.receive(answer, token, 0.0, None)
        answers += scheduler.add(late.pop()) if late else []
        assert device.steps < 5000
    assert [x.ids for x in answers] == [alone(x.request, x.number) for x in answers]
    assert all(x.finish_reason == ("stop" if x.tokens[-1] in x.request.params.stop_ids else "length") for x in answers)
    assert scheduler.pool.free == pages
    return scheduler, device


def random_requests(rng):
    requests = []
    for index in range(rng.randint(1, 8)):
        stop_ids = frozenset(rng.choice([(), (STOP,)]))
        params = SamplingParams(max_new_tokens=rng.randint(1, 20), temperature=1, stop_ids=stop_ids)
        requests.append(Request(rng.choices(range(12), k=rng.randint(1, 14)), index, range(rng.randint(1, 6)), params))
    return requests


@pytest.mark.parametrize("cases", [300, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_no_answer_is_cut_lost_or_mixed_up_however_few_the_slots_and_pages(cases):
    preempted = 0
    for seed in range(cases):
        rng = random.Random(seed)
        requests, page_size = random_requests(rng), rng.choice([1, 2, 4, 16])
        pages = fewest_pages(max(x.longest for x in requests), page_size) + rng.choice([0, 1, 3, 10])
        first = rng.randint(1, len(requests))
        scheduler, _ = run(requests[:first], rng.randint(1, 20), pages, page_size, requests[first:])
        preempted += scheduler.preemptions > 0
    assert preempted > cases / 5


def test_with_enough_pages_a_prompt_is_prefilled_once_and_no_answer_waits_for_pages():
    for seed in range(150):
        rng = random.Random(seed)
        requests, page_size, slots = random_requests(rng), rng.choice([1, 4, 16]), rng.randint(1, 20)
        scheduler, device = run(requests, slots, most_pages(requests, slots, page_size), page_size)
        assert (scheduler.preemptions, device.prefilled) == (0, list(range(len(requests))))
        assert device.steps == run(requests, slots, 1000, page_size)[1].steps


def test_the_answers_of_a_prompt_store_it_once():
    request = Request([1] * 41, 0, range(8), SamplingParams(max_new_tokens=4, temperature=1))
    scheduler, device = run([request], slots=8, pages=10 + 8, page_size=4)
    assert (scheduler.preemptions, device.steps) == (0, 4 + 1)


def test_finished_answers_make_room_and_prefills_are_batched():
    params = SamplingParams(max_new_tokens=100, temperature=1, stop_ids=frozenset([STOP]))
    requests = [Request([1, 2, 3], index, range(1), params) for index in range(1000)]
    _, device = run(requests, slots=64, pages=1000, page_size=16)
    tokens = sum(len(alone(request, 0)) - 3 for request in requests)
    assert device.steps < 1.25 * tokens / 64 + 100
    assert device.prefill_calls <= 1000 / 8
