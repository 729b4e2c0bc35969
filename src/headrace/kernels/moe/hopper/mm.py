"""Launches Hopper's grouped GEMM, with each of its epilogues. The arguments are those of `grouped_mm`."""

from typing import Any

import torch
import triton
from torch import Tensor

from headrace.kernels import arch
from headrace.kernels.basic.swiglu import PLAIN, Activation
from headrace.kernels.m_tiles_triton import group_m, list_m_tiles
from headrace.kernels.moe.hopper.epilogues_gluon import Form
from headrace.kernels.moe.hopper.mm_gluon import hopper_grouped_mm
from headrace.kernels.moe.hopper.pipeline_gluon import LAUNCH, blocks, programs_and_quota, ragged_blocks
from headrace.kernels.moe.hopper.support import padded_lora

_COLUMNS = 256
_DEPTH = 64


def _matrices_of(stack: Tensor, transposed: bool, parts: int) -> Any:
    """The descriptor of a stack. A transposed matrix may have several `parts`, and a tile takes columns of each."""
    stored = (stack.mT if transposed else stack).contiguous()
    block = [parts, _COLUMNS // parts, _DEPTH] if transposed else [1, _DEPTH, _COLUMNS]
    return blocks(stored.view(len(stored) * parts, -1, stored.shape[2]), block)


def _launch(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor | None,
    lora_hidden: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None,
    topk_weights: Tensor | None,
    epilogue: str,
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
    operands: tuple[Tensor | None, Tensor | None] = (None, None),
    dtopk_weights: Tensor | None = None,
    activation: Activation = PLAIN,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    _, depth, width = weight.shape
    transposed = weight.stride(2) != 1
    parts = 2 if epilogue == "swiglu" and not activation.interleaved else 1
    lora = (None, None)
    lora_transposed = transposed
    rank = 0
    if lora_hidden is not None and lora_b is not None:
        lora_hidden, lora_b = padded_lora(lora_hidden, lora_b)
        if scales:
            lora_transposed = lora_b.stride(2) != 1
        lora = (ragged_blocks(lora_hidden), _matrices_of(lora_b, lora_transposed, parts))
        rank = lora_hidden.shape[1]
    m_tiles = list_m_tiles(offsets, len(x if tokens is None else tokens))
    n_tiles = triton.cdiv(width, _COLUMNS)
    last_depth = max(triton.next_power_of_2(rank % _DEPTH or _DEPTH), 16)
    layouts = (transposed, lora_transposed, bool(scales and scales[1].shape[1] > 1))
    in_step = group_m(n_tiles) > 1 and not scales and not arch.runs_collectives()
    programs, quota = programs_and_quota(m_tiles.capacity * n_tiles, x.device)
    hopper_grouped_mm[(programs,)](
        *(ragged_blocks(x) if tokens is None else x, tokens, _matrices_of(weight, transposed, parts), *lora),
        *(m_tiles.table, m_tiles.taken),
        *(None if each is None else ragged_blocks(each) for each in (*operands, *outputs)),
        *(dtopk_weights, bias, topk_weights, *(scales or (None, None)), quota),
        Form(depth, width, rank, *layouts, group_m(n_tiles), in_step, last_depth, epilogue, **activation._asdict()),
        **LAUNCH,
    )


def grouped_mm_into(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    out: Tensor,
    tokens: Tensor | None,
    lora_hidden: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None,
    topk_weights: Tensor | None,
    onto: Tensor | None = None,
    scales: tuple[Tensor, Tensor] | None = None,
) -> None:
    """`grouped_mm` into `out`, with `onto` added. With their `scales`, x and the transposed weight are FP8."""
    if scales:
        x = x.view(torch.bfloat16)
        weight = weight.mT.view(torch.bfloat16).mT
    operands = (x, weight, offsets, tokens, lora_hidden, lora_b, bias, None if bias is None else topk_weights)
    _launch(*operands, "product" if onto is None else "residual", (out, None, None), (onto, None), scales=scales)


def _halves(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, 1)
    return gate, up


def grouped_mm_swiglu(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    lora_hidden: Tensor | None,
    lora_b: Tensor | None,
    bias: Tensor | None,
    topk_weights: Tensor,
    activation: Activation,
    keeps_gate_up: bool,
) -> tuple[Tensor, Tensor | None]:
    gate_up = x.new_empty(len(tokens), weight.shape[2]) if keeps_gate_up else None
    act = x.new_empty(len(tokens), weight.shape[2] // 2)
    kept = (gate_up, None) if gate_up is None or activation.interleaved else _halves(gate_up)
    operands = (x, weight, offsets, tokens, lora_hidden, lora_b, bias, topk_weights)
    _launch(*operands, "swiglu", (kept[0], kept[1], act), activation=activation)
    return act, gate_up


def grouped_mm_swiglu_backward(
    dy: Tensor,
    weight: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    topk_weights: Tensor,
    activation: Activation,
    needs_act: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    width = weight.shape[2]
    dgate_up = torch.empty_like(gate_up)
    act = dy.new_empty(len(tokens), width) if needs_act else None
    partials = dy.new_empty(len(tokens), triton.cdiv(width, _COLUMNS), dtype=torch.float32)
    operands = (dy, weight, offsets, tokens, None, None, None, topk_weights)
    _launch(*operands, "swiglu_backward", (*_halves(dgate_up), act), _halves(gate_up), partials, activation)
    return dgate_up, partials.sum(1), act
