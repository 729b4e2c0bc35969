"""`python -m benchmarks.layer`: one MoE layer of Qwen3-30B-A3B, forward and backward, beside compiled transformers.

Both sides include the norm, the router and the residual, and write fresh weight gradients.
"""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeRMSNorm, Qwen3MoeSparseMoeBlock

from benchmarks.workloads import SLICE
from headrace.kernels.attention.backend import Packing
from headrace.kernels.forest import Forest
from headrace.model.build import build_model
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.stage import Gradient, Stage, Tape
from headrace.model.families.registry import describe
from headrace.model.spec import Spec
from headrace.runtime.buffers import StepSums

ROWS, SEQ_LEN = 8, 4096
Step = Callable[[Tensor], Tensor]  # from the layer's input to its gradient


def _routed_stages(spec: Spec, device: torch.device) -> tuple[Stage, ...]:
    """The stages of the first layer, without its attention."""
    return build_model(spec, SEQ_LEN, 0.0, device).blocks[1][1:]


def random_weights(spec: Spec, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    stages = _routed_stages(spec, device)
    shapes = {role: weight.shape for stage in stages for role, weight in stage.weights.items()}
    weights = {role: torch.randn(shape, device=device, dtype=dtype) * 0.02 for role, shape in shapes.items()}
    weights["mlp_norm"].fill_(1)
    weights["router"][:, 0] = torch.arange(spec.experts, device=device) < spec.top_k  # See `random_input`.
    return weights


def random_input(like: Tensor, skewed: bool) -> Tensor:
    """Random hidden states. Their first channel routes alternate tokens to the first experts, and the rest away."""
    x = torch.randn_like(like)
    x[0::2, 0], x[1::2, 0] = 8 * skewed, -8 * skewed
    return x


def ours(spec: Spec, weights: dict[str, Tensor], dy: Tensor, rows: int) -> tuple[Step, LossSums]:
    device = dy.device
    stages = _routed_stages(spec, device)
    gradients = {role: Gradient(torch.empty_like(weight), accumulate=False) for role, weight in weights.items()}
    grid, one = torch.ones(rows, len(dy) // rows, dtype=torch.int32, device=device), torch.ones(1, device=device)
    forest = Forest(grid, grid, grid)
    batch = Batch(grid.flatten(), grid.flatten(), forest, grid, one, one, one.expand(rows, 1), Packing(1, False))
    loss_sums = StepSums.zeros(spec, 1, device).loss_sums

    def step(x: Tensor) -> Tensor:
        tapes, flow = [Tape(saving=True) for _ in stages], {"hidden": x}
        for stage, tape in zip(stages, tapes, strict=True):
            flow = stage.forward(weights, flow, batch, tape, loss_sums)
        flow = {"hidden": dy}
        for stage, tape in zip(stages[::-1], tapes[::-1], strict=True):
            flow = stage.backward(weights, gradients, flow, batch, tape)
        return flow["hidden"]

    return step, loss_sums


def theirs(spec: Spec, weights: dict[str, Tensor], dy: Tensor, compiled: bool = True) -> Step:
    spec.config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = torch.nn.Sequential(
            Qwen3MoeRMSNorm(spec.hidden_size, spec.config.rms_norm_eps), Qwen3MoeSparseMoeBlock(spec.config)
        )
    names = {"0.weight": "mlp_norm", "1.gate.weight": "router"}
    names |= {"1.experts.gate_up_proj": "fc1", "1.experts.down_proj": "fc2"}
    layer.load_state_dict({name: weights[role] for name, role in names.items()}, assign=True)
    forward = torch.compile(lambda x: x + layer(x[None])[0], disable=not compiled)

    def step(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward(x), [x, *layer.parameters()], dy)[0]

    return step


def milliseconds(step: Step, x: Tensor, repeats: int = 40) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for mark in marks:
        step(x)
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def main() -> None:
    torch.manual_seed(0)
    spec, device = describe(SLICE)[1], torch.device("cuda")
    weights = random_weights(spec, device, torch.bfloat16)
    dy = torch.randn(ROWS * SEQ_LEN, spec.hidden_size, device=device, dtype=torch.bfloat16)
    flops = 6 * len(dy) * spec.hidden_size * (3 * spec.top_k * spec.config.moe_intermediate_size + spec.experts)
    step, loss_sums = ours(spec, weights, dy, ROWS)
    sides = {"headrace": step, "compiled transformers": theirs(spec, weights, dy)}
    for skewed in (False, True):
        x = random_input(dy, skewed)
        loss_sums.tokens_per_expert.zero_()
        step(x)
        busiest = loss_sums.tokens_per_expert[0].topk(spec.top_k).values.sum() / loss_sums.tokens_per_expert.sum()
        print(f"The {spec.top_k} busiest experts get {busiest:.1%} of the assignments")
        for side, run in sides.items():
            time = milliseconds(run, x)
            print(f"{side:22}{time:7.2f} ms{flops / time / 1e9:5.0f} TFLOP/s", flush=True)


if __name__ == "__main__":
    main()
