"""Proves that the ranks' collectives match, and that no ranks wait for each other in a cycle.

Each collective is taken to block its rank until all members have reached it. gloo does so, and NCCL may, because it
starts collectives in the order of issue. Events add no cycle, since each wait is for an operation issued earlier.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from headrace.schedule.order import UnsafePlan, label
from headrace.schedule.plan import Op, Plan


class _Channel(NamedTuple):
    """A communicator, with the ranks that share it."""

    group: str
    stream: str
    members: range


_Queue = list[tuple[_Channel, Op]]  # A rank's collectives, in the order of issue.


def _queue(plan: Plan, rank: int) -> _Queue:
    channels = {key: _Channel(*key, plan.mesh.members(key.group, rank)) for key in plan.communicators}
    return [(channels[key], op) for op in plan.ops if (key := op.communicator)]


def _message(op: Op | None) -> object:
    """What must agree. Ranks may differ in ids, waits and regions."""
    return op and (op.kind, op.weight, op.use and (op.use.stage, op.use.phase, op.use.micro_batch))


def _check_matches(plans: Sequence[Plan], queues: list[_Queue]) -> None:
    calls: dict[_Channel, dict[int, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for rank, queue in enumerate(queues):
        for channel, op in queue:
            calls[channel][rank].append(op)

    def issues(rank: int, op: Op | None) -> str:
        return f"rank {rank} issues {'nothing' if op is None else label(plans[rank], op)}"

    for channel, by_rank in calls.items():
        first, *others = channel.members
        for rank in others:
            for ours, theirs in zip_longest(by_rank[first], by_rank[rank]):
                if _message(ours) != _message(theirs):
                    where = f"in the group {channel.group} on the stream {channel.stream}"
                    raise UnsafePlan(
                        "mismatched collectives", f"{where}, {issues(first, ours)} where {issues(rank, theirs)}"
                    )


def _check_progress(plans: Sequence[Plan], queues: list[_Queue]) -> None:
    done = [0] * len(queues)
    arrived: dict[_Channel, set[int]] = defaultdict(set)
    running = list(range(len(queues)))
    while running:
        rank = running.pop()
        if done[rank] < len(queues[rank]):
            channel, _ = queues[rank][done[rank]]
            arrived[channel].add(rank)
            if len(arrived[channel]) == len(channel.members):
                for member in arrived.pop(channel):
                    done[member] += 1
                    running.append(member)
    if not arrived:
        return

    # The collectives match, so a rank that a stuck one waits for is stuck too, and following them ends in a cycle.
    rank = min(min(ranks) for ranks in arrived.values())
    waits: dict[int, str] = {}
    while rank not in waits:
        channel, op = queues[rank][done[rank]]
        absent = min(set(channel.members) - arrived[channel])
        waits[rank] = f"rank {rank} waits in {label(plans[rank], op)} for rank {absent}"
        rank = absent
    raise UnsafePlan("deadlock", "; ".join(list(waits.values())[list(waits).index(rank) :]))


def check_ranks(plans: Sequence[Plan]) -> None:
    queues = [_queue(plan, rank) for rank, plan in enumerate(plans)]
    _check_matches(plans, queues)
    _check_progress(plans, queues)
