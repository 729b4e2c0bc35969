"""The sampler's work on the device: the eager prefill, and the decode step, which is one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.base.images import PlacedImage
from headrace.engine.graphs import capture_function
from headrace.engine.image_buffers import ImageBuffers
from headrace.engine.residence import Resident
from headrace.engine.runner import Timestamp
from headrace.engine.sampler.requests import Request
from headrace.engine.sampler.scheduler import ON_DEVICE, PARKING_SLOTS, Copy, Decode, Prefill, Work
from headrace.engine.sampler.sizing import SamplerShape
from headrace.engine.tower import VisionTower
from headrace.engine.uploads import upload
from headrace.model.build import Model, build_sampled_model
from headrace.model.core.batch import Batch
from headrace.model.core.cache import Cache
from headrace.model.core.cached_batches import decode_batch, prefill_batch
from headrace.model.core.images import ImageInputs, rope_shift_after
from headrace.model.core.stage import Flow, Tape
from headrace.model.decoding import decoding_stages
from headrace.model.objectives.policy import TEMPERATURE
from headrace.model.objectives.sampling import DRAWN, DRAWN_LOGPROB, NOISE_KEY, SAMPLING, TOP_K, TOP_P, noise_key
from headrace.model.parts.router import REPLAY, RouterStage
from headrace.runtime.buffers import StepSums

_COPIED_TOGETHER = 16  # slots. A copy goes through a temporary tensor, and a recurrent state has megabytes.


class PromptRouting(NamedTuple):
    request: Request
    routing: Tensor  # on the host


class StepResults(NamedTuple):
    """One step's results on the host, by slot. They are valid once the device has reached `done`."""

    decodes: list[Decode]
    tokens: Tensor
    logprobs: Tensor
    routing: Tensor | None
    prompts: list[PromptRouting]
    done: Timestamp


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


def _in_rows(prefills: Sequence[Prefill], tokens: int) -> Iterator[list[Prefill]]:
    """The prefills that have any tokens, in runs of up to so many tokens. A longer one is a run of its own."""
    row: list[Prefill] = []
    length = 0
    for prefill in (x for x in prefills if x.ids):
        if row and length + len(prefill.ids) > tokens:
            yield row
            row = []
            length = 0
        row.append(prefill)
        length += len(prefill.ids)
    if row:
        yield row


class ModelRunner:
    """A model's stages on resident weights and a cache. It queues each step, and never waits for the device."""

    def __init__(
        self,
        trained: Model,
        resident: Resident,
        shape: SamplerShape,
        keeps_routing: bool,
        tower: VisionTower | None = None,
    ) -> None:
        self.resident = resident
        self.tower = tower
        self.shape = shape
        self.cache = Cache(shape.layout, resident.memory, shape.slots + PARKING_SLOTS, shape.pages)
        self.device = device = self.cache.table.device
        self._model = build_sampled_model(trained, shape.layout.max_length, device)
        spec = self._model.spec
        self._stages = [(stage, resident.weights(stage)) for stage in decoding_stages(self._model)]
        self._head_weights = resident.weights(self._model.head)
        self._loss_sums = StepSums.zeros(spec, 1, device).loss_sums  # Nothing reads them.
        self._keeps_routing = keeps_routing and bool(spec.experts)

        self._inputs = torch.zeros(3, shape.slots, dtype=torch.int32, device=device)  # tokens, positions and lengths
        self._columns = {
            name: torch.full((shape.slots,), column.absent, dtype=column.dtype, device=device)
            for name, column in SAMPLING.columns.items()
        }
        routing_shape = (shape.slots, len(spec.routers), spec.top_k)
        self._routing = torch.zeros(routing_shape, dtype=torch.int16, device=device)
        tokens, positions, lengths = self._inputs
        batch = decode_batch(self.cache, tokens, positions, lengths)
        self._rope_shifts = None
        if tower and tower.vision.rope_sections:
            self._rope_shifts = torch.zeros(shape.slots, 3, dtype=torch.int32, device=device)
            batch = replace(batch, images=ImageInputs(rope_shifts=self._rope_shifts))
        self._batch = replace(batch, objective=SAMPLING, columns=self._columns)
        self._replay: Callable[[], None] | None = None

        # The host's copies of what stays the same from step to step.
        self._table = np.zeros(self.cache.table.shape, np.int32)
        self._settings = {name: np.zeros(shape.slots) for name in (TEMPERATURE, TOP_K, TOP_P)}
        self._settings[NOISE_KEY] = np.zeros(shape.slots, np.int64)
        self._slot_shifts = np.zeros((shape.slots, 3), np.int32)

    def _forward(self, batch: Batch) -> tuple[Flow, Tensor | None]:
        """The flow before the head, and each token's experts [T, layers with experts, top_k] if they are kept."""
        flow: Flow = {}
        experts = []
        for stage, weights in self._stages:
            flow = stage.forward(weights, flow, batch, Tape(saving=False), self._loss_sums)
            if self._keeps_routing and isinstance(stage, RouterStage):
                experts.append(flow["experts"])
        return flow, torch.stack(experts, 1) if experts else None

    def decode_step(self) -> None:
        """Feeds each slot its token, and draws the next. All that varies between steps is in fixed buffers."""
        tokens = self._batch.tokens
        torch.where(tokens == ON_DEVICE, self._columns[DRAWN], tokens, out=tokens)
        flow, routing = self._forward(self._batch)
        self._model.head.loss(self._head_weights, None, flow, self._batch, self._loss_sums)
        if routing is not None:
            self._routing.copy_(routing)

    def capture(self, stream: torch.cuda.Stream) -> None:
        """Captures the decode step. In the warm-up every slot is idle, so it leaves the cache alone."""
        self._inputs.zero_()
        self._replay = capture_function(self.decode_step, stream)

    def close(self) -> None:
        """Destroys the graph now, whoever still holds this runner."""
        self._replay = None

    def submit(self, work: Work, prefill_tokens: int) -> StepResults:
        self._copy_slots(work.early_forks)
        prompts = [x for row in _in_rows(work.prefills, prefill_tokens) for x in self._prefill(row)]
        self._copy_slots(work.forks)
        if work.page_copies:
            self.cache.copy_pages(*self._upload_copies(work.page_copies))
        self._load(work.decodes)
        launch = self._replay or self.decode_step
        launch()
        tokens = _to_host(self._columns[DRAWN])
        logprobs = _to_host(self._columns[DRAWN_LOGPROB])
        routing = _to_host(self._routing) if self._keeps_routing else None
        return StepResults(work.decodes, tokens, logprobs, routing, prompts, Timestamp(self.device))

    def _upload_copies(self, copies: Sequence[Copy]) -> Tensor:
        indices = torch.empty(2, len(copies), dtype=torch.int64, device=self.device)
        upload(indices, np.array(copies).T.copy())
        return indices

    def _copy_slots(self, copies: Sequence[Copy]) -> None:
        if copies and self.shape.layout.slot_bytes:
            for sources, targets in self._upload_copies(copies).split(_COPIED_TOGETHER, 1):
                self.cache.copy_slots(sources, targets)

    def _prefill(self, row: Sequence[Prefill]) -> list[PromptRouting]:
        """Writes the cache, and returns the routing of the prompts that had none yet."""
        for prefill in row:
            self._table[prefill.slot, : len(prefill.pages)] = prefill.pages
        upload(self.cache.table, self._table)
        batch = prefill_batch(self.cache, [x.ids for x in row], [x.slot for x in row])
        starts = np.cumsum([0, *(len(x.ids) for x in row[:-1])])
        known = [x.answer.routing_so_far() for x in row]
        columns = self._replay_column(len(batch.tokens), starts, known)
        images = self._image_inputs(row, starts, len(batch.tokens))
        _, routing = self._forward(replace(batch, columns=columns, images=images))
        if routing is None:
            return []
        routing = _to_host(routing.short())
        return [
            PromptRouting(prefill.answer.request, routing[start : start + len(prefill.ids)])
            for prefill, start, earlier in zip(row, starts, known, strict=True)
            if earlier is None
        ]

    def _image_inputs(self, row: Sequence[Prefill], starts: np.ndarray, tokens: int) -> ImageInputs | None:
        """Runs the tower on the prompts' images, if they have any."""
        images = [
            PlacedImage(image, start + places)
            for prefill, start in zip(row, starts, strict=True)
            for image, places in prefill.answer.request.images
        ]
        if not images:
            return None
        assert self.tower is not None, "A prompt has images, and the tower is not loaded."
        subtree_sizes = np.concatenate([np.arange(len(x.ids), 0, -1) for x in row])
        buffers = ImageBuffers(self.tower, (1, 1, tokens), slice(0, tokens))
        buffers.load([images], np.pad(subtree_sizes, (0, tokens - len(subtree_sizes)))[None])
        return buffers.inputs(0)

    def _replay_column(self, tokens: int, starts: np.ndarray, known: list[np.ndarray | None]) -> dict[str, Tensor]:
        """The column by which recomputed tokens take the experts that they took before, which the trainer will get."""
        if all(routing is None for routing in known):
            return {}
        spec = self._model.spec
        experts = np.full((tokens, spec.layers, spec.top_k), -1, np.int16)
        for start, routing in zip(starts, known, strict=True):
            if routing is not None:
                experts[start : start + len(routing), list(spec.routers)] = routing
        column = torch.empty(experts.shape, dtype=torch.int16, device=self.device)
        upload(column, experts)
        return {REPLAY: column}

    def _load(self, decodes: Sequence[Decode]) -> None:
        inputs = np.zeros(self._inputs.shape, np.int32)
        for _, slot, token, position, pages in decodes:
            inputs[:, slot] = token, position, position + 1
            self._table[slot, len(pages) - 1] = pages[-1]
        started = [decode for decode in decodes if decode.token != ON_DEVICE]
        for answer, slot, _, _, pages in started:
            params = answer.request.params
            self._table[slot, : len(pages)] = pages
            self._settings[TEMPERATURE][slot] = params.temperature
            self._settings[TOP_K][slot] = min(params.top_k, self._model.spec.vocab_size)
            self._settings[TOP_P][slot] = params.top_p
            self._settings[NOISE_KEY][slot] = noise_key(params.seed, answer.request.index, answer.number)
            self._slot_shifts[slot] = sum(rope_shift_after(image) for image, _ in answer.request.images)
        if started:
            for name, values in self._settings.items():
                upload(self._columns[name], values)
            if self._rope_shifts is not None:
                upload(self._rope_shifts, self._slot_shifts)
        upload(self._inputs, inputs)
        upload(self.cache.table, self._table)
