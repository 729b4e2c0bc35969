"""An imitation of the `deep_ep` package on gloo, for the calls that headrace makes.

It fails wherever DeepEP 1.2.1 or 2.1 would assert, trap, write out of bounds or break a CUDA graph, and leaves NaN or
nonsense wherever they leave memory unwritten. It has no streams, so it shows no race.
"""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist

from headrace.runtime.distributed import deepep

OPEN = []  # the buffers that are not yet destroyed


def install(elastic=True):
    """For the rest of this process, which should be a rank's own."""
    package = SimpleNamespace(Buffer=Buffer, **({"ElasticBuffer": ElasticBuffer} if elastic else {}))
    sys.modules["deep_ep"] = package
    deepep._check_gpu = lambda *_: None


def _check(tensor, dtype, *shape):
    assert (tensor.dtype, tensor.shape, tensor.is_contiguous()) == (dtype, shape, True)


def _check_rows(x):
    _check(x, torch.bfloat16, len(x), x.shape[1])
    assert x.shape[1] % 256 == 0 and 2 * x.shape[1] + 16 <= 16384


@dataclass
class Route:
    """A handle: for each rank of the group, the tokens in its rows. Token t of rank p has the number p * T + t."""

    rows: list
    tokens: int
    top_k: int
    room: int


class _Collective:
    def __init__(self, group, explicitly_destroy):
        assert explicitly_destroy, "The destructor is a barrier, which hangs after a failure."
        self.group = group
        self.ranks = group.size()
        self._everyone("open")
        OPEN.append(self)

    def _everyone(self, call, value=None):
        assert call == "open" or self in OPEN
        everyone = [None] * self.ranks
        dist.all_gather_object(everyone, (call, value), group=self.group)
        assert {name for name, _ in everyone} == {call}
        return [value for _, value in everyone]

    def _gather(self, x):
        parts = [torch.empty_like(x) for _ in range(self.ranks)]
        dist.all_gather([part.view(torch.uint8) for part in parts], x.view(torch.uint8), group=self.group)
        return parts

    def destroy(self):
        self._everyone("destroy")
        OPEN.remove(self)

    def _route(self, topk_idx, experts, room, order):
        assert experts % self.ranks == 0 and topk_idx.shape[1] <= 32 and topk_idx.max() < experts
        owners = torch.cat(self._gather(topk_idx)) // (experts // self.ranks)
        rows = [order((owners == rank).any(1).nonzero().flatten()) for rank in range(self.ranks)]
        assert max(map(len, rows)) <= room, "DeepEP would write out of bounds."
        return Route(rows, *topk_idx.shape, room)

    def _send(self, x, route, unwritten=torch.nan):
        assert len(x) == route.tokens
        own = route.rows[self.group.rank()]
        received = x.new_full((route.room, x.shape[1]), unwritten)
        received[: len(own)] = torch.cat(self._gather(x))[own]
        return received

    def _send_routing(self, topk_idx, topk_weights, experts, route):
        _check(topk_idx, torch.int64, route.tokens, route.top_k)
        _check(topk_weights, torch.float32, route.tokens, route.top_k)
        local_experts = experts // self.ranks
        local = self._send(topk_idx, route, -1) - self.group.rank() * local_experts
        return local.masked_fill((local < 0) | (local >= local_experts), -1), self._send(topk_weights, route)

    def _sum(self, y, route, bias=None):
        """Rank by rank, in fp32."""
        assert len(y) == route.room
        first = self.group.rank() * route.tokens
        total = torch.zeros(route.tokens, y.shape[1]) + (0 if bias is None else bias)
        for rows, theirs in zip(route.rows, self._gather(y), strict=True):
            own = (rows >= first) & (rows < first + route.tokens)
            total[rows[own] - first] += theirs[: len(rows)][own]
        return total.to(y.dtype)

    def _combine(self, x, route, topk_weights, bias):
        _check_rows(x)
        if bias is not None:
            _check(bias, x.dtype, route.tokens, x.shape[1])
        if topk_weights is not None:
            _check(topk_weights, torch.float32, len(x), route.top_k)
            topk_weights = self._sum(topk_weights, route)
        return self._sum(x, route, bias), topk_weights, None


class Config:
    def get_nvl_buffer_size_hint(self, hidden_bytes, num_ranks):
        return -(-10 * num_ranks * (20 + 256 * (hidden_bytes + 8 + 128 * 16)) // 128) * 128


class Buffer(_Collective):
    """It has none of the asynchronous arguments, whose `record_stream` would hold memory throughout a capture."""

    @staticmethod
    def get_dispatch_config(num_ranks):
        assert num_ranks in (2, 4, 8)
        return Config()

    get_combine_config = get_dispatch_config

    def __init__(self, group, num_nvl_bytes=0, *, explicitly_destroy=False):
        assert num_nvl_bytes % 128 == 0 and group.size() in (2, 4, 8)
        self.num_nvl_bytes = num_nvl_bytes
        super().__init__(group, explicitly_destroy)

    def _check_queues(self, x):
        _check_rows(x)
        assert 10 * self.ranks * 256 * (x[0].nbytes + 4 + 32 * 12) < self.num_nvl_bytes

    def get_dispatch_layout(self, topk_idx, num_experts):
        _check(topk_idx, torch.int64, len(topk_idx), topk_idx.shape[1])
        chosen = topk_idx[:, :, None] == torch.arange(num_experts)
        in_rank = chosen.any(1).view(len(topk_idx), self.ranks, -1).any(2)
        return in_rank.sum(0).int(), None, chosen.sum((0, 1)).int(), in_rank, None

    def dispatch(self, x, handle=None, *, topk_idx=None, topk_weights=None, num_worst_tokens=0, **layout):
        self._check_queues(x)
        if handle is not None:
            assert topk_idx is None and topk_weights is None and not layout
            assert not num_worst_tokens, "The kernel would clear experts through a null pointer."
            return self._send(x, handle), None, None, None, None, None
        assert num_worst_tokens > 0, "The host would wait for the counts."
        assert num_worst_tokens >= self.ranks * len(x), "Some other routing would be written out of bounds."
        experts = len(layout["num_tokens_per_expert"])
        assert experts // self.ranks <= 128
        per_rank, _, per_expert, in_rank, _ = self.get_dispatch_layout(topk_idx, experts)
        expected = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert, "is_token_in_rank": in_rank}
        torch.testing.assert_close(layout, expected, rtol=0, atol=0)
        route = self._route(topk_idx, experts, num_worst_tokens, order=lambda rows: rows)
        local, weights = self._send_routing(topk_idx, topk_weights, experts, route)
        weights[(local < 0) & (local >= 0).any(1, keepdim=True)] = 0
        return self._send(x, route), local, weights, [], route, None

    def combine(self, x, handle, topk_weights=None, bias=None):
        self._check_queues(x)
        return self._combine(x, handle, topk_weights, bias)


class ElasticBuffer(_Collective):
    """Its rows arrive in no fixed order, and it leaves the experts of unused rows unwritten."""

    def __init__(self, group, *, num_max_tokens_per_rank, hidden, num_topk, explicitly_destroy=False):
        self.sizes = (num_max_tokens_per_rank, hidden, num_topk)
        super().__init__(group, explicitly_destroy)

    def dispatch(
        self, x, topk_idx=None, topk_weights=None, *, num_experts=None, num_sms=0, handle=None, do_cpu_sync=None
    ):
        _check_rows(x)
        tokens, hidden, top_k = self.sizes
        assert len(x) <= tokens and x.shape[1] <= hidden
        assert num_sms >= 4 and num_sms % 2 == 0, "It would run `ibstat` to choose."
        if handle is not None:
            assert topk_idx is None and not do_cpu_sync and num_sms == handle.num_sms
            return self._send(x, handle), None, None, handle, None
        assert do_cpu_sync is False, "The host would wait for the counts."
        assert topk_idx.shape[1] <= top_k and num_experts // self.ranks < 128
        ordered = topk_idx.sort().values
        assert not ((ordered.diff() == 0) & (ordered[:, 1:] >= 0)).any(), "The kernel traps on a repeated expert."
        route = self._route(topk_idx, num_experts, self.ranks * tokens, order=lambda rows: rows.flip(0))
        local, weights = self._send_routing(topk_idx, topk_weights, num_experts, route)
        count = len(route.rows[self.group.rank()])
        local[count:] = 0
        route.num_sms = num_sms
        route.psum_num_recv_tokens_per_scaleup_rank = torch.tensor([count // 2, count], dtype=torch.int32)
        return self._send(x, route), local, weights, route, None

    def combine(self, x, handle, topk_weights=None, bias=None):
        return self._combine(x, handle, topk_weights, bias)
