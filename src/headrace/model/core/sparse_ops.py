"""The choice of each query's keys, and attention over those, with or without context parallelism.

Under context parallelism, a rank keeps its own queries and gathers all keys, which are small where heads share them.
"""

from torch import Tensor

from headrace.kernels.attention.indexer import indexer_topk
from headrace.kernels.attention.sparse_attention import SparseBackward, sparse_attention
from headrace.model.core.batch import Batch


def choose_keys(q: Tensor, head_weights: Tensor, keys: Tensor, batch: Batch, top_k: int) -> Tensor:
    """`indexer_topk`, with a key for each token. The indices count the tokens of whole sequences."""
    cp = batch.cp
    if cp is None:
        return indexer_topk(q, head_weights, keys, batch.forest, top_k)
    offset = cp.rank * batch.positions.shape[1]
    return indexer_topk(q, head_weights, cp.all_tokens(keys), cp.forest, top_k, offset=offset)


def attend_gathered(
    q: Tensor, kv: Tensor, chosen: Tensor, values: slice, batch: Batch, scale: float
) -> tuple[Tensor, SparseBackward]:
    """`sparse_attention` over the keys that `choose_keys` gave."""
    cp = batch.cp
    if cp is None:
        return sparse_attention(q, kv, chosen, values, scale)
    out, attend_backward = sparse_attention(q, cp.all_tokens(kv), chosen, values, scale)

    def backward(dout: Tensor, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        dq, dkv = attend_backward(dout, q, cp.all_tokens(kv))
        return dq, cp.all_tokens_backward(dkv)

    return out, backward
