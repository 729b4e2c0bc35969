"""A model with random weights, whose stages run over a cache that starts as garbage."""

import copy
from dataclasses import replace

import torch

from headrace.kernels.quant.weight_formats import quantize
from headrace.model.build import build_model, build_sampled_model
from headrace.model.core.cache import Cache
from headrace.model.core.cached_batches import decode_batch, prefill_batch
from headrace.model.core.stage import Tape
from headrace.model.core.stored import stored_entries
from headrace.model.decoding import cache_layout, decoding_stages
from headrace.model.families.registry import describe
from headrace.runtime.buffers import StepSums


def model_of(config, max_length, device="cpu", **settings):
    device = torch.device(device)
    trained = build_model(describe(copy.deepcopy(config))[1], max_length, 0.0, device, **settings)
    return build_sampled_model(trained, max_length, device)


def garbage(size, device="cpu"):
    """Bytes that are NaN in every float format."""
    return torch.full((size,), 255, dtype=torch.uint8, device=device)


def _random(weight, dtype):
    if weight.constants:
        return torch.tensor(weight.constants)
    if weight.init == "experts":
        return torch.rand(weight.shape[0], weight.shape[1] + 2).argsort()[:, 2:]
    if weight.init == "A_log":  # Slow decays, so that a state from long ago still shows.
        return torch.linspace(-4, 1, weight.size, device=torch.get_default_device()).to(dtype)
    if weight.kind in ("vector", "buffer"):
        values = torch.randn(weight.shape) * 0.3 + (weight.init == "ones")
        return values if weight.dtype else values.to(dtype)
    return (torch.randn(weight.shape) * (0.7 * max(weight.sides[1], 1) ** -0.5)).to(dtype)


def _stored(weight, dtype):
    values = _random(weight, dtype).flatten()
    if weight.quant is None:
        return {"value": values}
    qdata = {kind: torch.empty(weight.quant.count(kind, weight.size), dtype=torch.uint8) for kind in weight.quant.qdata}
    quantize(values, weight.quant, list(qdata.values()))
    return qdata


class Decoder:
    """Its cache lies in two pieces at odd addresses. A slot gets its pages in a random order, as it needs them."""

    def __init__(self, config, device="cpu", slots=4, max_length=40, dtype=torch.float32, **settings):
        torch.manual_seed(0)
        self.device = device
        self.model = model_of(config, max_length, device, **settings)
        self.stages = decoding_stages(self.model)
        declared = dict.fromkeys(weight for stage in self.stages for weight in stage.weights.values())
        with torch.device(device):
            self.stored = {weight: _stored(weight, dtype) for weight in declared}
        layout = cache_layout(self.model, dtype, max_length)
        pages = slots * layout.pages_per_sequence
        size = layout.nbytes(slots, pages)
        self.cache = Cache(layout, garbage(size * 3 // 2 + 3, device)[3:].chunk(2), slots, pages)
        self.cache.table.fill_(1 << 30)
        self.free_pages = torch.randperm(pages).tolist()
        self.lengths = [0] * slots
        self.loss_sums = StepSums.zeros(self.model.spec, 1, torch.device(device)).loss_sums

    def forward(self, batch):
        flow = {}
        for stage in self.stages:
            weights = {}
            for role, weight in stage.weights.items():
                weights |= stored_entries(role, weight, self.stored[weight])
            flow = stage.forward(weights, flow, batch, Tape(saving=False), self.loss_sums)
        return flow["hidden"]

    def grow(self, slot, length):
        size = self.cache.layout.page_size
        for page in range(-(-self.lengths[slot] // size), -(-length // size)):
            self.cache.table[slot, page] = self.free_pages.pop()
        self.lengths[slot] = length

    def fork(self, source, target):
        """The target shares the source's full pages, and gets a copy of the last one and of the slot."""
        full = self.lengths[source] // self.cache.layout.page_size
        table = self.cache.table
        table[target, :full] = table[source, :full]
        self.lengths[target] = full * self.cache.layout.page_size
        self.grow(target, self.lengths[source])
        self.cache.copy_pages(table[source, full : full + 1], table[target, full : full + 1])
        self.cache.copy_slots(*torch.tensor([[source], [target]], device=self.device))

    def _rows(self, batch, texts):
        sizes = [len(text) for text in texts]
        return self.forward(batch)[: sum(sizes)].split(sizes)

    def whole(self, texts):
        """The last hidden states of each text from the training forward, which leaves the cache alone."""
        return self._rows(replace(prefill_batch(self.cache, texts, [0] * len(texts)), cache=None), texts)

    def prefill(self, texts, slots):
        for text, slot in zip(texts, slots, strict=True):
            self.lengths[slot] = 0
            self.grow(slot, len(text))
        used = [(text, slot) for text, slot in zip(texts, slots, strict=True) if text]
        return self._rows(prefill_batch(self.cache, *zip(*used, strict=True)), texts)

    def _captured(self, batch):
        self.forward(batch)  # All slots are idle in the warm-up.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden = self.forward(batch)

        def replay():
            graph.replay()
            return hidden

        return replay

    def decode(self, texts, slots):
        """Feeds each slot its text, a token a step. On a GPU the step is a CUDA graph."""
        inputs = torch.zeros(3, self.cache.slots, dtype=torch.int32, device=self.device)
        batch = decode_batch(self.cache, *inputs)
        step = self._captured(batch) if self.device == "cuda" else lambda: self.forward(batch)
        steps = []
        for number in range(max(map(len, texts))):
            inputs[2] = 0
            for text, slot in zip(texts, slots, strict=True):
                if number < len(text):
                    self.grow(slot, self.lengths[slot] + 1)
                    inputs[:, slot] = torch.tensor([text[number], self.lengths[slot] - 1, self.lengths[slot]])
            steps.append(step().clone())
        hidden = torch.stack(steps, 1)
        assert hidden.isfinite().all()
        return [hidden[slot, : len(text)] for text, slot in zip(texts, slots, strict=True)]
