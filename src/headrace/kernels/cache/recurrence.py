"""The short convolution and the scan, one token at a time, on what each sequence keeps in the cache.

A token at position 0 starts from nothing, so a slot needs no clearing. Padding writes nothing, and gets finite results.
"""

import torch
from torch import Tensor

from headrace.kernels.cache.entries import Entries, Places, latest_entries, write_entries
from headrace.kernels.forest import Forest
from headrace.kernels.scan.causal_conv import ConvEpilogue, causal_conv1d
from headrace.kernels.scan.chunk_scan import ScanInputs
from headrace.kernels.selection import kernel


@kernel
def conv_step(
    x: Tensor, conv_weight: Tensor, bias: Tensor | None, ring: Entries, places: Places, epilogue: ConvEpilogue
) -> Tensor:
    """`causal_conv1d` for one token of each sequence. It writes x [T, C] to the ring, which has K entries."""
    write_entries(x, ring, places)
    windows = latest_entries(ring, places)
    positions = torch.arange(ring.capacity, device=x.device).expand(len(x), -1)
    y = causal_conv1d(windows.flatten(0, 1), conv_weight, bias, Forest(positions, positions, positions), epilogue)
    return y.view_as(windows)[:, -1].contiguous()


def _advance(x: ScanInputs, states: Tensor, places: Places, tokens: Tensor, delta_rule: bool) -> Tensor:
    """Takes one token of each of some sequences into its state, and returns those states."""
    slots = places.slots[tokens]
    k = x.k[tokens].float().repeat_interleave(x.v.shape[1] // x.k.shape[1], 1)
    state = states[slots].masked_fill(places.positions[tokens, None, None, None] == 0, 0)
    state = state * x.log_decay[tokens, :, None, None].exp()
    v = x.v[tokens].float()
    if delta_rule:
        v = v - (state * k[:, :, None]).sum(3)
    state = state + (x.beta[tokens, :, None] * v)[..., None] * k[:, :, None]
    states[slots] = state
    return state


@kernel
def scan_step(x: ScanInputs, states: Tensor, places: Places, scale: float, delta_rule: bool) -> Tensor:
    """`chunk_scan` for one token of each sequence. It updates `states` [slots, heads, V, K], which are fp32."""
    tokens = places.lengths.nonzero()[:, 0]
    state = _advance(x, states, places, tokens, delta_rule)
    q = x.q[tokens].float().repeat_interleave(x.v.shape[1] // x.q.shape[1], 1)
    read = (state * q[:, :, None]).sum(3) * scale
    out = x.v.new_zeros(x.v.shape)
    out[tokens] = (read if x.skip is None else read + x.skip[:, None] * x.v[tokens]).to(out.dtype)
    return out


@kernel
def write_states(x: ScanInputs, states: Tensor, places: Places, starts: Tensor, delta_rule: bool) -> None:
    """Leaves in `states` the last state of each sequence. They lie whole in the batch, and begin at `starts`."""
    lengths = places.lengths[starts]
    for position in range(int(lengths.max())):
        _advance(x, states, places, starts[lengths > position] + position, delta_rule)
