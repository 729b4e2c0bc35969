"""`--exchange peer` against the collective. CPUs run it on shared files, and GPUs on symmetric memory."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.cli.launch import rank_environment
from headrace.runtime.moe.message_dispatchers import PeerDispatcher
from headrace.runtime.moe.token_dispatcher import Capacity
from headrace.schedule.exchange import PeerExchange
from headrace.schedule.mesh import Mesh
from headrace.schedule.plan import COMPUTE, Communicator
from tests.ranks import on_ranks
from tests.runtime.faults import Stopwatch, poison
from tests.runtime.test_offload import LENGTHS, steps
from tests.tiny import FAMILIES, Run, command, documents, save_model, write_jsonl

# It has a shared expert, and a bias with which to keep tokens from an expert.
MODEL = FAMILIES["glm4_moe"] | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}


def save_with_idle_experts(folder, config):
    """No token goes to the last two experts, which are all that the last of four ranks has."""
    save_model(folder, config)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.endswith("e_score_correction_bias")):
        tensors[name][-2:] = -9
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_with_idle_experts(tmp_path_factory.mktemp("peer"), MODEL)


def spoil_symmetric_buffers(run):
    """After each use, as nothing may count on what an earlier exchange left there."""
    trainer = run.trainer
    perform = run.trainer.perform
    world = run.config.world

    def spoiling(op):
        perform(op)
        if op.use and op.group:
            next(iter(world._symmetric_buffers.values()))[-1].own.fill_(255)

    trainer.perform = spoiling


def beside_the_collective(world, model, device):
    """In the fourth step only one rank has any token to send."""
    options = {"device": device, "dtype": "bfloat16", "ep": world.size, "micro_batch_size": 1, "aux_loss_coef": 0.1}
    options |= {"recompute": world.size == 2, "world": world}
    collective = Run(model, cuda_graph="off", **options)
    results = {"collective": steps(collective)}
    assert not collective.trainer.executor.step_sums.loss_sums.tokens_per_expert[:, -2:].any()
    for mode in ("off", "full", "local") if device == "cuda" else ("off",):
        run = Run(model, cuda_graph=mode, exchange="peer", **options)
        run.trainer.executor.set_capacity(Capacity(3, 5))
        poison(run.trainer)
        spoil_symmetric_buffers(run)
        watch = Stopwatch(run.trainer) if device == "cuda" else None

        def delay(step, watch=watch):
            if watch:
                watch.hold(20, lambda op: op.use and op.group and step % world.size == world.rank)

        results[mode] = steps(run, before=delay)
        assert run.trainer.executor.capacity.tokens_per_peer > 3
    return results


@pytest.mark.parametrize("ranks", [2, 4])
def test_six_steps_equal_the_collectives_through_an_overflow_poison_and_delays(model, ranks, device):
    for results in on_ranks(ranks, beside_the_collective, model, device, gpu=device == "cuda"):
        assert torch.tensor(results["collective"][0]).isfinite().all()
        assert [mode for mode, result in results.items() if result != results["collective"]] == []


def written(world, device):
    """The bytes of this rank's buffer that a dispatch and a combine write, and those of its real tokens."""
    device = world.select_gpu() if device == "cuda" else torch.device("cpu")
    tokens = 256
    top_k = 4
    width = 512
    local = 8
    ranks = world.size
    group = world.group(Mesh(ranks, ep=ranks), Communicator("ep", COMPUTE), device)
    buffer = world.symmetric_buffer(group, PeerExchange().buffer_bytes(ranks, tokens, 2 * width, top_k), device)
    dispatcher = PeerDispatcher(group, local, tokens, buffer)
    swap = buffer.swap
    changed = []

    def counted(*arguments):
        buffer.own.fill_(255)
        (wait := swap(*arguments))()
        changed.append(2 * int((buffer.own.view(torch.int16) != -1).sum()))
        return wait

    buffer.swap = counted
    torch.manual_seed(0)
    everyone = torch.rand(ranks, tokens, ranks * local).topk(top_k).indices.int()
    everyone[:, 100:] = -1  # padding
    x = torch.rand(tokens, width).bfloat16().to(device)
    experts = everyone[world.rank].to(device)
    arrived = dispatcher.dispatch(x, experts, torch.rand(tokens, top_k).to(device), overlap=False)()
    back = dispatcher.combine(arrived.rows, arrived.handle, None)
    visits = torch.stack([(everyone // local == rank).any(2) for rank in range(ranks)], 2)  # [sender, token, receiver]
    assert torch.equal(back, (x.float() * visits[world.rank].sum(1, keepdim=True).to(device)).bfloat16())
    return sum(changed), 2 * width * int(visits[..., world.rank].sum() + visits[world.rank].sum())


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_bytes_written_are_within_5_percent_of_the_real_tokens(ranks, device):
    for counted, real in on_ranks(ranks, written, device, gpu=device == "cuda"):
        print(f"{counted:,} bytes were written for {real:,} of tokens: {counted / real:.3f}")
        assert real <= counted < 1.05 * real


@pytest.mark.gpu
def test_when_a_rank_dies_the_others_stop_within_a_minute(model, tmp_path):
    """Without a launcher, which would end them at once."""
    data = write_jsonl(tmp_path / "data.jsonl", documents(LENGTHS[2] * 4))
    flags = f"--model {model} --data {data} --output-dir {tmp_path}/run --ep 2 --exchange peer --max-steps 100000"
    words = [sys.executable, "-m", "headrace", "train", *flags.split(), "--seq-len", "32", "--global-batch-size", "4"]
    ranks = [subprocess.Popen(words, env=rank_environment(rank, 2, str(tmp_path))) for rank in range(2)]
    try:
        metrics = Path(tmp_path, "run", "metrics.jsonl")
        while not (metrics.exists() and len(metrics.read_text().splitlines()) > 3):
            assert [rank.poll() for rank in ranks] == [None, None]
            time.sleep(0.2)
        os.kill(ranks[1].pid, signal.SIGKILL)
        died = time.monotonic()
        assert ranks[0].wait(60) != 0
        print(f"The other rank stopped after {time.monotonic() - died:.1f} s")
    finally:
        for rank in ranks:
            rank.kill()


def test_a_group_that_leaves_its_nvlink_domain_is_refused(model, capsys):
    assert command("plan", model=model, nproc=16, ep=16, exchange="peer", hardware="h100", global_batch_size=16) == 2
    assert "needs each --ep group in one NVLink domain, and those have 8 ranks" in capsys.readouterr().err
