"""From options to a model, rows and loaded weights. Quick checks come first, so a mistake shows before long work."""

import dataclasses
import datetime
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from headrace.checkpoint.files import Stored, list_tensors
from headrace.checkpoint.layout import Layout, match_layout, published_layout
from headrace.checkpoint.load import initialize_weights, load_weights
from headrace.checkpoint.source import Source
from headrace.config import Options
from headrace.data import Rows, load_rows
from headrace.errors import UserError
from headrace.model.build import build_model
from headrace.model.families import describe
from headrace.runtime.storage import Storage


def _absolute(name: str) -> str:
    """A local path as it reads from anywhere. A hub id stays as it is."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def _resolve_machine(options: Options) -> Options:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda needs a GPU, and torch finds none. Check the installation, or use --device cpu.")
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        raise UserError(f"The {torch.cuda.get_device_name()} is older than Ampere. Use a newer GPU, or --device cpu.")
    if device == "cpu" and options.cuda_graph == "full":
        raise UserError("--cuda-graph full needs a GPU, and this run is on the CPU. Use --cuda-graph off.")
    cuda_graph = options.cuda_graph or ("full" if device == "cuda" else "off")
    return dataclasses.replace(options, device=device, cuda_graph=cuda_graph)


class Setup:
    """`options` has every default filled in, and its paths are absolute."""

    def __init__(self, options: Options) -> None:
        options = _resolve_machine(options)
        self.source = Source(options.model, options.tokenizer)
        self.family, spec = describe(self.source.config)
        aux_loss_coef = options.aux_loss_coef
        if aux_loss_coef is None:
            wanted = self.source.bare or spec.config.output_router_logits
            aux_loss_coef = (spec.config.router_aux_loss_coef or 0.0) if wanted else 0.0
        self.options = dataclasses.replace(
            options,
            model=_absolute(options.model),
            tokenizer=options.tokenizer and _absolute(options.tokenizer),
            data=tuple(map(_absolute, options.data)),
            eval_data=tuple(map(_absolute, options.eval_data)),
            output_dir=str(Path(options.output_dir).expanduser().absolute()),
            epochs=options.epochs or (None if options.max_steps else 1),
            template_date=options.template_date or datetime.date.today(),
            aux_loss_coef=aux_loss_coef,
        )
        self.device, self.dtype = torch.device(str(options.device)), getattr(torch, options.dtype)
        self.model = build_model(spec, options.seq_len, aux_loss_coef, self.device)

    def read_rows(self, files: Sequence[str]) -> Rows:
        return load_rows(files, self.options, self.model.spec.vocab_size, lambda: self.source.tokenizer)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        return list_tensors(self.source.weight_folder())

    @cached_property
    def layout(self) -> Layout:
        if self.source.bare:
            return published_layout(self.model, self.family.names, self.dtype)
        return match_layout(self.model, self.family.names, self._stored)

    def load(self, training: bool) -> Storage:
        layout, state = self.layout, self.options.optimizer_state if training else None
        storage = Storage(self.model.weights, self.dtype, state, self.device)
        if self.source.bare:
            initialize_weights(storage, self.model, self.options.seed)
        else:
            load_weights(storage, layout, self._stored)
        return storage
