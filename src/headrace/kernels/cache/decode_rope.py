"""The work of a decode step between the QKV projection and attention, which a GPU does in one launch."""

from torch import Tensor

from headrace.kernels.attention.rope import norm_rope
from headrace.kernels.cache.entries import Entries, Places, write_entries
from headrace.kernels.selection import kernel


@kernel
def rope_and_write(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    interleaved: bool,
    keys: Entries,
    values: Entries,
    places: Places,
) -> Tensor:
    """Returns q after `norm_rope`, and caches k after it, and v. Each token ends its sequence, and has an entry."""
    write_entries(norm_rope(k, k_norm, cos, sin, eps, None, interleaved), keys, places)
    write_entries(v, values, places)
    return norm_rope(q, q_norm, cos, sin, eps, None, interleaved)
