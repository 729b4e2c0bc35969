"""Opens the model of `headrace generate`, and loads it for the sampler once the prompts are known to be good."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from headrace.checkpoint.formats.tensor_files import list_tensors
from headrace.checkpoint.read.source import Source
from headrace.checkpoint.write.hf_assets import generation_config
from headrace.cli.commands.generate.request import GenerateRequest
from headrace.config import Options
from headrace.data.chat.template import find_template
from headrace.engine.residence import Residence
from headrace.engine.sampler.requests import Answer, Request, SamplingParams
from headrace.engine.sampler.sampler import Decoding, Sampler
from headrace.engine.sampler.sizing import Workload
from headrace.errors import UserError
from headrace.model.decoding import check_rope
from headrace.model.families.family import text_settings
from headrace.model.families.quantization import quantization_of
from headrace.model.families.registry import describe
from headrace.model.objectives.policy import MIN_TEMPERATURE
from headrace.planner.turn_advice import check_turn_fits
from headrace.planner.turns import workspace_room
from headrace.runtime.distributed.context import DistContext
from headrace.train.build import check_and_replan, load_state, open_run, resolve_config
from headrace.train.logs.display import Display
from headrace.train.oom import explain_out_of_memory
from headrace.train.run_config import RunConfig
from headrace.train.sampling import context_length, default_stop_ids

# The planner sizes a forward pass that never runs here, so it is given the least.
_NO_BATCH = {"seq_len": 2, "global_batch_size": 1, "micro_batch_size": 1}


def _own_dtype(source: Source) -> str:
    """The precision for the model's own dtype, which its config states, or else its largest tensor has."""
    if quantization_of(source.config):
        return "bfloat16"
    configs = (source.config, text_settings(source.config))
    stated = next((config[key] for config in configs for key in ("dtype", "torch_dtype") if config.get(key)), None)
    if stated is None:
        tensors = list_tensors(source.weight_folder()).values()
        stated = max(tensors, key=lambda tensor: math.prod(tensor.shape)).entry.dtype
    return "float32" if stated in ("float32", "float64", "F32", "F64") else "bfloat16"


def _for_sampling(options: Options) -> Options:
    source = Source(options.model, options.tokenizer, options.revision)
    if source.bare:
        raise UserError(f"{options.model} is a config, which has no weights. Give a model folder or a hub id.")
    describe(source.config)  # It refuses a type that is not trained, before any weights are fetched.
    dtype = options.given.get("dtype") or _own_dtype(source)
    values: dict[str, Any] = options.given | _NO_BATCH | {"dtype": dtype, "train_tokens": ("none",)}
    return Options(**values)


class Generator:
    """A model that answers requests. Opening it reads no weights: the first turn loads them."""

    def __init__(self, request: GenerateRequest) -> None:
        self._origin, self._plan_request = open_run(_for_sampling(request.options), DistContext(), training=False)
        self.options = self._plan_request.options
        self.source = self._origin.source
        self.spec = self._origin.spec
        self.context = context_length(self.spec)
        self.template = find_template(self.options.chat_template)
        self.params = self._sampling_params(request)
        self._sampler: Sampler | None = None

    def expect_images(self, requests: Sequence[Request]) -> None:
        """Makes the plan count the tower, if any of the requests has an image. It precedes the first turn."""
        largest = max((len(places) for request in requests for _, places in request.images), default=0)
        self._plan_request = self._plan_request.with_images(self._origin.image_load(largest))

    @cached_property
    def config(self) -> RunConfig:
        """The plan. Making it fetches the weights' files."""
        return check_and_replan(resolve_config(self._origin, self._plan_request, DistContext()))

    def _sampling_params(self, request: GenerateRequest) -> SamplingParams:
        """The request's settings. It takes only the stop tokens, top-k and top-p from the model's own."""
        if request.needs_temperature:
            Display(0).warn("--top-p, --top-k and --num-generations are for a --temperature above 0. This is greedy.")
        adapter = self._origin.adapter
        own = json.loads(generation_config(self.source, adapter.folder.stop_tokens if adapter else []))
        return SamplingParams(
            max_new_tokens=request.max_new_tokens,
            temperature=max(request.temperature, MIN_TEMPERATURE) if request.temperature else 0,
            top_p=request.top_p or own.get("top_p") or 1.0,
            top_k=max(own.get("top_k") or 0, 0) if request.top_k is None else request.top_k,
            stop_ids=default_stop_ids(own, self.source),
            seed=self.options.seed,
        )

    def text_of(self, answer: Answer) -> str:
        """An answer without its stop token. Other special tokens stay, since they may open a tool call."""
        return str(self.source.tokenizer.decode(answer.without_stop, clean_up_tokenization_spaces=False))

    def _load(self, requests: Sequence[Request]) -> Sampler:
        config = self.config
        room = workspace_room(config.request, config.strategy)
        demand = Workload([requests], config.model, config.dtype, config.device.type, room).demand
        check_turn_fits(config.request, config.strategy, demand)
        state = load_state(config)
        graphed = config.options.cuda_graph != "off"
        return Sampler(state, Residence(state, config.request), graphed, keeps_routing=False)

    @contextmanager
    def turn(self, requests: Sequence[Request]) -> Iterator[Decoding]:
        """Yields an empty decode loop that has room for the requests."""
        for length in {len(request.ids) for request in requests}:
            check_rope(self.spec, length, self.params.max_new_tokens)
        with _within_memory(self.config):
            self._sampler = self._sampler or self._load(requests)
            with self._sampler.turn([requests]) as decoding:
                yield decoding


@contextmanager
def _within_memory(config: RunConfig) -> Iterator[None]:
    with explain_out_of_memory(config):
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory, of which another process may have taken some. "
                "Give a lower --gpu-memory, a smaller --weight-format, or --device cpu."
            ) from error
