"""The chunked scan, in its reference and in Triton, against the definition token by token."""

import pytest
import torch
from torch.nn.functional import normalize, softplus

from headrace.kernels.scan.chunk_scan import ScanInputs, chunk_scan
from headrace.kernels.selection import triton_kernel
from tests.kernels.compare import DEVICE
from tests.tiny import relative_error

# Documents of one token, and of one less and one more than a chunk, which also start and end on a chunk's edge.
AWKWARD = [[1, 63, 65, 2], [64, 31, 33, 1]]


def positions_of(rows):
    """The sequences end in two tokens of padding or more."""
    length = max(map(sum, rows)) + 2
    return torch.stack([torch.cat([torch.arange(n) for n in [*row, *[1] * (length - sum(row))]]) for row in rows]).int()


def operands(positions, groups, heads, key_size, value_size, delta, dtype, device="cpu"):
    torch.manual_seed(0)
    tokens = positions.numel()
    # Keys that lean one way make the chunk's triangular system far from the identity.
    q, k = normalize(torch.randn(tokens, 2, groups, key_size) + 0.5, dim=-1).to(device, dtype).unbind(1)
    decay = -torch.logspace(-2.5, 0.5, heads) * softplus(torch.randn(tokens, heads))
    rest = (decay, torch.rand(tokens, heads), None if delta else torch.randn(heads))
    v = torch.randn(tokens, heads, value_size).to(device, dtype)
    return ScanInputs(q, k, v, *(x if x is None else x.to(device) for x in rest))


def by_definition(positions, x, scale, delta, dout):
    leaves = [each.double().requires_grad_() for each in x if each is not None]
    q, k, v, decay, beta = leaves[:5]
    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
    outs = []
    for t, position in enumerate(positions.flatten().tolist()):
        state = state * decay[t].exp()[:, None, None] * bool(position)
        new = v[t] - (k[t][:, None] @ state)[:, 0] if delta else v[t]
        state = state + k[t][:, :, None] * (beta[t][:, None] * new)[:, None]
        outs.append(scale * (q[t][:, None] @ state)[:, 0])
    out = torch.stack(outs) if x.skip is None else torch.stack(outs) + leaves[5][:, None] * v
    return [out, *torch.autograd.grad(out, leaves, dout.double())]


def by_chunks(function, positions, x, scale, delta, dout):
    out, backward = function(positions, x, scale, delta, True)
    dq, dk = x.q.new_full((len(x.q), 2, *x.q.shape[1:]), torch.nan).unbind(1)
    return [out, dq, dk, *(each for each in backward(dout, dq, dk) if each is not None)]


def assert_matches(function, rows, sizes, delta, dtype, device, tolerance):
    positions = positions_of(rows).to(device)
    x = operands(positions, *sizes, delta, dtype, device)
    dout = torch.randn_like(x.v)
    expected = by_definition(positions, x, 0.3, delta, dout)
    errors = [
        relative_error(*x) for x in zip(by_chunks(function, positions, x, 0.3, delta, dout), expected, strict=True)
    ]
    assert all(error < tolerance for error in errors), errors


@pytest.mark.parametrize("delta", [True, False])
def test_the_reference_follows_the_definition(delta):
    assert_matches(chunk_scan.__wrapped__, AWKWARD, (2, 4, 6, 10), delta, torch.float32, "cpu", 1e-5)


@pytest.mark.parametrize("delta", [True, False])
def test_triton_follows_the_definition(delta):
    assert_matches(
        triton_kernel(chunk_scan.__wrapped__), [[1, 31, 33], [66]], (1, 2, 20, 18), delta, torch.float32, DEVICE, 1e-5
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "delta"),
    [((16, 32, 128, 128), True), ((8, 64, 128, 64), False), ((2, 6, 24, 40), True), ((1, 3, 70, 12), False)],
)
def test_triton_follows_it_in_bf16_at_real_sizes(sizes, delta):
    rows = [[*AWKWARD[0], 190], [*AWKWARD[1], 127, 64]]
    assert_matches(triton_kernel(chunk_scan.__wrapped__), rows, sizes, delta, torch.bfloat16, "cuda", 1e-2)


@pytest.mark.gpu
def test_triton_gives_the_same_bits_every_time():
    positions = positions_of([[4000, 94]] * 2).cuda()
    x = operands(positions, 16, 32, 128, 128, True, torch.bfloat16, "cuda")
    dout = torch.randn_like(x.v)
    first, second = (by_chunks(chunk_scan, positions, x, 0.3, True, dout) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert max(map(relative_error, first, by_chunks(chunk_scan.__wrapped__, positions, x, 0.3, True, dout))) < 1e-2
