"""V4's attention. Each query sees a window of tokens and, by the layer's kind, pooled entries of its document:

sliding attention       none
compressed attention    all, each of which stands for many tokens
sparse attention        those that the indexer ranks highest, each of which stands for a few tokens
"""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.autograd import RMSNorm
from headrace.kernels.pooling import Spans, find_spans, pool
from headrace.kernels.shared_keys import Choice, Reach, SharedKeyAttention, choose_entries
from headrace.model.lora import DenseAdapter, declare
from headrace.model.spec import Lora
from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights, by_role
from headrace.model.v4.graph import Graph
from headrace.model.v4.rotary import Turn, turns_of
from headrace.model.v4.spec import V4Spec

_ADAPTED = ("query_down", "query_up", "key_value", "out")


class Attention:
    def __init__(self, spec: V4Spec, layer: int, lora: Lora | None) -> None:
        self.spec, self.layer, kind = spec, layer, spec.attention_kinds[layer]
        self.sparse = kind == "sparse attention"
        self.rate = {"sparse attention": spec.sparse_rate, "compressed attention": spec.compressed_rate}.get(kind, 0)
        hidden, heads, narrow = spec.hidden_size, spec.heads * spec.head_dim, spec.out_groups * spec.out_rank
        self.weights = declare(
            lora,
            Weight("attention_norm", layer, (hidden,), "ones"),
            Weight("query_down", layer, (spec.query_rank, hidden), chain="dense"),
            Weight("query_norm", layer, (spec.query_rank,), "ones"),
            Weight("query_up", layer, (heads, spec.query_rank), chain="dense"),
            Weight("key_value", layer, (spec.head_dim, hidden), chain="dense"),
            Weight("key_value_norm", layer, (spec.head_dim,), "ones"),
            *(self._pool_weights("pool", spec.head_dim) if self.rate else ()),
            Weight("sinks", layer, (spec.heads,), "zeros"),
            Weight("out_groups", layer, (narrow, heads // spec.out_groups), chain="dense"),
            Weight("out", layer, (hidden, narrow), chain="dense"),
        )
        if self.sparse:
            indexer = (
                *self._pool_weights("index_pool", spec.index_dim),
                Weight("index_query", layer, (spec.index_heads * spec.index_dim, spec.query_rank), chain="dense"),
                Weight("index_heads", layer, (spec.index_heads, hidden)),
            )
            # The indexer only chooses, and a choice has no gradient.
            self.weights |= by_role(*(replace(weight, frozen=True) for weight in indexer))
        self.adapters = {role: DenseAdapter(self.weights[role], lora) for role in _ADAPTED} if lora else {}
        for adapter in self.adapters.values():
            self.weights |= adapter.weights

    def _pool_weights(self, role: str, size: int) -> tuple[Weight, ...]:
        width = 2 * size if self.sparse else size
        return (
            Weight(role, self.layer, (2 * width, self.spec.hidden_size), parts=(width, width), chain="dense"),
            Weight(f"{role}_positions", self.layer, (self.rate, width), "zeros"),
            Weight(f"{role}_norm", self.layer, (size,), "ones"),
        )

    def _entries(self, graph: Graph, role: str, x: Tensor, spans: Spans, turns: Tensor) -> Tensor:
        """An entry has the position of its first token."""
        pooled = pool(graph.project(role, x), graph.small(f"{role}_positions"), spans, overlap=self.sparse)
        normed = graph.norm(f"{role}_norm", pooled, self.spec.norm_eps)
        return Turn.apply(normed, turns.index_select(0, spans.members[:, 0]))

    @torch.no_grad()
    def _choose(self, graph: Graph, x: Tensor, low: Tensor, spans: Spans, turns: Tensor, reach: Reach) -> Choice:
        """The scores' constant factors are left out, since they change no ranking."""
        q = Turn.apply(graph.project("index_query", low).unflatten(1, (-1, self.spec.index_dim)), turns[:, None])
        keys = self._entries(graph, "index_pool", x, spans, turns)
        return choose_entries(q, graph.project("index_heads", x), keys, reach, self.spec.index_top_k)

    def _attend(self, graph: Graph, hidden: Tensor, turns: Tensor, batch: Batch, tape: Tape) -> Tensor:
        spec, eps = self.spec, self.spec.norm_eps
        x = graph.norm("attention_norm", hidden, eps)
        low = graph.norm("query_norm", graph.project("query_down", x), eps)
        tokens = Turn.apply(graph.norm("key_value_norm", graph.project("key_value", x), eps), turns)
        reach, entries = Reach(batch.positions, spec.window), tokens.new_empty(0, spec.head_dim)
        if self.rate:
            spans = find_spans(batch.positions.flatten(), self.rate)
            reach = replace(reach, rate=self.rate, ends=spans.ends)
            entries = self._entries(graph, "pool", x, spans, turns)
            if self.sparse and tape.choice is None and batch.packing.longest // self.rate > spec.index_top_k:
                tape.choice = self._choose(graph, x, low, spans, turns, reach)

        ones = x.new_ones(spec.head_dim, dtype=torch.float32)
        q = RMSNorm.apply(graph.project("query_up", low).view(-1, spec.head_dim), ones, eps)
        q = Turn.apply(q.view(len(x), spec.heads, -1), turns[:, None])
        sinks = graph.small("sinks")
        mixed = SharedKeyAttention.apply(q, tokens, entries, sinks, reach, tape.choice, spec.attention_scale)
        # The values are the keys, and so are turned too. Turning back leaves only their distance from the query.
        mixed = Turn.apply(mixed, turns[:, None].conj())
        return graph.project("out", graph.project("out_groups", mixed.flatten(1), spec.out_groups))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        graph, hidden = Graph(self.weights, weights, self.adapters), flow["hidden"].detach().requires_grad_()
        with torch.set_grad_enabled(tape.saving):
            out = self._attend(graph, hidden, turns_of(flow, pools=bool(self.rate)), batch, tape)
        tape.saved = (graph,)
        return {**flow, "hidden": graph.close([hidden], out)}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        return {**dflow, "hidden": tape.saved[0].backward(weights, gradients, dflow["hidden"])[0]}
