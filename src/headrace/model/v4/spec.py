"""The sizes that only DeepSeek-V4 has."""

from dataclasses import dataclass
from typing import Literal

from headrace.model.spec import Spec

AttentionKind = Literal["sliding attention", "sparse attention", "compressed attention"]


@dataclass(frozen=True, kw_only=True)
class V4Spec(Spec):
    attention_kinds: tuple[AttentionKind, ...]  # for each layer
    window: int
    query_rank: int
    out_groups: int
    out_rank: int  # of each group
    sparse_rate: int  # tokens for each entry of sparse attention,
    compressed_rate: int  # and of heavily compressed attention
    index_heads: int
    index_dim: int
    index_top_k: int
    sinkhorn_iterations: int
    stream_eps: float
