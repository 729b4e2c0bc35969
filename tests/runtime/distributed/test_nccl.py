"""Real NCCL ranks, which share the GPU if there is only one. Starting them is slow, so each job does many runs."""

import pytest
import torch

from headrace.checkpoint.formats.manifest import Progress
from headrace.checkpoint.write.saver import Saver
from headrace.data import pack
from headrace.engine.evaluation import evaluate
from headrace.runtime.distributed.context import DistContext
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.schedule.build import Variant
from tests.ranks import on_ranks
from tests.runtime.faults import Stopwatch, poison
from tests.tiny import FAMILIES, Run, assert_close, documents, figures, save_model

pytestmark = pytest.mark.gpu

# Three layers are the fewest that make every chain use a buffer again.
MODEL = FAMILIES["granitemoe"] | {"num_hidden_layers": 3}
BF16 = {"device": "cuda", "dtype": "bfloat16", "aux_loss_coef": 0.1, "micro_batch_size": 1}
RATES = [1e-2, 3e-3, 0.0, 2e-2, 1e-3, 5e-3]
LENGTHS = [[32, 20, 11, 30, 9, 17], [5, 4, 30, 31], [32, 32, 32, 32], [7], [16, 16, 15, 14, 29], [25, 6, 21, 28]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("nccl"), MODEL)


def six_steps(run, before=lambda step: None):
    outcomes = []
    for step, (lengths, rate) in enumerate(zip(LENGTHS, RATES, strict=True)):
        before(step)
        outcomes += figures(run.step(documents(lengths, step), rate))
    run.trainer.close()
    return outcomes, run.state().tolist()


def in_every_mode(world, model, options, folder):
    def start(**more):
        return Run(model, world=world, **BF16 | options | more)

    results = {"off": six_steps(start(cuda_graph="off"))}
    for mode in ("full", "local"):
        run = start(cuda_graph=mode)
        with Saver(run.storage, run.config.weights.layout, {}, world) as saver:

            def interrupt(step, run=run, saver=saver):
                if step == 3:
                    evaluate(run.loaded, pack(documents(LENGTHS[1]), 32, seed=0))
                    saver.save_checkpoint(folder, Progress(step, step, {}), keep=None)

            results[f"{mode}, evaluated and saved"] = six_steps(run, interrupt)

        run = start(cuda_graph=mode, variant=Variant(blocking=True))
        poison(run.trainer)
        results[f"{mode}, blocking, poisoned"] = six_steps(run)

        run = start(cuda_graph=mode)
        poison(run.trainer)
        watch = Stopwatch(run.trainer)
        streams = run.trainer.executor.plan.streams
        assert len(streams) <= 6

        def delay(step, watch=watch, streams=streams):
            watch.hold(20, lambda op: op.stream == streams[step % len(streams)])

        results[f"{mode}, delayed, poisoned"] = six_steps(run, delay)

    exact = start(cuda_graph="off", dtype="float32")
    exact.step(documents(LENGTHS[0]))
    return results, exact.gradients()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"gtp": 2, "egtp": 2, "optimizer_state": "bf16"}),
        (2, {"gtp": 2, "ep": 2, "micro_batch_size": 2, "recompute": True}),
        (4, {"gtp": 4, "egtp": 2}),
        (4, {"gtp": 2, "ep": 2, "egtp": 2, "optimizer_state": "bf16"}),
    ],
    ids=["2-sharded", "2-ep", "4-sharded", "4-ep"],
)
def test_graphs_match_eager_bit_for_bit_and_eager_matches_one_rank(model, ranks, options, tmp_path):
    alone = Run(model, world=DistContext(), aux_loss_coef=0.1)
    alone.step(documents(LENGTHS[0]))
    for results, gradients in on_ranks(ranks, in_every_mode, model, options, tmp_path, gpu=True):
        assert torch.tensor(results["off"][0]).isfinite().all()
        assert [name for name, result in results.items() if result != results["off"]] == []
        assert_close(gradients, alone.gradients())


def timelines(world, model):
    def watch_run(mode, variant=None):
        counts = {}
        calls = []

        def hook(gradient):
            streams = {stream: name for name, stream in run.trainer.executor.streams.side.items()}
            calls.append((gradient.name, streams.get(torch.cuda.current_stream())))
            counts[gradient.name].add_(1)

        options = BF16 | {"gtp": 2, "egtp": 2, "micro_batch_size": 2, "cuda_graph": mode, "optimizer_state": "bf16"}
        run = Run(model, world=world, hooks=[hook], variant=variant, **options)
        counts |= {name: torch.zeros((), device=run.trainer.device) for name in run.storage.shards}
        watch = Stopwatch(run.trainer)
        times = {}
        run.trainer.prepare(run.batch(documents(LENGTHS[0])))
        for held in ("gather of layers.2.fc1", "forward of fc1 1 (micro-batch 0)", "forward of fc2 1 (micro-batch 0)"):
            first = next(op for op in watch.plan.ops if watch.plan.describe(op) == held)
            watch.hold(400, lambda op, first=first: op is first)
            run.step(documents(LENGTHS[0]))
            times[held] = watch.times()
        run.trainer.close()
        return times, calls, {name: count.item() for name, count in counts.items()}

    return {mode: watch_run(mode) for mode in ("off", "full", "local")} | {
        "late": watch_run("full", Variant(late_events=True))
    }


def overflows(world, model):
    results = {}
    for mode, capacity in [("off", None), ("full", Capacity(3, 5)), ("local", Capacity(64, 5))]:
        options = BF16 | {"gtp": 2, "ep": 2, "micro_batch_size": 2, "cuda_graph": mode}
        run = Run(model, world=world, **options)
        if capacity:
            run.trainer.executor.set_capacity(capacity)
        batches = [run.batch(documents(lengths)) for lengths in LENGTHS[:2]]
        run.trainer.prepare(batches[0])
        torch.cuda.set_sync_debug_mode("error")
        for batch in batches:
            run.trainer.submit(batch, 1e-2)
        torch.cuda.set_sync_debug_mode("default")
        results[mode] = [figures(run.trainer.finish()) for _ in batches], run.state().tolist()
        run.trainer.close()
    return results


def both(world, model):
    return timelines(world, model), overflows(world, model)


@pytest.fixture(scope="module")
def job(model):
    return on_ranks(2, both, model, gpu=True)


def forward(part, layer):
    return f"forward of {part} {layer} (micro-batch 0)"


@pytest.mark.parametrize("mode", ["off", "full", "local"])
def test_a_use_runs_while_a_later_gather_is_held_back(job, mode):
    for runs, _ in job:
        times = runs[mode][0]["gather of layers.2.fc1"]
        released, arrived = times["gather of layers.2.fc1"]
        assert times[forward("fc1", 1)][1] < times[forward("fc2", 1)][1] < released
        assert times[forward("fc1", 2)][0] >= arrived


def test_with_late_events_that_use_waits_for_the_later_gather(job):
    for runs, _ in job:
        times = runs["late"][0]["gather of layers.2.fc1"]
        assert times[forward("fc1", 1)][0] >= times["gather of layers.2.fc1"][1]


@pytest.mark.parametrize("mode", ["off", "full", "local"])
@pytest.mark.parametrize("part", ["fc1", "fc2"])
def test_the_next_blocks_weight_arrives_while_this_blocks_use_is_held_back(job, mode, part):
    for runs, _ in job:
        times = runs[mode][0][forward(part, 1)]
        started, arrived = times[f"gather of layers.2.{part}"]
        assert times[forward(part, 0)][1] <= started <= arrived < times[forward(part, 1)][0]


@pytest.mark.parametrize("mode", ["off", "full", "local"])
def test_a_hooks_work_runs_once_for_each_weight_and_step_on_the_stream_that_reduced_it(job, mode):
    for runs, _ in job:
        _, calls, counts = runs[mode]
        assert set(counts.values()) == {3}
        expected = [(name, "reduce experts" if ".fc" in name else "reduce dense") for name in counts]
        assert sorted(calls) == sorted(expected * (3 if mode == "off" else 1))


def test_an_overflow_under_graphs_is_captured_again_and_gives_the_clean_result(job):
    for _, results in job:
        assert [mode for mode, result in results.items() if result != results["off"]] == []
