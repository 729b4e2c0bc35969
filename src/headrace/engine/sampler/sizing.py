"""The sampler's sizes: the memory that it asks for, and the slots and pages that it makes of what it gets."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch

from headrace.engine.sampler.requests import Request
from headrace.engine.sampler.scheduler import PARKING_SLOTS, fewest_pages, most_pages
from headrace.kernels.scan.chunk_scan import CHUNK
from headrace.model.build import Model
from headrace.model.core.cache import CacheLayout
from headrace.model.core.costs import FP32, Sizes
from headrace.model.core.weight import Weight
from headrace.model.decoding import cache_layout, decoding_stages
from headrace.planner.images import image_costs
from headrace.planner.turns import CacheSize, Demand

MAX_SLOTS = 256
_MIN_LENGTH = 16
# Tokens in a prefill, unless one prompt has more. A CPU's attention is quadratic in all of them, not in each prompt's.
_PREFILL_TOKENS = {"cpu": 256, "cuda": 4096}
_FRAGMENTATION = 1.25
_NEGLIGIBLE = 8  # the ratio of a prefill's memory to a decode step's, past which fewer slots save next to nothing


class SamplerShape(NamedTuple):
    """The sizes for which a decode step is captured."""

    layout: CacheLayout
    slots: int
    pages: int


def decode_bytes(model: Model, layout: CacheLayout, used_experts: float, sequences: int, tokens: float) -> float:
    """The bytes that a decode step must read: the weights that it uses, and the cache of so many tokens, each once.

    `used_experts` is the share of the experts that get a token.
    """

    def read(weight: Weight) -> float:
        size = weight.size * (weight.quant.element_bytes if weight.quant else layout.dtype.itemsize)
        is_looked_up = weight.role == "embedding" and not model.spec.head.tied
        return 0 if is_looked_up else size * used_experts if weight.kind == "experts" else size

    return sum(map(read, model.weights)) + tokens * layout.page_bytes / layout.page_size + sequences * layout.slot_bytes


class Workload:
    """The requests of one turn, by rank. Every rank gets the same sizes from it.

    They follow from the requests and the `room` for activations, and not from earlier turns, since in bf16 the kernels'
    shapes affect the bits. Where that room is short, prefills are smaller, and after that there are fewer slots.
    """

    def __init__(
        self, shares: Sequence[Sequence[Request]], model: Model, dtype: torch.dtype, device: str, room: int
    ) -> None:
        self._shares = [share for share in shares if share]
        self._model = model
        self._device = device
        self._longest = max(request.longest for share in shares for request in share)
        self._slots = min(max(sum(len(request.numbers) for request in share) for share in shares), MAX_SLOTS)
        # An answer that is preempted is prefilled whole. One that is alone never is.
        self._alone = self._slots == 1
        # A power of two, so that the next turn can usually replay this one's graph.
        self.layout = cache_layout(model, dtype, max(1 << (self._longest - 1).bit_length(), _MIN_LENGTH))
        self.prefill_tokens = min(_PREFILL_TOKENS[device], self._slots * self.layout.max_length)
        while self._workspace > room and self.prefill_tokens > self._longest:
            self.prefill_tokens //= 2
        while self._workspace > room and self._slots > 1 and self._fewer_slots_help(room):
            self._slots //= 2

    def _fewer_slots_help(self, room: int) -> bool:
        """False if the longest prefill alone passes the room, and the decode step adds little to it."""
        return self._prefill_workspace <= max(room, _NEGLIGIBLE * self.decode_workspace)

    @property
    def demand(self) -> Demand:
        least = CacheSize(1 + PARKING_SLOTS, self._fewest_pages)
        wanted = CacheSize(self._slots + PARKING_SLOTS, self._most_pages(self._slots))
        return Demand(self.layout, least, wanted, self._workspace)

    @property
    def _workspace(self) -> int:
        return self._prefill_workspace + self.decode_workspace

    @property
    def _prefill_workspace(self) -> int:
        longest_prompt = max(len(request.ids) for share in self._shares for request in share)
        tokens = longest_prompt if self._alone else max(self.prefill_tokens, self._longest)
        return math.ceil(self._activation_bytes(self._sizes(tokens + -tokens % CHUNK)) * _FRAGMENTATION)

    @property
    def decode_workspace(self) -> int:
        """The bytes that the decode step's graph allocates."""
        logits = self._slots * self._model.spec.vocab_size * (self.layout.dtype.itemsize + FP32)
        return math.ceil((self.decode_activations + logits) * _FRAGMENTATION)

    @property
    def decode_activations(self) -> int:
        """A bound on the memory of a decode step before the head."""
        sizes = self._sizes(self._slots)
        reading = max(stage.decode_transient(sizes, self.layout.max_length) for stage in decoding_stages(self._model))
        return self._activation_bytes(sizes) + reading

    def shape_within(self, pieces: Sequence[int]) -> SamplerShape:
        """The most slots that have half the pages that they could use, in pieces of memory of those sizes.

        More would mostly wait or be recomputed, while their states took the pages' room.
        """

        def pages_beside(slots: int) -> int:
            return self.layout.max_pages(pieces, slots + PARKING_SLOTS)

        def is_starved(slots: int) -> bool:
            return pages_beside(slots) < max(self._fewest_pages, self._most_pages(slots) // 2)

        slots = self._slots
        if is_starved(slots):
            slots = max(bisect_left(range(1, slots), True, key=is_starved), 1)
        return SamplerShape(self.layout, slots, pages_beside(slots))

    @property
    def _fewest_pages(self) -> int:
        return fewest_pages(self._longest, self.layout.page_size)

    def _most_pages(self, slots: int) -> int:
        return max(most_pages(share, slots, self.layout.page_size) for share in self._shares)

    def _sizes(self, tokens: int) -> Sizes:
        spec = self._model.spec
        return Sizes(
            sequences=1,
            seq_len=tokens,
            hidden_size=spec.hidden_size,
            element=self.layout.dtype.itemsize,
            masked=self._device == "cpu",
            slots=tokens * spec.top_k,
            filled=tokens * spec.top_k,
            top_k=spec.top_k,
            ep_size=1,
            message=tokens,
            sent=0,
        )

    def _activation_bytes(self, sizes: Sizes) -> int:
        """A bound on a forward pass's memory: all that a layer would save for backward, and its largest transient."""
        spec = self._model.spec
        blocks = ([stage.cost(sizes) for stage in block] for block in self._model.blocks)
        layer = max(sum(x.saved for x in costs) + max(x.forward.transient for x in costs) for costs in blocks)
        routing = 3 * sizes.tokens * spec.layers * spec.top_k * torch.int32.itemsize
        features = image_costs(spec, sizes.tokens, sizes.element).features
        return layer + 2 * sizes.hidden * spec.hc_mult + routing + features
