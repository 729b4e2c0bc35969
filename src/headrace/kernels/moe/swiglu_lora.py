"""SwiGLU's backward between two adapted projections of experts, with the LoRA factors that lie on either side of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.kernels.basic.swiglu import Activation, swiglu_backward
from headrace.kernels.moe.grouped_mm import lora_wgrad
from headrace.kernels.moe.lora_backward import count_spans, lora_b_backward
from headrace.kernels.quant.fp8 import Operand
from headrace.kernels.selection import kernel

CHUNK_COLUMNS = 64  # of the activation, which share a partial sum on a GPU


class LoraInput(NamedTuple):
    """What the backward of an adapter's B takes from its forward."""

    lora_hidden: Tensor
    b: Tensor
    scale: float


class SwigluGradients(NamedTuple):
    dgate_up: Tensor
    dtopk_weights: Tensor
    dlora_hidden: Tensor  # FC1's
    db: Tensor  # FC1's, in fp32


@kernel
def swiglu_lora_backward(
    dact: Tensor,
    gate_up: Tensor,
    topk_weights: Tensor,
    offsets: Tensor,
    activation: Activation,
    fc1: LoraInput,
    dlora_hidden: Tensor,
    da: Tensor,
    accumulate: bool,
) -> SwigluGradients:
    """A gated `swiglu_backward`, with the backward of the two factors beside it: FC1's B, and FC2's A.

    `dlora_hidden` is FC2's, and the gradient of its A is written, or added, to da [E, r, I]. The ranks are equal,
    and at most `MAX_ONE_PASS_RANK`.
    """
    dgate_up = torch.empty_like(gate_up)
    act = torch.empty_like(dact)
    dtopk_weights = swiglu_backward(dact, gate_up, topk_weights, None, activation, Operand(dgate_up), Operand(act))
    lora_wgrad(dlora_hidden, act, offsets, da, accumulate, None, None)
    db = torch.empty_like(fc1.b, dtype=torch.float32)
    dlora_hidden = lora_b_backward(dgate_up, fc1.b, offsets, None, fc1.scale, fc1.lora_hidden, db, False)
    return SwigluGradients(dgate_up, dtopk_weights, dlora_hidden, db)


def partials_bytes(rows: int, experts: int, width: int, rank: int) -> int:
    """The memory of that kernel's partial sums and of `db`, where the activation is [rows, width]."""
    chunks = -(-width // CHUNK_COLUMNS)
    segments = count_spans(rows, experts, chunks) + experts
    return 4 * (chunks * rows * (rank + 1) + (3 * segments + 2 * experts) * width * rank)
