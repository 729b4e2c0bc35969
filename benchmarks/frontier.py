"""`python -m benchmarks.frontier`: DeepSeek-V4-Pro, cut to 30 layers and MTP, on 256 GB300s. All of it is simulated."""

from pathlib import Path

from headrace.cli.commands.plan.forecast import make_forecast
from headrace.config import load_options
from headrace.planner.advice import describe_batch
from headrace.planner.costs import seconds
from headrace.planner.hardware import load_hardware
from headrace.planner.simulate import simulate
from headrace.schedule.build import Variant
from headrace.schedule.verify import verify

if __name__ == "__main__":
    hardware = load_hardware("gb300")
    strategy = make_forecast(load_options(Path(__file__).with_name("frontier.yaml"), {}), hardware).strategy
    print(f"Simulated peak {strategy.memory.peak / 2**30:.0f} GiB, in {describe_batch(strategy)}")
    for name, variant in {"merged, late events": Variant(merged=True, late_events=True), "split": Variant()}.items():
        verify(plan := strategy.training_plan(variant))
        result = simulate(plan, hardware, strategy.costs)
        print(f"{name:20}{1000 * result.step:7,.0f} ms, of which {1000 * result.exposed:,.0f} are exposed transfers")
    for kind in ("attention", "dispatch", "fc2", "collapse", "expand"):
        uses = [op for op in plan.ops if op.use and kind in plan.model_graph.stages[op.use.stage].kind.split()[-1]]
        print(f"  {kind:18}{1000 * sum(seconds(strategy.costs.work(op), hardware) for op in uses):7,.0f} ms of kernels")
