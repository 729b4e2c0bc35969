"""The chunked scan, in its reference and in Triton, against the definition token by token."""

from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, softplus

from headrace.kernels.scan.chunk_scan import CHUNK, ScanInputs, chunk_scan
from headrace.kernels.selection import triton_kernel
from tests.forests import forest_of, random_row
from tests.kernels.compare import DEVICE
from tests.kernels.scan.replay import assert_replays
from tests.tiny import relative_error

# Documents of one token, and of one less and one more than a chunk, which also start and end on a chunk's edge.
AWKWARD = [[1, 63, 65, 2], [64, 31, 33, 1]]
# Nested forks, three branches of one, a fork at a branch's first chunk, a second tree, and a ragged end.
TREES = [
    [(0, 129), (128, 130), (64, 129), (128, 131), (64, 70), (0, 9)],
    [(0, 5), (0, 70), (64, 128), (64, 65), (0, 66), (64, 75)],
]


def flat(rows, device="cpu"):
    """The forest and the examples of sequences that end in two tokens of padding or more."""
    return forest_of([[(0, length) for length in row] for row in rows], max(map(sum, rows)) + 2, device=device)


def random_trees(seed, sequences, seq_len, device="cpu"):
    """Sequences of four branches or more."""
    random = np.random.default_rng(seed)
    candidates = iter(lambda: random_row(random, seq_len, 150, CHUNK), None)
    branching = (row for row in candidates if sum(0 < b[0] < a[1] for a, b in pairwise(row)) >= 4)
    return forest_of(list(islice(branching, sequences)), seq_len, CHUNK, device)


def operands(forest, groups, heads, key_size, value_size, delta, dtype):
    torch.manual_seed(0)
    tokens, device = forest.positions.numel(), forest.positions.device
    # Keys that lean one way make the chunk's triangular system far from the identity.
    q, k = normalize(torch.randn(tokens, 2, groups, key_size) + 0.5, dim=-1).to(device, dtype).unbind(1)
    decay = -torch.logspace(-2.5, 0.5, heads) * softplus(torch.randn(tokens, heads))
    rest = (decay, torch.rand(tokens, heads), None if delta else torch.randn(heads))
    v = torch.randn(tokens, heads, value_size).to(device, dtype)
    return ScanInputs(q, k, v, *(x if x is None else x.to(device) for x in rest))


def by_definition(paths, x, scale, delta, dout):
    """The results of each example alone, one after the other, and the gradients for those results' `dout`."""
    leaves = [each.double().requires_grad_() for each in x if each is not None]
    q, k, v, decay, beta = leaves[:5]
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    outs = []
    for path in paths:
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
        for query, key, value, kept, rate in zip(*(each[path] for each in (q, k, v, decay.exp(), beta)), strict=True):
            state = state * kept[:, None, None]
            new = value - (key[:, None] @ state)[:, 0] if delta else value
            state = state + key[:, :, None] * (rate[:, None] * new)[:, None]
            outs.append((query[:, None] @ state)[:, 0])
    out = scale * torch.stack(outs)
    out = out if x.skip is None else out + leaves[5][:, None] * v[torch.cat(paths)]
    return [out, *torch.autograd.grad(out, leaves, dout.double())]


def by_chunks(function, forest, x, scale, delta, dout):
    out, backward = function(forest, x, scale, delta, True)
    dq, dk = x.q.new_full((len(x.q), 2, *x.q.shape[1:]), torch.nan).unbind(1)
    return [out, dq, dk, *(each for each in backward(dout, dq, dk) if each is not None)]


def assert_matches(function, layout, sizes, delta, dtype, tolerance):
    forest, paths = layout
    x = operands(forest, *sizes, delta, dtype)
    places = torch.cat(paths)
    sharers = places.bincount(minlength=len(x.v))[:, None, None]
    dout = torch.randn_like(x.v) * (sharers > 0)
    expected = by_definition(paths, x, 0.3, delta, (dout.double() / sharers)[places])
    out, *gradients = by_chunks(function, forest, x, 0.3, delta, dout)
    errors = [relative_error(*pair) for pair in zip([out[places], *gradients], expected, strict=True)]
    assert all(error < tolerance for error in errors), errors
    assert out.isfinite().all()


@pytest.mark.parametrize("delta", [True, False])
def test_the_reference_follows_the_definition(delta):
    for layout in flat(AWKWARD), random_trees(0, 2, 650):
        assert_matches(chunk_scan.__wrapped__, layout, (2, 4, 6, 10), delta, torch.float32, 1e-5)


@pytest.mark.parametrize("delta", [True, False])
def test_triton_follows_the_definition(delta):
    assert_matches(
        triton_kernel(chunk_scan.__wrapped__),
        flat([[1, 31, 33], [66]], DEVICE),
        (1, 2, 20, 18),
        delta,
        torch.float32,
        1e-5,
    )


@pytest.mark.parametrize("delta", [True, False])
def test_triton_starts_each_branch_from_its_parents_state(delta):
    layout = forest_of(TREES, 470, CHUNK, DEVICE)
    assert_matches(triton_kernel(chunk_scan.__wrapped__), layout, (1, 1, 6, 10), delta, torch.float32, 1e-5)


def test_triton_needs_nothing_saved_for_forks_as_deep_as_a_sequence_can_hold():
    forest, _ = forest_of([[(0, 193), (192, 193), (128, 129), (64, 65)]], 385, CHUNK, DEVICE)
    x = operands(forest, 1, 2, 6, 18, True, torch.float32)
    out, _ = triton_kernel(chunk_scan.__wrapped__)(forest, x, 0.3, True, False)
    assert relative_error(out, chunk_scan.__wrapped__(forest, x, 0.3, True, False)[0]) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(4))
def test_triton_follows_the_definition_on_random_forests(seed):
    layout = random_trees(seed, 2, 700 + seed, DEVICE)
    assert_matches(triton_kernel(chunk_scan.__wrapped__), layout, (1, 2, 6, 18), seed % 2 == 0, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "delta"),
    [((16, 32, 128, 128), True), ((8, 64, 128, 64), False), ((2, 6, 24, 40), True), ((1, 3, 70, 12), False)],
)
def test_triton_follows_it_in_bf16_at_real_sizes(sizes, delta):
    rows = [[*AWKWARD[0], 190], [*AWKWARD[1], 127, 64]]
    for layout in flat(rows, "cuda"), forest_of(TREES, 470, CHUNK, "cuda"):
        assert_matches(triton_kernel(chunk_scan.__wrapped__), layout, sizes, delta, torch.bfloat16, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("forks", [False, True])
def test_triton_gives_the_same_bits_every_time(forks):
    forest, _ = random_trees(0, 2, 4096, "cuda") if forks else flat([[4000, 94]] * 2, "cuda")
    x = operands(forest, 16, 32, 128, 128, True, torch.bfloat16)
    dout = torch.randn_like(x.v)
    first, second = (by_chunks(chunk_scan, forest, x, 0.3, True, dout) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert max(map(relative_error, first, by_chunks(chunk_scan.__wrapped__, forest, x, 0.3, True, dout))) < 1e-2


@pytest.mark.gpu
def test_a_replayed_graph_takes_trees_of_new_shapes():
    forest, _ = random_trees(0, 2, 3000, "cuda")
    x = operands(forest, 16, 32, 128, 128, True, torch.bfloat16)
    dout = torch.randn_like(x.v)
    others = [random_trees(seed, 2, 3000, "cuda")[0] for seed in (1, 2)]
    assert_replays(lambda forest: by_chunks(chunk_scan, forest, x, 0.3, True, dout), forest, others)
