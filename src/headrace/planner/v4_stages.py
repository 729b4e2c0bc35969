"""The costs of DeepSeek-V4's own stages. Its attention is plain products over chunks, so they count as dense GEMMs."""

from dataclasses import replace

from headrace.kernels.shared_keys import QUERIES
from headrace.model.v4.spec import V4Spec
from headrace.planner.stages import FP32, StageCosts
from headrace.schedule.costs import StageCost, Work
from headrace.schedule.outline import StageOutline


class V4StageCosts(StageCosts):
    spec: V4Spec

    @property
    def streams(self) -> int:
        return self.spec.streams * self.hidden

    def _collapse(self, stage: StageOutline) -> StageCost:
        streams, hidden, gemms = self.streams, self.hidden, self._gemms(stage)
        mixing = (
            self.tokens * FP32 * self.spec.streams * (3 * self.spec.streams + 4 + 2 * self.spec.sinkhorn_iterations)
        )
        return StageCost(
            Work(dense=gemms, traffic=3 * streams + hidden, kernels=18, transient=hidden),
            Work(dense=2 * gemms, traffic=9 * streams + 2 * hidden, kernels=35, transient=3 * streams + hidden),
            saved=streams + mixing,
        )

    def _expand(self, stage: StageOutline) -> StageCost:
        streams, hidden = self.streams, self.hidden
        return StageCost(
            Work(traffic=4 * streams + hidden, kernels=2, transient=2 * streams),
            Work(traffic=6 * streams + 2 * hidden, kernels=4, transient=2 * streams + hidden),
            saved=hidden,
            saving_only=Work(),
        )

    attention_collapse = mlp_collapse = _collapse
    attention_expand = mlp_expand = _expand

    def _shared_keys(self, stage: StageOutline, rate: int, sparse: bool) -> StageCost:
        spec, hidden, gemms, rows = self.spec, self.hidden, self._gemms(stage), self.tokens * self.element
        queries, most_entries = min(QUERIES, self.seq_len), self.seq_len // rate if rate else 0
        scores = self.tokens * spec.heads * (queries + spec.window + most_entries / 2)
        product, chunks = 2 * scores * spec.head_dim, self.tokens // self.seq_len * -(-self.seq_len // queries)
        chunk = queries * spec.heads * (queries + spec.window + most_entries) * FP32
        q, pooled = rows * spec.heads * spec.head_dim, rows * spec.head_dim * bool(rate) * (1 + sparse)
        chosen = 2 * self.tokens * spec.index_top_k * (sparse and most_entries > spec.index_top_k)
        return StageCost(
            Work(
                dense=gemms + 2 * product,
                traffic=4 * hidden + 10 * q + 7 * FP32 * scores,
                kernels=60 + 25 * chunks,
                transient=self.streams + q + 2 * chunk,
            ),
            Work(
                dense=2 * gemms + 5 * product,
                traffic=6 * hidden + 12 * q + 17 * FP32 * scores,
                kernels=120 + 40 * chunks,
                transient=2 * self.streams + max(q + 4 * chunk, q + q // 2),
            ),
            # The heads before their norm, after RoPE, and after attention; and the narrow projections.
            saved=2 * hidden
            + 3 * q
            + rows * (2 * spec.query_rank + spec.out_groups * spec.out_rank)
            + 8 * pooled
            + chosen,
            choice=chosen,
        )

    def sliding_attention(self, stage: StageOutline) -> StageCost:
        return self._shared_keys(stage, 0, sparse=False)

    def compressed_attention(self, stage: StageOutline) -> StageCost:
        return self._shared_keys(stage, self.spec.compressed_rate, sparse=False)

    def sparse_attention(self, stage: StageOutline) -> StageCost:
        return self._shared_keys(stage, self.spec.sparse_rate, sparse=True)

    def head(self, stage: StageOutline) -> StageCost:
        cost = super().head(stage)
        forward, both = (replace(x, transient=x.transient + 2 * self.streams) for x in (cost.forward, cost.backward))
        return replace(cost, forward=forward, backward=both)
