"""The launches of the cache's kernels, from a prefill and a decode step of real layers on tensors without data."""

import torch

from benchmarks.workloads import WORKLOADS
from headrace.model.core.cached_batches import decode_batch, prefill_batch
from tests.model.decoding import Decoder
from tests.planner.tracing import as_on_a_gpu

_SLOTS = 64
_CASES = [(name, torch.bfloat16) for name in ("slice", "gpt-oss", "moonlight", "qwen3.5", "gemma4", "nemotron", "v4")]
_CASES += [(name, torch.float32) for name in ("moonlight", "gemma4")]  # They have the widest heads.


def trace_cache(launch, capability):
    """`launch` gets each of those kernels and its arguments."""

    def launch_own(kernel, *arguments, **keywords):
        if kernel.fn.__module__.startswith("headrace.kernels.cache."):
            launch(kernel, *arguments, **keywords)

    for name, dtype in _CASES:
        with as_on_a_gpu(launch_own, capability):
            decoder = Decoder(WORKLOADS[name].config, "meta", _SLOTS, 4096, dtype)
            decoder.forward(prefill_batch(decoder.cache, [[1] * 100, [2] * 30], [0, 1]))
            decoder.forward(decode_batch(decoder.cache, *torch.zeros(3, _SLOTS, dtype=torch.int32, device="meta")))
