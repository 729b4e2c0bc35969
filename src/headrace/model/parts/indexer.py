"""The lightning indexer's sizes, and the costs of choosing keys and of attending to those alone."""

from typing import NamedTuple

from headrace.base.cost import Work
from headrace.kernels.attention.indexer import SCORES_AT_ONCE, index_dtype
from headrace.kernels.attention.sparse_attention import QUERY_CHUNK
from headrace.model.core.attention_costs import mean_keys_per_query
from headrace.model.core.costs import FP32, Sizes

_SELECTION_PASSES = 14  # over the scores, of which the radix selection usually takes about twelve
_SORT_BYTES = 32  # for each index: the sort's double buffers of keys and int64 places


class Indexer(NamedTuple):
    """The sizes of the lightning indexer, which chooses the keys that a query sees. It is always frozen."""

    heads: int
    head_dim: int
    top_k: int

    def chosen_bytes(self, sizes: Sizes, rate: int = 1) -> int:
        """The size of its result, where a key stands for `rate` tokens."""
        return sizes.tokens * self.top_k * index_dtype(sizes.tokens * sizes.cp_size // rate).itemsize

    def cost(self, sizes: Sizes, rate: int = 1) -> Work:
        """The cost of `indexer_topk`, with its queries."""
        keys = sizes.seq_len // rate
        scores = sizes.tokens * keys / 2
        q = sizes.of(self.heads * self.head_dim)
        return Work(
            attention=2 * scores * self.heads * self.head_dim,
            traffic=3 * q + _SELECTION_PASSES * FP32 * scores,
            kernels=8 + 2 * sizes.sequences * -(-sizes.seq_len * keys // SCORES_AT_ONCE),
            transient=q + FP32 * min(sizes.seq_len * keys, SCORES_AT_ONCE),
        )


def sparse_attention_cost(
    sizes: Sizes, heads: int, head_dim: int, value_dim: int, kv_width: int, slots: int
) -> tuple[Work, Work]:
    """The forward and backward of `sparse_attention`, without its results. `kv_width` spans all KV heads."""
    pairs = sizes.tokens * mean_keys_per_query(sizes.seq_len, slots)
    gathered = pairs * kv_width * sizes.element / 2  # Much of it comes from the L2 cache.
    forward = Work(attention=2 * pairs * heads * (head_dim + value_dim), traffic=gathered, kernels=1)
    slot_bytes = (kv_width + 2 * heads) * sizes.element  # its term, and that term's factors
    queries = min(sizes.tokens, QUERY_CHUNK)
    backward = Work(
        attention=2 * pairs * heads * (2 * head_dim + value_dim),
        traffic=2 * gathered + 2 * sizes.tokens * slots * slot_bytes,
        kernels=20 * -(-sizes.tokens // queries),
        transient=queries * slots * (slot_bytes + _SORT_BYTES) + sizes.cp_size * sizes.tokens * kv_width * FP32,
    )
    return forward, backward
