import pytest
import torch
from torch.nn.functional import normalize

from headrace.kernels.cache.entries import write_entries
from headrace.kernels.cache.recurrence import conv_step, scan_step, write_states
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.kernels.scan.chunk_scan import ScanInputs
from tests.kernels.cache.pools import assert_same_entries, decode_places, empty_entries, prefill_places
from tests.kernels.compare import assert_near, both

LENGTHS = [1, 0, 2, 7, 4]


def gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("channels", "taps", "biased", "epilogue"),
    [
        (600, 3, True, ConvEpilogue()),
        (36, 4, False, ConvEpilogue(True, 12)),
        (10, 1, True, ConvEpilogue(True)),
        gpu(4096, 4, False, ConvEpilogue(True, 128)),
        gpu(4096, 4, True, ConvEpilogue(True)),
    ],
)
def test_a_convolution_step_reads_only_what_its_sequence_has_written(dtype, channels, taps, biased, epilogue):
    ring = empty_entries(LENGTHS, (channels,), dtype, ring=taps)
    before, _ = prefill_places([max(length - 1, 0) for length in LENGTHS])
    write_entries(torch.randn(len(before.slots), channels).to(dtype), ring, before)
    x = torch.randn(len(LENGTHS), channels + 16).to(dtype)[:, 16:]
    weights = torch.randn(channels, taps).to(dtype), torch.randn(channels).to(dtype) if biased else None
    (actual, ours), (expected, theirs) = both(conv_step, x, *weights, ring, decode_places(LENGTHS), epilogue)
    assert_near(actual, expected)
    assert_same_entries(ours[3], theirs[3])


SCANS = [(4, 2, 12, 40, True), (3, 1, 10, 6, False), gpu(32, 16, 128, 128, True), gpu(64, 8, 128, 64, False)]


def scan_inputs(tokens, heads, groups, k_dim, v_dim, delta, dtype):
    q, k = normalize(torch.randn(tokens, 2, groups, k_dim), dim=3).to(dtype).unbind(1)
    v = torch.randn(tokens, heads + 1, v_dim).to(dtype)[:, 1:]
    decay, beta = torch.rand(tokens, 2, heads).unbind(1)
    return ScanInputs(q, k, v, -0.2 * decay, beta, None if delta else torch.randn(heads))


@pytest.mark.parametrize(("heads", "groups", "k_dim", "v_dim", "delta"), SCANS)
def test_a_scan_step_starts_from_nothing_at_position_0_and_leaves_idle_slots(dtype, heads, groups, k_dim, v_dim, delta):
    x = scan_inputs(len(LENGTHS), heads, groups, k_dim, v_dim, delta, dtype)
    states = torch.randn(len(LENGTHS), heads, v_dim, k_dim)
    states[-2:] = torch.nan  # of the idle slot, and of the sequence that begins
    (actual, ours), (expected, theirs) = both(scan_step, x, states, decode_places(LENGTHS), 0.3, delta)
    assert_near(actual, expected)
    assert ours[1][-2].isnan().all()
    assert_near(ours[1][[0, 1, 2, 4]], theirs[1][[0, 1, 2, 4]])


@pytest.mark.parametrize(("heads", "groups", "k_dim", "v_dim", "delta"), SCANS)
def test_a_prefill_leaves_each_sequences_last_state(dtype, heads, groups, k_dim, v_dim, delta):
    places, starts = prefill_places([3, 1, 300 if k_dim == 128 else 6])
    x = scan_inputs(len(places.slots), heads, groups, k_dim, v_dim, delta, dtype)
    states = torch.full((4, heads, v_dim, k_dim), torch.nan)
    (_, ours), (_, theirs) = both(write_states, x, states, places, starts, delta)
    assert ours[1][3].isnan().all()
    assert_near(ours[1], theirs[1], rows=3)
